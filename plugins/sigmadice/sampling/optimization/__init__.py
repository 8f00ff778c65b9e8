"""The fast paths: graph rewrites, fused layers, compiled kernels, batching, thread pools and pilot passes."""
