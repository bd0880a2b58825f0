"""`make gpu-check`: see docs/gpu.md."""
