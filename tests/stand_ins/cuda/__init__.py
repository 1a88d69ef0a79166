"""The real CUDA build of torch, on a machine without a GPU."""
