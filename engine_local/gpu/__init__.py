"""The fast path on CUDA: Triton kernels and CUDA graphs for Llama-family models."""
