"""vllm-ascend#1551, second half: a rotary table is regrown to the input's length times the scaling factor."""

import torch

from shapecheck import contract

TRAINED_POSITIONS, SCALING_FACTOR = 4096, 40
FREQUENCIES = 10000.0 ** -torch.linspace(0, 1, 32) / SCALING_FACTOR


def table(rows):
    angles = torch.outer(torch.arange(rows), FREQUENCIES)
    return torch.cat([angles.cos(), angles.sin()], dim=1)


@contract(memory_budget="256MiB")
def faulty_rotation(positions, sequence_length):
    return table(max(sequence_length, TRAINED_POSITIONS) * SCALING_FACTOR)[positions]


@contract(memory_budget="256MiB")
def repaired_rotation(positions, sequence_length):
    return table(TRAINED_POSITIONS * SCALING_FACTOR)[positions]


POSITIONS = torch.tensor([0, 4096, 131071])


def faulty():
    return faulty_rotation(POSITIONS, 131072)


def repaired():
    return repaired_rotation(POSITIONS, 131072)


def expected():
    angles = POSITIONS[:, None] * FREQUENCIES
    return torch.cat([angles.cos(), angles.sin()], dim=1)
