"""vllm-ascend's `npu_hc_pre_v2`, `_v3` and `npu_hc_post`, which mix residual streams before and after a layer."""

from jaxtyping import BFloat16, Float, Float32

from shapecheck import Rule, contract_for, require
from shapecheck.extend import reference_for
from shapecheck.packs.ascend.compressed import checks
from shapecheck.packs.ascend.placement import ON_NPU
from shapecheck.packs.common import layers
from shapecheck.packs.common import rules as common
from shapecheck.vocabulary import Array, dtype, on_device, tensor, version_in

PRE = "torch.ops._C_ascend.npu_hc_pre_v2"
PRE_V3 = "torch.ops._C_ascend.npu_hc_pre_v3"
POST = "torch.ops._C_ascend.npu_hc_post"
DTYPES = (*common.HALF, "float32")

HIDDEN_SIZE = Rule(
    "hyper-connection-width",
    "earlier releases refuse every hidden size but 4096 and 7168",
    "warning",
    hint="vllm-ascend 0.35.0rc1 has dropped the check: name your release in the versions setting",
    source=checks.CSRC + "torch_binding.cpp",
    messages=("The d of x only supports",),
)


def check_streams(x: Array, hc_fn: Array, hc_scale: Array, hc_base: Array, hc_mult: int) -> tuple[Array, Array, Array]:
    require(x.ndim in (3, 4), common.RANK, stop=True)
    require(on_device(x, hc_fn, hc_scale, hc_base), ON_NPU)
    require(x.numel() > 0, checks.EMPTY)
    require(hc_mult == 4, checks.OPTION)
    require(x.shape[-2] == hc_mult, checks.SHAPE)
    require(hc_fn.shape[1] == x.shape[-2] * x.shape[-1], checks.SHAPE)
    return (
        tensor((*x.shape[:-2], x.shape[-1]), x.dtype),
        tensor(x.shape[:-1], "float32"),
        tensor((*x.shape[:-1], hc_mult), "float32"),
    )


@contract_for(PRE)
def npu_hc_pre_v2(
    x: BFloat16[Array, "..."],
    hc_fn: Float32[Array, "24 _"],
    hc_scale: Float32[Array, "3"],
    hc_base: Float32[Array, "24"],
    hc_mult: int,
    hc_sinkhorn_iters: int,
    norm_eps: float,
    hc_eps: float,
) -> tuple[Array, Array, Array]:
    results = check_streams(x, hc_fn, hc_scale, hc_base, hc_mult)
    if not version_in("vllm-ascend", ">=0.35.0rc1"):
        require(x.shape[-1] in (4096, 7168), HIDDEN_SIZE)
    return results


@contract_for(PRE_V3)
def npu_hc_pre_v3(
    x: BFloat16[Array, "..."],
    hc_fn: Float32[Array, "24 _"],
    hc_scale: Float32[Array, "3"],
    hc_base: Float32[Array, "24"],
    pre_mix: Float32[Array, "..."] | None = None,
    *,
    hc_mult: int = 4,
    hc_sinkhorn_iters: int = 20,
    norm_eps: float = 1e-6,
    hc_eps: float = 1e-6,
) -> tuple[Array, Array, Array, Array]:
    collapsed, post, comb = check_streams(x, hc_fn, hc_scale, hc_base, hc_mult)
    if pre_mix is not None:
        require(on_device(pre_mix), ON_NPU)
        require(pre_mix.shape == x.shape[:-1], checks.SHAPE)
    return collapsed, post, comb, tensor(x.shape[:-1], "float32")


@contract_for(POST)
def npu_hc_post(
    x: Float[Array, "batch tokens width"],
    residual: Float[Array, "batch tokens streams width"],
    post: Float[Array, "batch tokens streams"],
    comb: Float[Array, "batch tokens streams streams"],
) -> Array:
    require(on_device(x, residual, post, comb), ON_NPU)
    require(residual.numel() > 0, checks.EMPTY)
    require(dtype(x) in DTYPES and dtype(post) in DTYPES, common.INPUT_DTYPE)
    require(x.dtype == residual.dtype, common.MIXED_DTYPES)
    require(post.dtype == comb.dtype, common.MIXED_DTYPES)
    return tensor(residual.shape, residual.dtype)


@reference_for(PRE_V3)
def collapse_by(
    x: Array,
    hc_fn: Array,
    hc_scale: Array,
    hc_base: Array,
    pre_mix: Array | None,
    hc_mult: int,
    hc_sinkhorn_iters: int,
    norm_eps: float,
    hc_eps: float,
) -> tuple[Array, Array, Array, Array]:
    """The layer's input, the share of its output that each stream gets, how the streams mix, and their own shares.

    `pre_mix`, which is an earlier layer's last result, takes the place of those shares in the input.
    """
    streams, sizes = x.float(), [hc_mult, hc_mult, hc_mult**2]
    logits = layers.rms_norm(streams.flatten(-2), None, norm_eps)[0] @ hc_fn.T
    parts = zip(logits.split(sizes, -1), hc_scale.unbind(), hc_base.split(sizes), strict=True)
    before, after, mixing = (part * scale + base for part, scale, base in parts)
    mixing = mixing.unflatten(-1, (hc_mult, hc_mult)).softmax(-1) + hc_eps
    for axis in [-2, *[-1, -2] * (hc_sinkhorn_iters - 1)]:
        mixing = mixing / (mixing.sum(axis, keepdim=True) + hc_eps)
    shares = before.sigmoid() + hc_eps
    collapsed = ((shares if pre_mix is None else pre_mix)[..., None] * streams).sum(-2).to(x.dtype)
    return collapsed, 2 * after.sigmoid(), mixing, shares


@reference_for(PRE)
def collapse(
    x: Array,
    hc_fn: Array,
    hc_scale: Array,
    hc_base: Array,
    hc_mult: int,
    hc_sinkhorn_iters: int,
    norm_eps: float,
    hc_eps: float,
) -> tuple[Array, Array, Array]:
    return collapse_by(x, hc_fn, hc_scale, hc_base, None, hc_mult, hc_sinkhorn_iters, norm_eps, hc_eps)[:3]


@reference_for(POST)
def spread(x: Array, residual: Array, post: Array, comb: Array) -> Array:
    return (post.float()[..., None] * x[..., None, :] + comb.float().mT @ residual.float()).to(x.dtype)
