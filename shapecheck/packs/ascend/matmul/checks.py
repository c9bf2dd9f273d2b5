"""Rules that the matrix multiplications share."""

from shapecheck import Rule, require
from shapecheck.packs.ascend.releases import may_be_cann_9_1
from shapecheck.vocabulary import version_in

TRANSPOSED = "source: ops-nn 8.5.0 to e5c3fa9, aclnn_transpose_batch_mat_mul.cpp"
QUANTISED = "source: ops-nn 8.5.0 to e5c3fa9, aclnn_quant_matmul_v4.cpp"
_BOTH = TRANSPOSED + " and aclnn_quant_matmul_v4.cpp"

INNER_SIZE = Rule(
    "matmul-inner-mismatch",
    "the two matrices must agree on the axis that is summed over",
    hint="the weight is (inputs, outputs): transpose one that is stored as torch.nn.Linear stores it",
    source=_BOTH,
    messages=(
        "161002",
        "EZ1001",
        "k dim value of x and weight is not matched",
        "of x[...] should be equal with dim ... value of weight",
        "x1 k dim and x2 k dim should be same",
        "The k of x and weight should be equal",
    ),
)
BATCH = Rule(
    "matmul-batch-mismatch",
    "the two operands must agree on their batch axis",
    hint="check which axis of each is the batch; under tensor parallelism, split both by head",
    source="source: ops-nn e5c3fa9, transpose_batch_mat_mul_base_tiling.cpp; "
    "Ascend/op-plugin 517f2e7, QuantMatmulKernelNpuOpApi.cpp",
)
SCALE_SHAPE = Rule(
    "matmul-scale-shape",
    "a scale or offset has an entry for each output column, and a per-token scale one for each row",
    hint="flatten it, and slice it as the matrix that it belongs to is sliced",
    source=_BOTH,
    messages=(
        "161002",
        "EZ1001",
        "should be equal with NDim[...] of weight",
        "of perTokenScaleOptional should be equal with MDim",
        "Scale last dim should equal to x2 n dim",
        "PertokenScaleOptional 1st dim should be equal to x1 m dim",
        "antiquantScale shape must be",
    ),
)
BIAS_SHAPE = Rule(
    "matmul-bias-shape",
    "a bias is (columns,), or (batch, 1, columns) for a result with three axes",
    hint="slice the bias as the weight is sliced",
    source=QUANTISED,
    messages=(
        "161002",
        "EZ1001",
        "Bias ... dim should be equal to x2 n dim",
        "Bias dim-num should equal 3 or 1",
        "when bias's shape size is",
    ),
)
QUANT_DTYPE = Rule(
    "matmul-quant-dtype",
    "the kernel is not built for a scale, bias or result of this dtype",
    hint="cast a float16 scale to float32; npu_trans_quant_param packs a scale into int64",
    source=_BOTH,
    messages=(
        "161002",
        "EZ1001",
        "Tensor scale not implemented for",
        "When the dtype of out is ... scale dtype should be",
        "x's dtype must be same as antiquantScale's dtype",
        "antiquantScale dtype does not match with x dtype",
    ),
)
TOO_LONG = Rule(
    "matmul-axis-too-long",
    "except on Ascend 950, the kernel addresses at most 65,535 elements along this axis",
    hint="multiply in parts and concatenate, or use torch.bmm; "
    'CANN 9.1 lifts the limit for some calls: if you have it, set versions = {cann = "9.1"}',
    source=_BOTH + "; vllm-ascend#3578, #9780",
    messages=(
        "161002",
        "EZ1001",
        "should less or equal to 65535",
        "k,n shouldn't be larger than",
        "N should be less than 65536",
        "K should be less than 65536",
    ),
)
NEEDS_NEW_CANN = Rule(
    "matmul-needs-newer-cann",
    "before CANN 9.1, only Ascend 950 takes this call",
    "warning",
    hint='set versions = {cann = "9.1"} if you have it; else pad or split the operands, or use torch.bmm',
    source=_BOTH,
)


def check_row_length(row_length: int, lifted_in_9_1: bool) -> None:
    if not lifted_in_9_1:
        require(row_length <= 65535, TOO_LONG)
    elif may_be_cann_9_1():
        require(row_length <= 65535, NEEDS_NEW_CANN)
    elif not version_in("cann", ">=9.1"):
        require(row_length <= 65535, TOO_LONG)
