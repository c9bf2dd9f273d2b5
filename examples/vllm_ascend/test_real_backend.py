"""vllm-ascend's own metadata builder and `forward`, fed the standard batches. README.md here has the commands."""

from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest
import torch
import vllm_ascend.ops  # noqa: F401  Its modules import each other, and only this order works.
from vllm.config import set_current_vllm_config
from vllm.forward_context import override_forward_context
from vllm_ascend.attention import attention_v1 as ascend
from vllm_ascend.attention.utils import AscendCommonAttentionMetadata

from shapecheck.testing import BATCHES

STATES = {"prefill": "PrefillNoCache", "decode": "DecodeOnly", "speculative": "SpecDecoding"}
DEVICE = torch.device("npu")


@pytest.fixture
def config():
    config = MagicMock(speculative_config=None, additional_config={}, kv_transfer_config=None)
    config.model_config.max_model_len = 1024
    config.parallel_config = MagicMock(prefill_context_parallel_size=1, decode_context_parallel_size=1)
    with set_current_vllm_config(config), override_forward_context(SimpleNamespace(capturing=False)):
        yield config


@pytest.mark.parametrize("batch", BATCHES, ids=str)
def test_forward(config, batch):
    x = batch.inputs()
    state = ascend.AscendAttentionState[STATES.get(batch.kind, "ChunkedPrefill")]
    common = x.common_attn_metadata(AscendCommonAttentionMetadata, attn_state=state, slot_mapping=x.slot_mapping.int())
    metadata = ascend.AscendAttentionMetadataBuilder(None, ["layer"], config, DEVICE).build(0, common)
    sizes = batch.num_heads, batch.head_size, batch.scale, batch.num_kv_heads
    impl = ascend.AscendAttentionBackendImpl(*sizes, None, batch.window, "auto", None, "decoder", None)
    layer = SimpleNamespace(_k_scale_float=1.0, _v_scale_float=1.0)
    x.check(impl.forward(layer, x.query, x.key, x.value, tuple(x.kv_cache), metadata, x.output))
