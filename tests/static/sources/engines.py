"""Backends in the style of today's vLLM and SGLang."""

import enum

import pytest
import torch
from flashinfer import BatchDecodeWithPagedKVCacheWrapper
from sgl_kernel.flash_attn import flash_attn_with_kvcache
from vllm._custom_ops import reshape_and_cache_flash
from vllm.v1.attention.backends.fa_utils import flash_attn_varlen_func, get_flash_attn_version


class PackedAttentionBackend:
    forward_includes_kv_cache_update = False

    @staticmethod
    def get_impl_cls():
        return PackedAttentionImpl


class PackedMetadataBuilder:
    def build(self, common_prefix_len, common_attn_metadata):
        return common_attn_metadata


class PackedAttentionImpl:
    def forward(self, layer, query, key, value, kv_cache, step, output):
        keys, values = kv_cache.transpose(1, 2).split(self.head_size, dim=-1)
        n, table = step.num_actual_tokens, step.block_table_tensor[: step.num_reqs]
        rest = step.max_query_len, step.query_start_loc, step.max_seq_len
        more = dict(seqused_k=step.seq_lens, block_table=table, fa_version=get_flash_attn_version())
        flash_attn_varlen_func(query[:n], keys, values, *rest, out=output[:n], **more)
        flash_attn_varlen_func(query, keys, values, *rest, out=output[:n], **more)  # error: output-mismatch

    def do_kv_cache_update(self, layer, key, value, kv_cache, slot_mapping):
        keys, values = kv_cache.transpose(1, 2).split(self.head_size, dim=-1)
        reshape_and_cache_flash(key, value, keys, values, slot_mapping, "auto", layer._k_scale, layer._v_scale)
        if self.kv_cache_dtype == "int8":
            kv_cache.unbind(5)  # warning: axis-out-of-range
        kv_cache.unbind(4)  # error: axis-out-of-range


class PagedAttnBackend:
    def init_forward_metadata(self, forward_batch):
        self.lengths, self.wide_lengths = forward_batch.seq_lens.to(torch.int32), forward_batch.seq_lens

    def forward_decode(self, q, k, v, layer, forward_batch):
        q = q.view(-1, 1, layer.tp_q_head_num, layer.head_dim)
        flash_attn_with_kvcache(q, self.keys, self.values, cache_seqlens=self.lengths, page_table=self.table)
        flash_attn_with_kvcache(q, self.keys, self.values, cache_seqlens=self.wide_lengths, page_table=self.table)  # error: flash-index-form


def planned_then_run(workspace, indices):
    def on_device(*shape, dtype=torch.float16):
        return torch.ones(shape, dtype=dtype, device="cuda")

    wrapper = BatchDecodeWithPagedKVCacheWrapper(workspace, "NHD")
    offsets = torch.tensor([0, 1, 2], dtype=torch.int32, device="cuda")
    wrapper.plan(offsets, indices, on_device(2, dtype=torch.int32), 8, 2, 128, 16)
    wrapper.run(on_device(2, 8, 128), on_device(4, 2, 16, 2, 128))
    wrapper.run(on_device(3, 8, 128), on_device(4, 2, 16, 2, 128))  # error: wrapper-rows-mismatch


def with_an_argument_of_another_build():
    q = torch.ones(1, 1, 1, 64, dtype=torch.float16, device="cuda")
    flash_attn_with_kvcache(q, q, q, also_return_scores=True)[1]
    flash_attn_with_kvcache(q, q, q)[1]  # error: index-out-of-range


class Holding:
    def __init__(self):
        self.attend = None

    def load(self):
        self.attend = torch.compile(flash_attn_with_kvcache)

    def run(self, q):
        self.attend(q, q, q, cache_seqlens=torch.tensor([1]))  # error: flash-index-form


class OlderMetadataBuilder:
    def build(self, seq_lens, query_lens, padding, batch_size):
        return torch.tensor(seq_lens)[:batch_size]


class Norm(torch.nn.Module):
    def __init__(self, part=None):
        super().__init__()
        self.part = part

    def forward(self, x):
        return x if self.part is None else x[:, :, : self.part]


class Normed(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = Norm()

    def forward(self, x):
        return self.norm(x.view(-1, 64))


@pytest.mark.parametrize("blocked", [False])
def test_listed_arguments(blocked):
    return torch.zeros(2, 3).permute(0, 2, 1) if blocked else None


def on_a_build_for_the_cpu(scale):
    latent, cache = torch.zeros(1, 8, device="cpu"), torch.zeros(2, 4, 16, device="cpu")
    slots = torch.zeros(1, dtype=torch.int64, device="cpu")
    torch.ops._C_cache_ops.concat_and_cache_mla(latent, latent, cache, slots, "auto", scale)


class Splits(enum.IntEnum):
    NONE = 0
    TWO = 2


def with_a_member_that_is_a_number(x, splits):
    if splits == Splits.TWO:
        torch.zeros(4).view(splits, Splits.TWO.value)
        torch.zeros(5).view(Splits.TWO, Splits.TWO.value)  # error: reshape-mismatch
