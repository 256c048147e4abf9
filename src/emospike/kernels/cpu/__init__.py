"""The fused Numba kernels."""
