"""The custom masks of FlashInfer's prefill wrappers."""

from typing import Any

from shapecheck import Rule, require
from shapecheck.packs.cuda.flashinfer import checks as wrappers
from shapecheck.vocabulary import Array, differences, dtype, lengths, unknown

SOURCE = wrappers.LATEST + "flashinfer/prefill.py and flashinfer/quantization/packbits.py"

SIZE = Rule(
    "wrapper-mask-size",
    "a custom mask has an entry for each query and key of every request, fewer than 2**31 in all; "
    "a packed one has eight in each uint8",
    hint="build the mask for the padding requests too: its size is the sum of query length times key length",
    source=SOURCE + "; nothing checks it; sglang#6309",
)
BUFFERS = Rule(
    "wrapper-mask-buffers",
    "with use_cuda_graph a custom mask needs a buffer that holds it packed, and one for its offsets",
    hint="construct the wrapper with custom_mask_buf for the largest batch, and a mask_indptr_buf like qo_indptr_buf",
    source=SOURCE,
    messages=(
        "custom_mask_buf must be initialized with a torch.Tensor",
        "mask_indptr_buf must be initialized with a torch.Tensor",
    ),
)
PACKED = Rule(
    "wrapper-packed-mask-batch",
    "for a mask that comes packed, the plan counts offsets in bits and the kernel in bytes, "
    "so only the first request finds its part",
    "warning",
    hint="pass the unpacked custom_mask",
    source=SOURCE + "; include/flashinfer/attention/variants.cuh",
)
BACKEND = Rule(
    "wrapper-mask-backend",
    "fa3 refuses a custom mask, and cutlass ignores it and a window",
    hint='construct the wrapper with backend="fa2"',
    source=SOURCE,
)


def check_no_items(prefix_len_ptr: Array | None) -> None:
    if prefix_len_ptr is not None:
        require(unknown("the masks of multi-item scoring have no contract"), SIZE)


def check_mask(
    constructed: Any,
    custom_mask: Array | None,
    packed_custom_mask: Array | None,
    qo_indptr: Array,
    key_lengths: list[int],
) -> None:
    """A packed mask takes the place of the other. Each request's part of it begins at a new byte."""
    require(constructed.backend in ("auto", "fa2"), BACKEND)
    sizes = [rows * keys for rows, keys in zip(differences(lengths(qo_indptr)), key_lengths, strict=False)]
    mask_entries = sum(sizes)
    packed_bytes = sum([(size + 7) // 8 for size in sizes])
    require(mask_entries < 2**31, SIZE)
    if packed_custom_mask is not None:
        require(dtype(packed_custom_mask) == "uint8", SIZE)
        require(packed_custom_mask.numel() >= packed_bytes, SIZE)
        require(packed_custom_mask.numel() == 0 or len(qo_indptr) <= 2, PACKED)
    elif custom_mask is not None:
        require(custom_mask.numel() >= mask_entries, SIZE)
    if constructed.use_cuda_graph:
        mask_buffer, offsets_buffer = constructed.custom_mask_buf, constructed.mask_indptr_buf
        copied_bytes = packed_bytes if packed_custom_mask is None else len(packed_custom_mask)
        require(mask_buffer is not None and mask_buffer.numel() >= copied_bytes, BUFFERS)
        require(offsets_buffer is not None and offsets_buffer.numel() == len(qo_indptr), BUFFERS)
