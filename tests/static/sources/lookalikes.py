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


def one_or_several(axes, sizes, index):
    x = torch.zeros(2, 3, 4)
    x.permute(axes)[0, 0, 0], np.zeros((2, 3)).transpose(axes), x.sum(axes) + torch.zeros(5), x.mean(dim=axes).view(4)
    x.amax(axes).permute(0), x[None, None].squeeze(axes).permute(2, 1, 0), np.expand_dims(np.zeros(2), axes)[0, 0, 0]
    x[index][0, 0, 0], x[:, index][0, 0, 0], x.split(sizes)[0].view(5), x.repeat(sizes), x.expand(sizes), x.flip(axes)
    return x.permute([1, 0])  # error: axis-out-of-range
