"""What the LoRA kernels share. `bgmv` names an adapter for each token, and `sgmv` one for each run of tokens."""

from shapecheck import Rule, require
from shapecheck.packs.ascend import pointers
from shapecheck.packs.ascend.placement import ON_NPU
from shapecheck.packs.common import rules as common
from shapecheck.vocabulary import Array, contiguous, dtype, each_at_least, each_at_most, lengths, on_device

BINDING = "source: vllm-ascend 182b75ea84, torch_binding.cpp"
KERNELS = "source: vllm-ascend 182b75ea84, csrc/kernels/bgmv_*.cpp and sgmv_*.cpp"

TOKENS = Rule(
    "lora-token-mismatch",
    "x and y need a row for each token, and each token or run of tokens an adapter's index",
    hint="narrow the indices to the rows of x, padding included",
    source=BINDING,
    messages=("the first dimension of x, y, indices should be same",),
)
WEIGHT = Rule(
    "lora-weight-shape",
    "the weight is (adapters, outputs, inputs) or (adapters, 1, outputs, inputs), "
    "and the kernel takes those widths from its other arguments",
    hint="pad or shard the weight as x and y are",
    source=KERNELS,
    messages=("weight should be [num_loras, hidden_out, hidden_in]",),
)
ADAPTER = Rule(
    "lora-index-out-of-range",
    "the kernel would read past the last adapter",
    hint="pass the adapter's slot, not its id, and -1 for none",
    source=KERNELS,
)
UNALIGNED = Rule(
    "lora-width-unaligned",
    "the kernel copies whole blocks of 16 elements, and would miss the rest of a row",
    hint="pad the layer's width to a multiple of 16",
    source="inferred: the kernels of vllm-ascend 182b75ea84 move rows with DataCopy, which rounds down to 32 bytes",
)
EMPTY = Rule(
    "lora-without-tokens",
    "the launcher divides by the tokens for each core, which is then 0",
    "warning",
    hint="skip the call when there are no tokens",
    source=KERNELS,
)


def check_operands(x: Array, weight: Array, indices: Array, y: Array, outputs: int) -> None:
    require(on_device(x, weight, indices, y), ON_NPU)
    require(contiguous(x) and contiguous(weight) and contiguous(indices) and contiguous(y), pointers.STRIDED)
    require(x.shape[0] > 0, EMPTY)
    require(weight.ndim == 3 or (weight.ndim == 4 and weight.shape[1] == 1), WEIGHT, stop=True)
    require(weight.shape[-2:] == (outputs, x.shape[1]), WEIGHT)
    require(dtype(indices) == "int64", pointers.REINTERPRETED, stop=True)
    last_adapter = weight.shape[0] - 1
    require(each_at_most(lengths(indices), last_adapter), ADAPTER)


def check_tokens(x: Array, indices: Array, y: Array) -> None:
    require(x.shape[0] == y.shape[0] == indices.shape[0], TOKENS)


def check_runs(x: Array, lora_indices: Array, seq_len: Array, y: Array) -> None:
    require(on_device(seq_len), ON_NPU)
    require(contiguous(seq_len), pointers.STRIDED)
    require(y.shape[0] >= x.shape[0] and lora_indices.shape[0] >= seq_len.shape[0], TOKENS)
    require(dtype(seq_len) == "int64", pointers.REINTERPRETED, stop=True)
    require(each_at_least(lengths(seq_len), 0), common.NEGATIVE_LENGTH)
