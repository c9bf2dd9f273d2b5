"""How vLLM calls an attention backend: its metadata builder, then `forward` with the builder's result."""

from collections.abc import Mapping
from typing import Any

from shapecheck.extend import Convention, Inputs

# There, keys have rows of their own.
CROSS_ATTENTION = ("ENCODER_DECODER", "CrossAttentionSpec")
KERNEL_HOMES = """torch_npu.npu_ torch_npu._npu_ torch_npu.atb. vllm._custom_ops. vllm.vllm_flash_attn.flash_attn_
flash_attn. flash_attn_interface. flash_mla. flashinfer. causal_conv1d. deep_gemm. aiter. xformers.ops."""


def batch(given: Inputs) -> Mapping[str, Any]:
    """The arguments of `build`. Up to vLLM 0.9 the counts are arguments of their own."""
    requests = given.count("num_reqs", low=1, typical=64)
    return batch_of(given, requests, given.count("num_actual_tokens", low=1, typical=2048, example=5, tokens=True))


def batch_of(given: Inputs, requests: Any, tokens: Any) -> Mapping[str, Any]:
    given.in_state("DecodeOnly", tokens, requests)
    offsets = given.offsets("query_start_loc", requests, tokens)
    lengths = given.lengths("seq_lens", offsets, typical=2048, block=128)
    given.in_state("PrefillNoCache", lengths, given.differences(offsets))
    counts = {
        "num_reqs": requests,
        "num_actual_tokens": tokens,
        "max_query_len": given.largest(given.differences(offsets)),
    }
    columns = given.amount("the columns of the block table", 1)
    given.at_most(lengths, columns * given.size("block_size", 128))
    table = given.array((given.amount("the rows of the block table", requests), columns), "int32", True)
    table = given.block_ids(table, given.size("num_blocks", 4096))
    slots = given.array(
        (given.amount("the length of slot_mapping", tokens),), given.dtype("slots", "int32", "int64"), True
    )
    common = given.record(
        "common_attn_metadata",
        query_start_loc=given.vector(offsets, "int32", "accelerator"),
        query_start_loc_cpu=given.vector(offsets, "int32", "cpu"),
        seq_lens=given.vector(lengths, "int32", "accelerator"),
        seq_lens_cpu=given.vector(lengths, "int32", "cpu"),
        _seq_lens_cpu=given.vector(lengths, "int32", "cpu"),
        block_table_tensor=table,
        slot_mapping=slots,
        **counts,
    )

    def split(metadata: Any = None, decode_threshold: Any = 1, *others: Any, **options: Any) -> Any:
        if options.get("common_attn_metadata", metadata) is not common:
            return None
        decodes, decode_tokens = given.split_point("num_decodes", offsets, decode_threshold)
        return decodes, requests - decodes, decode_tokens, tokens - decode_tokens

    whole_table = given.array((requests + given.count("unused rows", low=0, typical=256), columns), "int32", True)
    given.answers("split_decodes_and_prefills", split)
    given.answers("get_device_tensor", lambda *rows, **options: None if rows or options else whole_table)
    return {"common_attn_metadata": common, "common_prefix_len": given.amount("common_prefix_len", 0), **counts}


BUILD = Convention(
    "build", ["MetadataBuilder"], batch, ["common_prefix_len", "common_attn_metadata"], excluded=CROSS_ATTENTION
)


def step(given: Inputs) -> Mapping[str, Any]:
    """Query, key and value have one row count, which graph padding may put above the real tokens."""
    scheduled = batch(given)
    rows = given.padded("rows of query, key and value", scheduled["num_actual_tokens"])
    metadata = given.produced_by(BUILD, scheduled, "attn_metadata")
    if metadata is None:
        metadata = given.record("attn_metadata", num_actual_tokens=scheduled["num_actual_tokens"])
    tensors = {name: given.rows(name, rows) for name in ("query", "key", "value")}
    if given.has_base("MLAAttentionImpl", "MLACommonImpl"):
        tensors["self"] = latent_layer(given)
    elif has_output_buffer(given):
        tensors = by_head(given, rows)
    else:
        tensors["self"] = layer(given)
    keep_for_updates(given, scheduled["num_actual_tokens"])
    return {**tensors, "attn_metadata": metadata}


def has_output_buffer(given: Inputs) -> bool:
    """Older releases ask the backend. Newer ones give each a buffer, unless a plugin has a layer of its own."""
    accepts, output = given.from_sibling("AttentionBackend", "accept_output_buffer"), given.parameter("output")
    return accepts is True or (accepts is None and output is not None and output.default is output.empty)


def cache_update(given: Inputs) -> Mapping[str, Any]:
    """Newer releases write the cache before `forward`. Then keys and values may be padded beyond the slots."""
    if given.has_base("MLAAttentionImpl", "MLACommonImpl"):
        return {}
    tokens = given.count("the length of slot_mapping", low=1, typical=2048, example=5, tokens=True)
    is_separate = given.from_sibling("AttentionBackend", "forward_includes_kv_cache_update") is False
    name = "rows of key and value"
    found = by_head(given, given.padded(name, tokens) if is_separate else given.amount(name, 1))
    return found | {"slot_mapping": given.array((tokens,), given.dtype("slots", "int32", "int64"), True)}


