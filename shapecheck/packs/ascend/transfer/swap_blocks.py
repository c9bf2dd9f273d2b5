"""vllm-ascend's `swap_blocks_batch`, which copies between raw addresses. It has rules, but no arithmetic."""

from jaxtyping import Int64

from shapecheck import Rule, contract_for, require
from shapecheck.packs.ascend import atb_checks as atb
from shapecheck.packs.common import rules as common
from shapecheck.vocabulary import Array, contiguous, each_at_least, lengths, on_host

_SOURCE = "source: vllm-ascend 182b75ea84, csrc/torch_binding.cpp"

DIRECTION = Rule(
    "unknown-copy-direction",
    "direction is 0, 1 or 2",
    hint="pass 0 to copy to the device, 1 to the host, and 2 within the device",
    source=_SOURCE,
    messages=("swap_blocks_batch: invalid direction",),
)
STRIDED = Rule(
    "address-table-strided",
    "the addresses and sizes are read as plain arrays, whatever their strides",
    hint="copy a broadcast or sliced table with .contiguous()",
    source=_SOURCE,
)


@contract_for("torch.ops._C_ascend.swap_blocks_batch")
def swap_blocks_batch(
    x: Int64[Array, "copies"], y: Int64[Array, "copies"], z: Int64[Array, "copies"], direction: int
) -> None:
    """`x` holds the sources, `y` the destinations and `z` the sizes in bytes."""
    require(on_host(x) and on_host(y) and on_host(z), atb.HOST_LENGTHS)
    require(contiguous(x) and contiguous(y) and contiguous(z), STRIDED)
    require(each_at_least(lengths(z), 0), common.NEGATIVE_LENGTH)
    if len(x) > 0:
        require(direction in (0, 1, 2), DIRECTION)
