"""FXG401: one of the CUDA kernels in torch meets its size limit."""
