"""SGLang's `merge_state` and `merge_state_v2`, which join attention over two parts of the keys."""

from typing import Any

from jaxtyping import Shaped

from shapecheck import Rule, contract_for, require
from shapecheck.packs.common import rules as common
from shapecheck.packs.cuda import flash_checks as flash
from shapecheck.packs.cuda.vllm import merge
from shapecheck.vocabulary import Array, contiguous, dtype, itemsize, not_covered, on_device, tensor

_SOURCE = "source: sgl-project/sglang 0af4962e, sgl-kernel/csrc/attention/merge_attn_states.cu; 6fa3072f, cascade.cu"

SHAPE = Rule(
    "merge-state-shape",
    "both parts are (tokens, heads, width), and each log-sum-exp is (tokens, heads)",
    hint="FlashAttention returns (heads, tokens): transpose it and make it contiguous",
    source=_SOURCE,
    messages=("v_a.size(0), s_a.size(0)", "v_a.size(1), s_b.size(1)"),
)
THREADS = Rule(
    "merge-state-threads",
    "the first merge_state takes widths of 64, 128, 256 and 512, and gives all heads of a token 1024 threads",
    hint="use merge_state_v2",
    source=_SOURCE + "; SGLang 1.0.1, flashinfer_backend.py",
    messages=("MergeState kernel launch failed: invalid configuration argument",),
)


def check_merge(v_a: Array, s_a: Array, v_b: Array, s_b: Array, v_merged: Array | None, s_merged: Array | None) -> Any:
    require(on_device(v_a, s_a, v_b, s_b), flash.ON_DEVICE)
    require(on_device(v_merged, s_merged), flash.ON_DEVICE)
    require(v_a.dtype == v_b.dtype, common.MIXED_DTYPES)
    require(v_b.shape == v_a.shape, SHAPE)
    require(s_a.shape == v_a.shape[:2], SHAPE)
    require(s_b.shape == v_a.shape[:2], SHAPE)
    require(contiguous(v_a) and contiguous(v_b), flash.NOT_CONTIGUOUS)
    # The wrapper casts other dtypes, and so may copy them.
    if dtype(s_a) == "float32":
        require(contiguous(s_a), flash.NOT_CONTIGUOUS)
    if dtype(s_b) == "float32":
        require(contiguous(s_b), flash.NOT_CONTIGUOUS)
    if v_merged is not None:
        require(v_merged.shape == v_a.shape and v_merged.dtype == v_a.dtype, common.OUTPUT)
        require(contiguous(v_merged), flash.NOT_CONTIGUOUS)
    if s_merged is not None:
        require(s_merged.shape == v_a.shape[:2] and dtype(s_merged) == "float32", common.OUTPUT)
        require(contiguous(s_merged), flash.NOT_CONTIGUOUS)
    return tensor(v_a.shape, v_a.dtype), tensor(v_a.shape[:2], "float32")


@contract_for("sgl_kernel.merge_state_v2", aliases=["sgl_kernel.attention.merge_state_v2"])
def merge_state_v2(
    v_a: Shaped[Array, "_ _ _"],
    s_a: Shaped[Array, "_ _"],
    v_b: Shaped[Array, "_ _ _"],
    s_b: Shaped[Array, "_ _"],
    v_merged: Array | None = None,
    s_merged: Array | None = None,
) -> Any:
    require(dtype(v_a) in merge.DTYPES, common.INPUT_DTYPE, stop=True)
    items_per_load = 16 // itemsize(v_a)
    require(v_a.shape[2] % items_per_load == 0, merge.WIDTH)
    return check_merge(v_a, s_a, v_b, s_b, v_merged, s_merged)


@contract_for("sgl_kernel.merge_state", aliases=["sgl_kernel.attention.merge_state"])
def merge_state(
    v_a: Shaped[Array, "_ _ _"],
    s_a: Shaped[Array, "_ _"],
    v_b: Shaped[Array, "_ _ _"],
    s_b: Shaped[Array, "_ _"],
    v_merged: Array | None = None,
    s_merged: Array | None = None,
) -> Any:
    require(dtype(v_a) in common.HALF, common.INPUT_DTYPE)
    _, heads, width = v_a.shape
    threads_per_head = min(width // 8, 32)
    require(width in (64, 128, 256, 512) and heads * threads_per_head <= 1024, THREADS)
    return check_merge(v_a, s_a, v_b, s_b, v_merged, s_merged)


@contract_for("sglang.srt.layers.attention.merge_state.merge_state", guarded=False)
def merge_by_platform(
    prefix_output: Shaped[Array, "_ _ _"],
    prefix_lse: Shaped[Array, "_ _"],
    suffix_output: Shaped[Array, "_ _ _"],
    suffix_lse: Shaped[Array, "_ _"],
    output: Array | None = None,
    output_lse: Array | None = None,
) -> Any:
    """A guard sees the kernel that this function chooses."""
    if dtype(prefix_output) not in merge.DTYPES or prefix_output.shape[2] * itemsize(prefix_output) % 16 != 0:
        not_covered("SGLang merges these parts in Triton")
    return check_merge(prefix_output, prefix_lse, suffix_output, suffix_lse, output, output_lse)
