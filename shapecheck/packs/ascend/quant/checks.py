"""Rules that the quantisers share."""

from shapecheck import Rule, require
from shapecheck.packs.ascend.quant import formats
from shapecheck.vocabulary import Array, chip, tensor

MANUALS = "doc: ops-nn e5c3fa9, the aclnn manuals under quant/ and norm/"
WRAPPERS = "source: Ascend/op-plugin 517f2e7, the quantisers in op_plugin/ops/opapi"
EIGHT_BIT_FLOATS = (*formats.FP8, "hifloat8")

TARGET = Rule(
    "quant-target-dtype",
    "the kernel does not quantise to this dtype",
    hint="int8 suits every kernel but the MX ones, which take float8 and float4; 4-bit integers are torch.quint4x2",
    source=MANUALS,
)
OPTION = Rule(
    "quant-option",
    "the kernel does not take this mode, axis or block size, or not with this dtype",
    hint="leave it at its default; float8 is rounded by rint alone",
    source=MANUALS,
    messages=(
        "quant_mode only support 0 or 1",
        "swiglu_mode only support 0, 1 or 2",
        "inner_precise only support 0 or 1",
    ),
)
PACKING = Rule(
    "packed-width",
    "4-bit values are packed along the last axis, eight to an int32 or two to a byte",
    hint="pad the last axis, or split it among fewer ranks",
    source=WRAPPERS,
)
PARAMETER_SHAPE = Rule(
    "quant-parameter-shape",
    "a quantiser's scale, offset or bias has an entry for each channel of its input, or if per token for each row",
    hint="shard or slice it as the input is; with groups of rows, pass the scales of every expert",
    source=MANUALS,
    messages=(
        "561002",
        "activation_scale num(...) must be equal to the tokens num",
        "weight scale shape check failed",
        "quant scale shape check failed",
        "The shape size of weight_scale must be equal to the last dimension of x",
    ),
)
PARAMETER_DTYPE = Rule(
    "quant-parameter-dtype",
    "the kernel is not built for a scale, offset or bias of this dtype beside this input",
    hint="cast it once, after loading; most quantisers take the dtype of their input",
    source=MANUALS,
)
UNLISTED = Rule(
    "quant-dtype-not-listed",
    "the manual for A2 and A3 does not list this dtype of scale, offset or bias beside these operands",
    "warning",
    hint="a product's bias is float16 beside float16, and else float32; a scale is bfloat16 beside bfloat16, "
    "and float32 beside float16, where a norm's zero points are int32",
    source="doc: Ascend/op-plugin 517f2e7, the pages of npu_grouped_matmul, npu_weight_quant_batchmatmul and "
    "npu_add_rms_norm_quant",
    messages=(
        "161002",
        "EZ1001",
        "quant case only supports scale",
        "GMM: bias dtype does not match with required dtype",
        "biasOptional's dtype should be [DT_FLOAT]",
    ),
)
EMPTY = Rule(
    "quant-input-empty",
    "the manual does not allow an empty input",
    "warning",
    hint="skip the call when there are no tokens",
    source=MANUALS + ", and under matmul/",
)
REFUSED_EMPTY = Rule(
    "norm-input-empty",
    "the operator raises on an empty input",
    hint="skip the call when this rank has no tokens",
    source="source: vllm-ascend 182b75ea84, csrc/torch_binding.cpp",
)
ONLY_950 = Rule(
    "format-needs-ascend-950",
    "only Ascend 950 computes in 8-bit and 4-bit floating point",
    "warning",
    hint="use a checkpoint that is quantised to integers",
    source=MANUALS,
)


def check_chip(name: str) -> None:
    if name not in ("int8", "uint8", "int4", "int32", "float16", "bfloat16", "float32"):
        require(chip() is None or chip() == "950", ONLY_950)


def quantised(shape: tuple[int, ...], name: str) -> Array:
    """Describes values of this shape in the format `name`, once they are packed."""
    check_chip(name)
    if name not in formats.FOUR_BIT:
        return tensor(shape, formats.STORED_AS.get(name, name))
    per_element = 8 if name == "int4" else 2
    require(shape[-1] % per_element == 0, PACKING, stop=True)
    return tensor((*shape[:-1], shape[-1] // per_element), formats.STORED_AS[name])
