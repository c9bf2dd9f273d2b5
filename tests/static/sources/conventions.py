"""Engine conventions, each with a slip and its repair."""

import math

import torch
import torch_npu
from vllm.attention.backends.abstract import AttentionBackend, AttentionImpl
from vllm.model_executor.layers.fused_moe import UnquantizedFusedMoEMethod
from vllm.model_executor.layers.rotary_embedding import DeepseekScalingRotaryEmbedding, RotaryEmbedding
from vllm.v1.attention.backends.utils import split_decodes_and_prefills


class PartialRope(RotaryEmbedding):
    def forward_oot(self, where, q, k):
        turning = [x.view(x.shape[0], -1, self.head_size)[..., : self.rotary_dim].reshape(x.shape[0], -1) for x in (q, k)]
        torch_npu._npu_rotary_embedding(where, *turning, self.rotary_dim, self.cos_sin_cache, self.is_neox_style)
        torch_npu._npu_rotary_embedding(where, *turning, self.head_size, self.cos_sin_cache, self.is_neox_style)  # error: interleaved-head-size


def table_of(rows, width):
    angles = torch.outer(torch.arange(rows).float(), torch.ones(width // 2))
    return torch.cat([angles.cos(), angles.sin()], dim=-1)


def short_init(layer, head_size, rotary_dim, max_position_embeddings, scaling_factor):
    layer.register_buffer("cos_sin_cache", table_of(max_position_embeddings, rotary_dim))  # error: rotary-table-too-short


DeepseekScalingRotaryEmbedding.__init__ = short_init


class LongRope(DeepseekScalingRotaryEmbedding):
    def __init__(self, head_size, rotary_dim, max_position_embeddings, scaling_factor):
        self.cos_sin_cache = table_of(max_position_embeddings * scaling_factor, rotary_dim)


class RegrownRope(DeepseekScalingRotaryEmbedding):
    def __init__(self, head_size, rotary_dim, max_position_embeddings, scaling_factor):
        self.rows = max_position_embeddings
        self.cos_sin_cache = table_of(self.rows * scaling_factor, rotary_dim)

    def forward(self, positions, query, key, max_seq_len=None):
        if max_seq_len is not None and max_seq_len > self.rows:
            self.cos_sin_cache = table_of(max_seq_len * self.scaling_factor, self.rotary_dim)
        return query, key  # error: rotary-table-too-long


class TileAttentionMaskBuilder:
    def get_attn_mask(self, max_seq_len, dtype):
        if max_seq_len <= 128:
            return torch.ones(128, 128, dtype=torch.bool).triu(1)  # error: mask-not-in-asked-dtype
        return torch.ones(512, 512).triu(1).to(dtype)


class Doubling:
    def get_prompt_cfgs(self, block_size, max_model_len):
        careful = math.log2(max(1, max_model_len // block_size))
        return careful, math.log2(max_model_len // block_size)  # error: logarithm-domain


class Experts(UnquantizedFusedMoEMethod):
    def forward_oot(self, layer, x):
        mixed = layer.moe_op(x.view(-1, x.shape[-1]))
        mixed.view(x.shape)
        return mixed.view(len(mixed), *x.shape[1:])  # error: reshape-mismatch


class SplitMetadataBuilder:
    def build(self, common_prefix_len, common_attn_metadata):
        lengths = common_attn_metadata.seq_lens_cpu
        _, _, single, _ = split_decodes_and_prefills(common_attn_metadata)
        requests, _, tokens, _ = split_decodes_and_prefills(common_attn_metadata, decode_threshold=self.drafts + 1)
        lengths[single:], lengths[requests:]
        return lengths[tokens:]  # warning: token-offset-as-request


class FlatMetadataBuilder:
    def build(self, common_prefix_len, common_attn_metadata):
        return common_attn_metadata


class FlatBackend(AttentionBackend):
    accept_output_buffer = True

    @staticmethod
    def get_kv_cache_shape(blocks, size, heads, width):
        return 2, blocks, size, heads, width


class FlatImpl(AttentionImpl):
    def __init__(self, num_heads, head_size, scale, num_kv_heads):
        self.wide, self.narrow, self.scale = num_heads, num_kv_heads, scale
        self.caches = None

    def forward(self, layer, q, k, v, kv_cache, step, out):
        if self.caches is None:
            self.caches = kv_cache[0], kv_cache[1]
        rest = self.scale, step.block_table_tensor, step.seq_lens_cpu, out
        torch_npu._npu_paged_attention(q, *self.caches, self.narrow, self.wide, *rest)
        torch_npu._npu_reshape_and_cache(q[: len(step.slot_mapping)], v[: len(step.slot_mapping)], *self.caches, step.slot_mapping.int())  # error: key-value-mismatch
        out[:] = k  # error: assignment-mismatch
