"""Attention written out in float64, one query at a time."""

import math

import torch


def noise(*shape, dtype=torch.bfloat16):
    return torch.randn(shape).to(dtype)


def int32(values):
    return torch.tensor(values, dtype=torch.int32)


def attention(q, k, v, scale=None, sees=lambda row, key: True, softcap=0, bias=None, sinks=None):
    """Tensors are (tokens, heads, width). Gives the output and the log-sum-exp (tokens, heads)."""
    k, v = (part.double().repeat_interleave(q.shape[1] // part.shape[1], 1) for part in (k, v))
    out, lse = torch.zeros(*q.shape[:2], v.shape[2]), torch.full(q.shape[:2], -math.inf)
    for row in range(len(q)):
        keys = [key for key in range(len(k)) if sees(row, key)]
        scores = (k[keys] * q[row].double()).sum(2) * (scale or q.shape[2] ** -0.5)
        scores = softcap * (scores / softcap).tanh() if softcap else scores
        scores = scores if bias is None else scores + torch.stack([bias(row, key) for key in keys])
        lse[row] = (scores if sinks is None else torch.cat([scores, sinks[None]])).logsumexp(0)
        out[row] = ((scores - lse[row]).exp()[..., None] * v[keys]).sum(0)
    return out, lse


def band(rows, keys, left=math.inf, right=0):
    return lambda row, key: -left <= key - (row + keys - rows) <= right


def close(got, expected, tolerance=2e-2):
    torch.testing.assert_close(got.float(), expected.float(), atol=tolerance, rtol=tolerance)


def paged(sequences, block_size=128):
    """A cache (blocks, block size, heads, width) that is NaN where it is unused, and a table in falling order."""
    counts = [-(-len(sequence) // block_size) for sequence in sequences]
    cache = torch.full((sum(counts) + 2, block_size, *sequences[0].shape[1:]), math.nan, dtype=sequences[0].dtype)
    table, free = torch.zeros(len(counts), max(counts) + 1, dtype=torch.int32), list(range(1, sum(counts) + 1))
    for row, sequence in zip(table, sequences, strict=True):
        for column, part in enumerate(sequence.split(block_size) if len(sequence) else ()):
            row[column] = block = free.pop()
            cache[block, : len(part)] = part
    return cache, table
