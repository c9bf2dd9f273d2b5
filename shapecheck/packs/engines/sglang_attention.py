"""How SGLang calls an attention backend: `init_forward_metadata`, then `forward_extend` or `forward_decode`."""

import functools
from collections.abc import Mapping
from typing import Any

from shapecheck.extend import Convention, Inputs

_OTHER_MODES = "idle mixed target_verify draft_extend draft_extend_v2 split_prefill dllm_extend prebuilt"
_DECODING = "decode decode_or_idle cuda_graph"
_EXTENDING = "extend prefill extend_or_draft_extend_or_mixed extend_without_speculative"


def any_step(given: Inputs, tokens: Any = None) -> Mapping[str, Any]:
    """Keys and values come with their heads apart. The query's heads may be together, and MLA's widths differ."""
    tokens = given.count("num_tokens", low=1, typical=2048, example=5, tokens=True) if tokens is None else tokens
    names = ("tp_q_head_num", "tp_k_head_num", "head_dim", "v_head_dim")
    sizes = {name: given.amount(f"layer.{name}", 1) for name in names}
    layer = given.record("layer", **sizes, tp_v_head_num=sizes["tp_k_head_num"], qk_head_dim=sizes["head_dim"])
    return {"q": given.rows("q", tokens), "layer": layer, **sizes}


def plain_step(is_decode: bool, given: Inputs) -> Mapping[str, Any]:
    """Without graphs, drafts or latent attention, `init_forward_metadata` has just seen this very batch."""
    requests = given.count("batch_size", low=1, typical=64)
    tokens = requests if is_decode else given.count("num_tokens", low=1, typical=2048, example=5, tokens=True)
    given.at_most(requests, tokens)
    offsets = given.offsets("extend_start_loc", requests, tokens)
    lengths, new = given.lengths("seq_lens", offsets, typical=2048, block=1), given.differences(offsets)
    step = any_step(given, tokens)
    dtype, width = given.dtype("the model's dtype", "float16", "bfloat16"), step["head_dim"]
    extension = {"extend_seq_lens": given.vector(new, "int32", "accelerator"), "extend_num_tokens": tokens}
    batch = given.record(
        "forward_batch",
        batch_size=requests,
        seq_lens=given.vector(lengths, "int64", "accelerator"),
        seq_lens_cpu=given.vector(lengths, "int64", "cpu"),
        req_pool_indices=given.array((requests,), "int64", True),
        out_cache_loc=given.array((tokens,), "int64", True),
        spec_info=None,
        encoder_lens=None,
        **({} if is_decode else extension),
    )
    for mode in f"{_OTHER_MODES} {_DECODING} {_EXTENDING}".split():
        is_so = mode in (_DECODING if is_decode else _EXTENDING).split()
        given.answers(f"is_{mode}", lambda *args, is_so=is_so, **options: is_so)
    given.after("init_forward_metadata", {"forward_batch": batch})
    return {
        "q": given.rows("q", tokens, step["tp_q_head_num"] * width),
        "k": given.array((tokens, step["tp_k_head_num"], width), dtype),
        "v": given.array((tokens, step["tp_k_head_num"], step["v_head_dim"]), dtype),
        "layer": step["layer"],
        "forward_batch": batch,
        "q_rope": None,
        "k_rope": None,
    }


for _method in ("forward_extend", "forward_decode"):
    for _inputs in (any_step, functools.partial(plain_step, _method == "forward_decode")):
        Convention(
            _method,
            ["AttnBackend", "AttentionBackend"],
            _inputs,
            ["q", "k", "v", "layer", "forward_batch"],
            token_fields=["extend_num_tokens", "seq_lens_sum"],
            kernel_homes=["sgl_kernel.", "sgl_kernel_npu.", "sglang.kernels.ops."],
        )
