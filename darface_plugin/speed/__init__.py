"""The optimizations that `tune=False` disables: CUDA graphs, compiled blocks, CPU layers and allocator settings."""
