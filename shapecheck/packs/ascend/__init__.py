"""Kernels of torch_npu. The rules rest on reading documentation and source; none was run on an NPU."""
