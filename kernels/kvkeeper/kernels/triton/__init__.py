"""The frame and move kernels for a GPU, in Triton, and the code that launches them."""
