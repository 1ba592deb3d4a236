"""The fused CUDA backend: Triton kernels generated from the same programs as the CPU's."""
