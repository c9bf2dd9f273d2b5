"""`torch_npu.npu_transpose_batchmatmul`: (batch, rows, inner) by (batch, inner, columns), giving rows first."""

from collections.abc import Sequence

from jaxtyping import Shaped

from shapecheck import Rule, contract_for, require
from shapecheck.extend import reference_for
from shapecheck.packs.ascend.matmul import checks as shared
from shapecheck.packs.ascend.placement import ON_NPU
from shapecheck.packs.common import rules as common
from shapecheck.vocabulary import Array, chip, dtype, not_covered, on_device, tensor, version_in

DTYPES = ("float16", "bfloat16", "float32")
UNCHANGED, ROWS_FIRST, COLUMNS_FIRST = (0, 1, 2), (1, 0, 2), (0, 2, 1)

PERMUTATION = Rule(
    "unsupported-permutation",
    "perm_x1 is (0, 1, 2) or (1, 0, 2), perm_x2 is (0, 1, 2) or (0, 2, 1), and perm_y is (1, 0, 2)",
    hint="permute the tensor yourself, before or after the call",
    source=shared.TRANSPOSED,
    messages=("161002", "EZ1001", "the perm of ... should be ["),
)
TRANSPOSED_WEIGHT = Rule(
    "transposed-weight-not-portable",
    "except on Ascend 950, perm_x2=(0, 2, 1) needs perm_x1=(1, 0, 2), no scale and no batch split",
    "warning",
    hint="transpose the weight once, after loading it",
    source=shared.TRANSPOSED,
    messages=("161002", "EZ1001", "When x2 is transposed, input scale or batch_split_factor"),
)
BIAS = Rule(
    "matmul-bias-unsupported",
    "the kernel declares a bias but does not take one",
    hint="add the bias to the result",
    source=shared.TRANSPOSED,
    messages=("The bias is not support in TBMM",),
)
SPLIT = Rule(
    "batch-split-factor",
    "batch_split_factor is a positive divisor of the batch, and 1 if there is a scale",
    hint="leave it at 1 and view the result",
    source=shared.TRANSPOSED,
    messages=(
        "161002",
        "EZ1001",
        "batch_split_factor[...] should be",
        "batch_split_factor should be 1 when the scale is not null",
    ),
)


@contract_for(
    "torch_npu.npu_transpose_batchmatmul",
    aliases=["torch.ops.npu.npu_transpose_batchmatmul"],
    renamed={"x1": "input", "x2": "weight"},
)
def npu_transpose_batchmatmul(
    input: Shaped[Array, "_ _ _"],
    weight: Shaped[Array, "_ _ _"],
    *,
    bias: Array | None = None,
    scale: Array | None = None,
    perm_x1: Sequence[int] | None = None,
    perm_x2: Sequence[int] | None = None,
    perm_y: Sequence[int] | None = None,
    batch_split_factor: int | None = 1,
) -> Array:
    input_order = UNCHANGED if perm_x1 is None else tuple(perm_x1)
    weight_order = UNCHANGED if perm_x2 is None else tuple(perm_x2)
    parts = 1 if batch_split_factor is None else batch_split_factor
    require(input_order in (UNCHANGED, ROWS_FIRST), PERMUTATION, stop=True)
    require(weight_order in (UNCHANGED, COLUMNS_FIRST), PERMUTATION, stop=True)
    if perm_y is not None:
        require(tuple(perm_y) == ROWS_FIRST, PERMUTATION)
    require(on_device(input, weight), ON_NPU)
    require(bias is None, BIAS)
    require(dtype(input) in DTYPES, common.INPUT_DTYPE)
    require(input.dtype == weight.dtype, common.MIXED_DTYPES)

    batch, rows, inner_size = input.shape[input_order[0]], input.shape[input_order[1]], input.shape[2]
    head_axis, row_axis, column_axis = weight_order
    columns = weight.shape[column_axis]
    require(weight.shape[head_axis] == batch, shared.BATCH)
    require(weight.shape[row_axis] == inner_size, shared.INNER_SIZE)
    require(parts > 0 and batch % parts == 0, SPLIT, stop=True)

    if chip() != "950":
        require(batch <= 65535 and columns <= 65535, shared.TOO_LONG)
        # With rows first, one row of the input spans every batch.
        row_length = batch * inner_size if input_order == ROWS_FIRST else inner_size
        plain_rows_first = input_order == ROWS_FIRST and scale is None and parts == 1
        shared.check_row_length(row_length, lifted_in_9_1=plain_rows_first)
        if not plain_rows_first:
            require(weight_order == UNCHANGED, TRANSPOSED_WEIGHT)
        if not version_in("cann", ">=9.1"):
            require(weight_order == UNCHANGED, shared.NEEDS_NEW_CANN)
            alignment = 128 if version_in("cann", "<9") else 16
            require(inner_size % alignment == 0 and columns % alignment == 0, shared.NEEDS_NEW_CANN)

    if scale is not None:
        require(parts == 1, SPLIT)
        require(dtype(scale) in ("int64", "uint64") and dtype(input) == "float16", shared.QUANT_DTYPE)
        require(scale.shape == (batch * columns,), shared.SCALE_SHAPE)
        if chip() != "950":
            require(batch * columns <= 65535, shared.TOO_LONG)
        not_covered("the dtype of a scaled result, on which the documentation and the source differ")
    if parts > 1:
        return tensor((parts, rows, batch * columns // parts), input.dtype)
    return tensor((rows, batch, columns), input.dtype)


@reference_for("torch_npu.npu_transpose_batchmatmul")
def compute(
    input: Array,
    weight: Array,
    perm_x1: Sequence[int] | None,
    perm_x2: Sequence[int] | None,
    perm_y: Sequence[int] | None,
) -> Array:
    product = input.permute(*perm_x1 or (0, 1, 2)).float() @ weight.permute(*perm_x2 or (0, 1, 2)).float()
    return product.permute(*perm_y or (1, 0, 2)).to(input.dtype).contiguous()
