"""vLLM's `concat_mla_q`, which joins the latent and the rotary part of a query."""

from jaxtyping import Shaped

from shapecheck import Rule, contract_for, require
from shapecheck.packs.common import rules as common
from shapecheck.packs.cuda import flash_checks as flash
from shapecheck.packs.cuda.vllm.mla import checks as mla
from shapecheck.vocabulary import Array, dtype, on_device

WIDTHS = Rule(
    "latent-query-widths",
    "the kernel is built for a latent part that is a multiple of 512, and a rotary part of 64",
    hint="use torch.cat for other widths",
    source=mla.SOURCE,
    messages=("nope_dim must be a multiple of 512", "rope_dim must be 64, got"),
)


@contract_for("vllm._custom_ops.concat_mla_q", aliases=["torch.ops._C_cache_ops.concat_mla_q"])
def concat_mla_q(
    ql_nope: Shaped[Array, "tokens heads _"], q_pe: Shaped[Array, "tokens heads _"], q_out: Shaped[Array, "_ _ _"]
) -> None:
    require(on_device(ql_nope, q_pe, q_out), flash.ON_DEVICE)
    require(dtype(ql_nope) in common.HALF, common.INPUT_DTYPE)
    require(ql_nope.dtype == q_pe.dtype == q_out.dtype, common.MIXED_DTYPES)
    require(ql_nope.shape[2] % 512 == 0 and q_pe.shape[2] == 64, WIDTHS)
    require(q_out.shape[0] >= ql_nope.shape[0] and q_out.shape[1] >= ql_nope.shape[1], common.OUTPUT)
    require(q_out.shape[2] == ql_nope.shape[2] + q_pe.shape[2], common.OUTPUT)
    require(ql_nope.stride(2) == 1 and q_pe.stride(2) == 1 and q_out.stride(2) == 1, flash.NOT_CONTIGUOUS)
