"""Plain operations in code without any contract."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch_npu
from huggingface_hub.dataclasses import strict
from pydantic import BaseModel


def stitched(rows, wide):
    table = torch.zeros(rows, 64)
    extra = torch.ones(rows, 128 if wide else 64)
    table[:] = extra[:, :64]
    return torch.cat([table, extra])  # error: concatenation-mismatch


class Buffers:
    def __init__(self, capacity):
        self.angles = torch.empty(capacity, 1, 128)

    def fill(self, fresh, count):
        self.angles[:count] = fresh.view(count, 1, 128)
        self.angles[:count] = fresh.view(count, 1, 64)  # error: assignment-mismatch

    def exotic(self):
        if self.style == "tree" and self.is_enabled:
            return self.angles.view(-1, 128).transpose(1, 2)  # warning: axis-out-of-range
        return None


def grouped(scores, is_grouped, groups=None):
    scores.view(len(scores), 0 if groups is None else groups, -1)
    return scores.view(len(scores), 4 if is_grouped else 0, -1)


def masks(first, second, third):
    near = (first < 0) | torch.ones(1, 1, 4, dtype=torch.bool)
    torch.cat([near, torch.ones(2, 3, 4, dtype=torch.bool)], dim=2)
    torch.where(third == 0, torch.ones(1, 4), 0).view(2, 4)
    torch.ones(1, 1, 4)[third > 1].view(1, 2, 2, 3)
    return torch.cat([torch.ones(1, 1, 4, dtype=torch.bool), second < 0], dim=2)


def halves(query, packed, ends, heads):
    options = {"input_layout": "TND", "num_heads": heads, "scale": 0.1, "actual_seq_lengths": ends}
    for chunk in packed:
        key, value = chunk.view(-1, heads, 256).split([128, 128], dim=-1)
        options["actual_seq_lengths_kv"] = chunk.ends
        torch_npu.npu_fused_infer_attention_score(query, key.contiguous(), value.contiguous(), **options)
        torch_npu.npu_fused_infer_attention_score(query, key, value, **options)  # warning: strided-key


@dataclass
class Context:
    budget: int | None = None


_context = Context()


def later():
    if _context.budget is not None:
        torch.zeros(2, 3).view(4)  # error: reshape-mismatch


def tracked(ids, masks, best):
    known = torch.tensor(ids) if ids else torch.empty(0)
    return known[best.item()] if len(masks) else None


@strict
class Decorated:
    heads: int = 8


class Validated(BaseModel):
    heads: int = 8


class Listed(NamedTuple):
    heads: int = 8


class Fixed:
    heads: int = 8


def defaults_may_be_changed(decorated: Decorated, validated: Validated, listed: Listed, fixed: Fixed):
    for config in (decorated, validated, listed):
        torch.zeros(config.heads, 2).view(3, 2)
    torch.zeros(fixed.heads, 2).view(3, 2)  # error: reshape-mismatch
