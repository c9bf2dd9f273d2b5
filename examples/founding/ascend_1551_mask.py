"""vllm-ascend#1551, first half: a mask of query tokens by context, for a kernel that reads one tile."""

import torch

from shapecheck import contract

TILE = 512


@contract(memory_budget="1GiB")
def faulty_mask(query_lengths, context_lengths):
    mask = torch.ones(sum(query_lengths), max(context_lengths), dtype=torch.bfloat16)
    return mask.triu_(1)[:TILE, :TILE]


@contract(memory_budget="1GiB")
def repaired_mask(query_lengths, context_lengths):
    return torch.ones(TILE, TILE, dtype=torch.bfloat16).triu_(1)


def faulty():
    return faulty_mask([4096, 4096], [131072, 65536])


def repaired():
    return repaired_mask([4096, 4096], [131072, 65536])


def expected():
    return (torch.arange(TILE)[:, None] < torch.arange(TILE)).bfloat16()
