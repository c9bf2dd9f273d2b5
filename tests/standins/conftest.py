import pytest
import torch

from shapecheck import stand_ins


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture
def npu():
    with stand_ins("torch_npu"):
        import torch_npu

        yield torch_npu


@pytest.fixture
def flash():
    with stand_ins("flash_attn"):
        import flash_attn

        yield flash_attn


@pytest.fixture
def vllm():
    with stand_ins("vllm.vllm_flash_attn"):
        import vllm._custom_ops
        import vllm.vllm_flash_attn

        yield vllm
