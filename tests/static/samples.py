"""Short sources for the tests of the command."""

HEAD = """\
from jaxtyping import Float
from torch import Tensor
from shapecheck import contract

@contract("T == n")
def attend(q: Float[Tensor, "T D"], n: int): ...

"""
CLEAN = f"""{HEAD}\
@contract
def forward(q: Float[Tensor, "T D"]):
    attend(q, len(q))
"""
FAULTY = f"""{HEAD}\
def launch(q, rows):
    attend(q, rows)

@contract
def forward(q: Float[Tensor, "T D"], pad: bool):
    if pad:
        launch(q, len(q) + 1)
"""
FAULTY_LINE, CALLER_LINE = 9, 14
UNDECIDED = f"""{HEAD}\
def forward(q, rows):
    attend(q, rows)
"""
WARNED = """\
import torch

def mask(lengths):
    return torch.zeros(sum(lengths), max(lengths))
"""
