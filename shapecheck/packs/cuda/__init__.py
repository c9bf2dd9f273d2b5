"""CUDA kernels. The rules rest on reading source; none was run on a GPU."""
