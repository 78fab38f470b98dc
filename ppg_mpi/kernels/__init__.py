"""Native and Triton code, behind autograd functions."""
