"""Objects that are no tensors, with methods that are named like a tensor's."""

import numpy as np
import torch


class Column:
    def view(self, count=None):
        return np.zeros((4, 4))[:count]


class Table:
    def __init__(self):
        self.declared: Column | None = None
        self.made = self.array = None

    def grow(self):
        self.made, self.array = Column(), torch.zeros(4)
        self.other = Column()

    def read(self):
        torch.zeros(1)
        return self.declared.view(2)[0, 1], self.other.view(2)[0, 1]

    def wrong(self):
        return self.array.view(2, 2)[0, 1, 1]  # error: axis-out-of-range


def without_sizes(column, formula):
    torch.zeros(1)
    return column.view()[1:], column.reshape()[0], formula.expand()[0]


def frames(frame, tree):
    torch.zeros(1)
    leaves, structure = tree.flatten()
    totals = [len(frame.sum()), *frame.max(), frame.sum().sum(0), frame.sum()[0, 1]]
    firsts = frame.sum()[0], frame.max()["age"], frame.min()[:2], tree.flatten()[0][1], leaves[0], structure
    return totals, firsts, torch.zeros(3).view(2)  # error: reshape-mismatch


def arrays(x: torch.Tensor):
    torch.zeros(1)
    return x.sum()[0]  # error: axis-out-of-range
