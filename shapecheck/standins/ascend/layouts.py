"""Converts Ascend's layouts to and from (batch, tokens, heads, width). A packed layout is a batch of one."""

from torch import Tensor

from shapecheck.standins import paging

_AXES = "BSND"
_SPELT = {"TND": "SND", "NTD": "NSD"}


def to_batches(array: Tensor, layout: str, heads: int) -> Tensor:
    layout = _SPELT.get(layout, layout)
    if "H" in layout:
        array, layout = array.unflatten(-1, (heads, -1)), layout.replace("H", "ND")
    if "B" not in layout:
        array, layout = array[None], "B" + layout
    return array.permute([layout.index(axis) for axis in _AXES])


def from_batches(array: Tensor, layout: str) -> Tensor:
    axes = _SPELT.get(layout, layout).replace("H", "ND")
    array = array.permute([_AXES.index(axis) for axis in (axes if "B" in axes else "B" + axes)])
    array = array if "B" in axes else array[0]
    return (array.flatten(-2) if "H" in layout else array).contiguous()


def cache_by_block(cache: Tensor) -> Tensor:
    """With a block table the rank tells the form, and all but three axes have the block size last but one."""
    return cache if cache.ndim == 3 else paging.from_fractal(cache)