def keep_for_updates(given: Inputs, tokens: Any) -> None:
    """vllm-ascend captures `forward`, which appends a kernel's arguments to `attn_params`.

    Before each replay, `update_graph_params` gets them back, with the metadata of another batch that is padded to the
    same number of tokens.
    """

    def hold(entries: Any) -> None:
        parameters = given.record("graph_params", attn_params=given.table("attn_params", entries))
        for getter in ("get_graph_params", "get_draft_graph_params", "get_draft_graph_prefill_params"):
            given.answers(getter, lambda: parameters)

    def replay(stored: Any) -> Mapping[str, Any]:
        hold(given.listing("attn_params", stored))
        scheduled = batch_of(given, given.amount("the requests of a replayed batch", 1), tokens)
        metadata = given.produced_by(BUILD, scheduled, "attn_metadata")
        if metadata is None:
            return {"num_tokens": tokens}
        by_layer = given.table("attn_metadata", metadata)
        return {
            "num_tokens": tokens,
            "forward_context": given.record("forward_context", attn_metadata=by_layer),
            "draft_attn_metadatas": given.table("draft_attn_metadatas", by_layer),
        }

    def append(stored: Any) -> None:
        given.call_later("update_graph_params", lambda: replay(stored))

    hold(given.record("attn_params[...]", append=given.function(append)))
    given.answers("weak_ref_tensors", lambda tensors: tensors)


def layer(given: Inputs) -> dict[str, Any]:
    heads, kv_heads = given.size("num_heads", 32), given.size("num_kv_heads", 8)
    given.divides(kv_heads, heads)
    return {"num_heads": heads, "num_kv_heads": kv_heads, "head_size": given.size("head_size", 128)}


def by_head(given: Inputs, rows: Any) -> dict[str, Any]:
    """With an output buffer, vLLM splits the heads. The cache has the backend's own shape, or else vLLM's."""
    heads, kv_heads, width = (sizes := layer(given)).values()
    dtype = given.dtype("the model's dtype", "float16", "bfloat16")
    found = {
        "self": sizes,
        "query": given.array((rows, heads, width), dtype),
        "key": given.array((rows, kv_heads, width), dtype),
        "value": given.array((rows, kv_heads, width), dtype),
        "output": given.array((rows, heads, width), dtype, True),
    }
    cache = given.size("num_blocks", 4096), given.size("block_size", 128), kv_heads, width
    shape = given.from_sibling("AttentionBackend", "get_kv_cache_shape", *cache)
    has_own = any(given.sibling_defines("AttentionBackend", name) for name in ("get_kv_cache_shape", "customize_spec"))
    if not has_own and given.sibling_defines("AttentionBackend", "get_impl_cls"):
        shape = (cache[0], kv_heads, cache[1], 2 * width)
    if shape is not None:
        dtype, declared = given.dtype("the cache's dtype"), given.parameter("kv_cache")
        is_pair = declared is not None and "tuple[" in str(declared.annotation).lower()
        # A backend that takes a pair may describe each half.
        is_half = is_pair and isinstance(shape, tuple) and shape[0] != 2
        found["kv_cache"] = (
            (given.array(shape, dtype), given.array(shape, dtype)) if is_half else given.array(shape, dtype)
        )
    return found


def latent_layer(given: Inputs) -> dict[str, Any]:
    """A counterexample has the sizes of DeepSeek-V3 on one device."""
    typical = {
        "num_heads": 128,
        "kv_lora_rank": 512,
        "qk_nope_head_dim": 128,
        "qk_rope_head_dim": 64,
        "v_head_dim": 128,
    }
    sizes = {name: given.size(name, value) for name, value in typical.items()}
    return sizes | {"num_kv_heads": 1, "qk_head_dim": sizes["qk_nope_head_dim"] + sizes["qk_rope_head_dim"]}


Convention(
    "forward",
    ["AttentionImpl", "AttentionImplBase"],
    step,
    ["layer", "query", "key", "value", "kv_cache", "attn_metadata", "output"],
    excluded=CROSS_ATTENTION,
    constant=["kv_cache"],
    token_fields=["num_actual_tokens", "num_input_tokens", "max_query_len", "max_seq_len", "max_model_len"],
    capture_calls={
        f"graph_task_{task}_{end}": end == "begin" for task in ("group", "update") for end in ("begin", "end")
    },
    capture_contexts=["torch.cuda.graph", "torch.npu.graph", "torch_npu.npu.graph"],
    kernel_homes=KERNEL_HOMES.split(),
)
Convention(
    "do_kv_cache_update",
    ["AttentionImpl", "AttentionImplBase"],
    cache_update,
    ["layer", "key", "value", "kv_cache", "slot_mapping"],
    excluded=CROSS_ATTENTION,
)
