"""How vLLM calls an attention backend: its metadata builder, then `forward` with the builder's result."""

from collections.abc import Mapping
from typing import Any

from shapecheck.core.conventions import CAPTURE_CALLS, CAPTURE_CONTEXTS, TOKEN_FIELDS, Convention, Inputs, declare

TOKEN_FIELDS.update(["num_actual_tokens", "num_input_tokens", "max_query_len", "max_seq_len"])
CAPTURE_CALLS.update(graph_task_group_begin=True, graph_task_group_end=False)
CAPTURE_CALLS.update(graph_task_update_begin=True, graph_task_update_end=False)
CAPTURE_CONTEXTS.update(["torch.cuda.graph", "torch.npu.graph", "torch_npu.npu.graph"])

# There, keys have rows of their own.
CROSS_ATTENTION = ("ENCODER_DECODER", "CrossAttentionSpec")


def batch(given: Inputs) -> Mapping[str, Any]:
    """The arguments of `build`. Up to vLLM 0.9 the counts are arguments of their own."""
    requests = given.count("num_reqs", low=1, usual=64)
    tokens = given.count("num_actual_tokens", low=1, usual=2048, example=5, tokens=True)
    given.in_state("DecodeOnly", tokens, requests)
    offsets = given.offsets("query_start_loc", requests, tokens)
    lengths = given.lengths("seq_lens", offsets, usual=2048, block=128)
    counts = {
        "num_reqs": requests,
        "num_actual_tokens": tokens,
        "max_query_len": given.largest(given.differences(offsets)),
    }
    common = given.record(
        "common_attn_metadata",
        query_start_loc=given.vector(offsets, "int32", "accelerator"),
        query_start_loc_cpu=given.vector(offsets, "int32", "cpu"),
        seq_lens=given.vector(lengths, "int32", "accelerator"),
        seq_lens_cpu=given.vector(lengths, "int32", "cpu"),
        _seq_lens_cpu=given.vector(lengths, "int32", "cpu"),
        **counts,
    )
    return {"common_attn_metadata": common, **counts}


BUILD = declare(
    Convention(
        "build", ["MetadataBuilder"], batch, ["common_prefix_len", "common_attn_metadata"], excluded=CROSS_ATTENTION
    )
)


def step(given: Inputs) -> Mapping[str, Any]:
    """Query, key and value have one row count, which graph padding may put above the real tokens."""
    scheduled = batch(given)
    rows = given.padded("rows of query, key and value", scheduled["num_actual_tokens"])
    metadata = given.produced_by(BUILD, scheduled, "attn_metadata")
    if metadata is None:
        metadata = given.record("attn_metadata", num_actual_tokens=scheduled["num_actual_tokens"])
    return {name: given.rows(name, rows) for name in ("query", "key", "value")} | {"attn_metadata": metadata}


declare(
    Convention(
        "forward",
        ["AttentionImpl", "AttentionImplBase"],
        step,
        ["layer", "query", "key", "value", "kv_cache", "attn_metadata", "output"],
        excluded=CROSS_ATTENTION,
    )
)
