"""The step check, the back ends, and the frame and move kernels."""
