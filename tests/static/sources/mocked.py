"""A unit test that replaces the kernel may pass it anything. Its own contracts still hold."""

from unittest.mock import patch

import torch
import torch_npu

from shapecheck import contract


@contract("n > 0")
def count(n: int): ...


@patch("torch_npu.npu_fused_infer_attention_score")
def test_the_layout_is_passed_on(kernel):
    x = torch.zeros(2, 3)
    torch_npu.npu_fused_infer_attention_score(x, x, x, input_layout="any", scale=0.1)
    count(0)  # error: n > 0
