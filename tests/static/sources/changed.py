"""Tensors that are not what they were made as, and failures that the code expects."""

import contextlib

import numpy as np
import torch


def replaced_in_place(fill):
    weight, table, result, empty = torch.empty(2, 3), np.zeros(6), torch.empty(0), torch.empty(0)
    weight.data, table.shape = torch.empty(4, 4), (2, 3)
    torch.add(torch.zeros(4), 1, out=result)
    fill(empty, filled := torch.empty(3))
    parts = [torch.zeros(2)]
    list(map(parts.append, [torch.zeros(2)]))
    weight.view(16), table[1, 2], result.view(2, 2), empty.view(2, 2), torch.cat(parts).view(2, 2)
    filled.view(2, 2)  # error: reshape-mismatch


def halved(weight):
    rows = weight.shape[0]
    weight.data = weight.data[: rows // 2]
    torch.zeros(weight.shape[0] + 1, 2) + torch.zeros(rows + 3, 2)
    torch.zeros(weight.shape[0], 2).view(2 * weight.shape[0] + 1)  # error: reshape-mismatch


class Layer(torch.nn.Module):
    WIDTH, HEADS = 0, 3

    def __init__(self):
        self.cache = torch.tensor([])

    def forward(self):
        torch.zeros(8).view(self.WIDTH, 4), self.cache.view(2, 2)
        torch.zeros(8).view(self.HEADS, 4)  # error: reshape-mismatch


def falls_back(x):
    try:
        x = torch.zeros(2, 3).t().view(6)
    except (TypeError, RuntimeError):
        x = torch.zeros(6)
    with contextlib.suppress(IndexError):
        x = torch.zeros(2)[2]
    try:
        torch.zeros(3).view(2)  # error: reshape-mismatch
    except Exception:
        return None
    return x


def raises_again():
    try:
        torch.zeros(3).view(2)  # error: reshape-mismatch
    except RuntimeError as error:
        raise ValueError from error


def mixes():
    half, full = torch.zeros(2, 2, dtype=torch.bfloat16), torch.zeros(2, 2, dtype=torch.float32)
    with torch.autocast("cpu"):
        half @ full
    return half @ full  # error: operand-dtypes


@torch.autocast("cpu")
def mixes_under_a_decorator():
    return torch.zeros(2, 2, dtype=torch.bfloat16) @ torch.zeros(2, 2, dtype=torch.float32)


LIMITS, SIZES, FIXED = {"width": 3}, [3], {"width": 3}


def configure(width):
    LIMITS["width"] = width
    SIZES.insert(0, width)


def reads_tables():
    torch.zeros(8).view(LIMITS["width"], 4), torch.zeros(8).view(SIZES[0], 4)
    torch.zeros(8).view(FIXED["width"], 4)  # error: reshape-mismatch


def channels_last():
    torch.empty(2, 3, 4, 5, memory_format=torch.channels_last).permute(0, 2, 3, 1).view(-1)
    torch.empty(2, 3, 4, 5).clone(memory_format=torch.channels_last).permute(0, 2, 3, 1).view(-1)
    torch.empty(2, 3, 4, 5).clone().permute(0, 2, 3, 1).view(-1)  # error: view-of-strided


def skips_the_first():
    widths = iter((3, 2))
    next(widths)
    return [torch.zeros(8).view(width, 4) for width in widths]


class Rounded:
    @property
    def width(self):
        return self._width

    @width.setter
    def width(self, value):
        self._width = value - value % 2

    def use(self):
        self.width = 3
        return torch.zeros(8).view(self.width, 4)
