"""Fused kernels for CUDA, written in Triton from the same traced programs as the CPU's."""
