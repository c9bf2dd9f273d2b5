"""Kernels that load several elements at once. A tensor's storage is taken to be aligned, as torch allocates it."""

from shapecheck import Rule, require
from shapecheck.vocabulary import Array, itemsize

ALIGNMENT = Rule(
    "tensor-misaligned",
    "the kernel loads 16 or 32 bytes at a time, so the tensor must begin at such a multiple",
    hint="pass a tensor of its own, or cut the buffer at a multiple of 32 bytes",
    source="source: the host checks of FlashInfer 0.7.7 and of MiniMax-AI/MSA 2913dfd7",
    messages=(
        "data pointer must be ...aligned",
        "must have a ...-byte aligned",
    ),
)


def check_aligned(array: Array, alignment: int = 16) -> None:
    byte_offset = array.storage_offset() * itemsize(array)
    require(byte_offset % alignment == 0, ALIGNMENT)
