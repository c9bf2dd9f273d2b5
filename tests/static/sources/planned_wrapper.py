"""A backend whose builder plans a FlashInfer wrapper, which `forward` runs."""

from dataclasses import dataclass

from flashinfer import BatchPrefillWithPagedKVCacheWrapper
from vllm.v1.attention.backend import AttentionBackend, AttentionImpl, AttentionMetadataBuilder
from vllm.v1.attention.backends.utils import split_decodes_and_prefills


class WrappedBackend(AttentionBackend):
    @staticmethod
    def get_impl_cls():
        return WrappedImpl

    @staticmethod
    def get_builder_cls():
        return WrappedBuilder

    @staticmethod
    def get_kv_cache_shape(num_blocks, block_size, num_kv_heads, head_size):
        return (num_blocks, 2, block_size, num_kv_heads, head_size)


@dataclass
class Planned:
    num_actual_tokens: int
    num_decode_tokens: int
    prefill: BatchPrefillWithPagedKVCacheWrapper | None = None


class WrappedBuilder(AttentionMetadataBuilder):
    def __init__(self, spec, layer_names, config, device):
        self.spec, self.heads, self.device = spec, config.heads, device
        self._prefill = None

    def prefill_wrapper(self):
        if self._prefill is None:
            self._prefill = BatchPrefillWithPagedKVCacheWrapper(self.workspace(), "NHD")
        return self._prefill

    def build(self, common_prefix_len, common_attn_metadata, fast_build=False):
        common, spec = common_attn_metadata, self.spec
        decodes, prefills, decode_tokens, _ = split_decodes_and_prefills(common)
        planned = Planned(common.num_actual_tokens, decode_tokens)
        if prefills > 0:
            starts = common.query_start_loc_cpu[decodes:] - common.query_start_loc_cpu[decodes]
            indptr, pages, last = self.pages_of(common, decodes)
            planned.prefill = self.prefill_wrapper()
            sizes = self.heads, spec.num_kv_heads, spec.head_size, spec.block_size
            planned.prefill.plan(starts, indptr, pages, last, *sizes)
        return planned


class WrappedImpl(AttentionImpl):
    def forward(self, layer, query, key, value, kv_cache, attn_metadata, output):
        if attn_metadata.prefill is not None:
            first, last = attn_metadata.num_decode_tokens, attn_metadata.num_actual_tokens
            attn_metadata.prefill.run(query[first:last], kv_cache)
            attn_metadata.prefill.run(query[first:], kv_cache)  # error: wrapper-rows-mismatch
            attn_metadata.prefill.run(query[:last], kv_cache)  # error: wrapper-rows-mismatch
        return output
