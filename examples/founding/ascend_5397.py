"""vllm-ascend#5397: key and value keep their graph padding, but the lengths count real tokens."""

from dataclasses import dataclass
from types import SimpleNamespace

import torch
import torch_npu
from vllm.attention.backends.abstract import AttentionImpl

from .cpu_engine import attend, noise


@dataclass
class Metadata:
    ends: list[int]
    mask: torch.Tensor


class MetadataBuilder:
    def build(self, common_prefix_len, common_attn_metadata):
        offsets = common_attn_metadata.query_start_loc_cpu
        return Metadata(offsets[1:].tolist(), torch.ones(2048, 2048, dtype=torch.bool).triu(1))


def prefill(query, key, value, metadata):
    return torch_npu.npu_fused_infer_attention_score(
        query,
        key,
        value,
        atten_mask=metadata.mask,
        sparse_mode=3,
        input_layout="TND",
        actual_seq_lengths=metadata.ends,
        actual_seq_lengths_kv=metadata.ends,
        num_heads=query.shape[1],
        num_key_value_heads=key.shape[1],
        scale=query.shape[2] ** -0.5,
    )[0]


class Faulty(AttentionImpl):
    def forward(self, layer, query, key, value, kv_cache, attn_metadata: Metadata):
        real = attn_metadata.ends[-1]
        return prefill(query[:real], key, value, attn_metadata)


class Repaired(AttentionImpl):
    def forward(self, layer, query, key, value, kv_cache, attn_metadata: Metadata):
        real = attn_metadata.ends[-1]
        return prefill(query[:real], key[:real], value[:real], attn_metadata)


# Requests of two and three tokens, padded to a graph of eight.
QKV = [noise(8, 4, 64, seed=seed) for seed in range(3)]
BATCH = SimpleNamespace(query_start_loc_cpu=torch.tensor([0, 2, 5]))


def run(backend):
    return backend.forward(None, *QKV, None, MetadataBuilder().build(0, BATCH))


def faulty():
    return run(Faulty())


def repaired():
    return run(Repaired())


def expected():
    return torch.cat([attend(*(t[rows] for t in QKV), causal=True)[0] for rows in (slice(0, 2), slice(2, 5))])
