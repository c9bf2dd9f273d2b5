"""Arguments that `forward` stores during capture come back to `update_graph_params`, with another batch's metadata."""

from dataclasses import dataclass

import torch
import torch_npu
from vllm.attention.backends.abstract import AttentionBackend, AttentionImpl
from vllm_ascend.compilation.acl_graph import get_graph_params
from vllm_ascend.utils import weak_ref_tensors


@dataclass
class Kept:
    arguments: tuple

    def __iter__(self):
        return iter(self.arguments)


class PagedMetadataBuilder:
    def build(self, common_prefix_len, common_attn_metadata):
        return common_attn_metadata


class PagedBackend(AttentionBackend):
    accept_output_buffer = True

    @staticmethod
    def get_kv_cache_shape(blocks, size, heads, width):
        return 2, blocks, size, heads, width


class SoundImpl(AttentionImpl):
    def forward(self, layer, q, k, v, kv_cache, step, out):
        held = weak_ref_tensors((q, kv_cache[0], kv_cache[1], out))
        get_graph_params().attn_params[len(q)].append(Kept((*held, self.num_kv_heads, self.num_heads)))

    @staticmethod
    def update_graph_params(stream, forward_context, num_tokens):
        for name, kept in zip(forward_context.attn_metadata, get_graph_params().attn_params[num_tokens]):
            q, keys, values, out, narrow, wide = kept
            step = forward_context.attn_metadata[name]
            torch.npu.graph_task_update_begin(stream, None)
            torch_npu._npu_paged_attention(q, keys, values, narrow, wide, 0.1, step.block_table_tensor, step.seq_lens_cpu, out)
            torch.npu.graph_task_update_end(stream)


class SwappedImpl(SoundImpl):
    @staticmethod
    def update_graph_params(stream, forward_context, num_tokens):
        for name, kept in zip(forward_context.attn_metadata, get_graph_params().attn_params[num_tokens]):
            q, keys, values, out, wide, narrow = kept
            step = forward_context.attn_metadata[name]
            torch_npu._npu_paged_attention(q, keys, values, narrow, wide, 0.1, step.block_table_tensor, step.seq_lens_cpu, out)  # warning: heads-not-divisible


class DeviceLengthsImpl(SoundImpl):
    @staticmethod
    def update_graph_params(stream, forward_context, num_tokens):
        for name, kept in zip(forward_context.attn_metadata, get_graph_params().attn_params[num_tokens]):
            q, keys, values, out, narrow, wide = kept
            step = forward_context.attn_metadata[name]
            torch_npu._npu_paged_attention(q, keys, values, narrow, wide, 0.1, step.block_table_tensor, step.seq_lens, out)  # error: lengths-on-device
