"""Fused C and Triton kernels, and the Python code that checks their inputs and calls them."""
