import torch

from . import inner


def forward(n):
    inner.launch(torch.zeros(n + 1, 4), [0, n], reverse=True)
    return inner.launch(torch.zeros(n + 1, 4), [0, n])
