"""The GPU path: Triton kernels on 16-bit values, with float32 sums in one fixed order."""
