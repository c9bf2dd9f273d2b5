"""What `torch_npu` provides."""
