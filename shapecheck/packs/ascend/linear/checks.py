"""Rules that the kernels of linear attention share."""

from shapecheck import Rule, require
from shapecheck.packs.ascend import atb_checks as atb
from shapecheck.packs.common import rules as common
from shapecheck.vocabulary import Array, each_at_least

CSRC = "source: vllm-ascend 182b75ea84, csrc/"
RECURRENT = CSRC + "attention/recurrent_gated_delta_rule"
CONV = CSRC + "moe/causal_conv1d"

NEEDED = Rule(
    "delta-rule-argument-missing",
    "the schema lets this argument be None, but the kernel needs it",
    hint="pass beta, scale, the lengths and the state or its indices; the staged kernels need g",
    source=RECURRENT + "; Ascend/op-plugin 517f2e7, ChunkGatedDeltaRuleKernelNpuOpApi.cpp",
)
HEADS = Rule(
    "delta-rule-heads",
    "value heads are shared out evenly among key heads, and their number and width are limited",
    hint="pass the heads of this rank: the recurrent kernel takes 256 of width 512, the chunked one 64 of width 128",
    source=RECURRENT + "; Ascend/op-plugin 517f2e7, torch_npu-npu_chunk_gated_delta_rule.md",
    messages=("nk and nv should no bigger than 256", "nv should be an integer multiple of nk"),
)
STATE_INDEX = Rule(
    "state-index-out-of-range",
    "a request that has tokens must name a state that exists",
    hint="take the indices from the block table of the state's own cache group, and give padding requests no tokens",
    source=f"{CONV}, which skips the request, and {RECURRENT.removeprefix(CSRC)}, which goes outside the tensor",
)
ACCEPTED = Rule(
    "accepted-tokens-out-of-range",
    "the count of accepted tokens picks the state to resume from, so it is at least 1 and stays within those kept",
    hint="count the token that is always accepted; the recurrent kernel also stops at a count above the request's "
    "tokens in this step",
    source=f"{CONV}, which clamps it, and {RECURRENT.removeprefix(CSRC)}",
)


def check_heads(key: Array, value: Array, most: int, widest: int) -> None:
    key_heads, value_heads = key.shape[1], value.shape[1]
    require(key_heads > 0 and value_heads % key_heads == 0, HEADS)
    require(value_heads <= most, HEADS)
    require(key.shape[2] <= widest and value.shape[2] <= widest, HEADS)


def check_rows(query: Array, request_lengths: list[int]) -> None:
    require(each_at_least(request_lengths, 0), common.NEGATIVE_LENGTH)
    tokens = sum(request_lengths)
    require(query.shape[0] >= tokens, atb.ROWS_EXCEEDED)
