"""kvkeeper beside vLLM's own code. docs/performance.md has the method."""
