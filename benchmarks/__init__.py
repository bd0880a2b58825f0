"""Measurements. `python -m benchmarks` needs only kvkeeper; `benchmarks.versus` also vLLM."""
