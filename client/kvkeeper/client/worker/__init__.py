"""The worker's client: a cache's tensors, and a frame for each step."""
