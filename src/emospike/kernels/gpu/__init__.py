"""Triton kernels. Importing most of these modules needs Triton; running them needs a GPU, or TRITON_INTERPRET=1."""
