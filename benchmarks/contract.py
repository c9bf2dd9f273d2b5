"""What `@contract` costs on `attend`, beside hand-written checks and jaxtyping + beartype.

python benchmarks/contract.py
"""

import time

import torch
from beartype import beartype
from jaxtyping import Float, jaxtyped
from torch import Tensor

from shapecheck import contract

FLOATS = frozenset({torch.float16, torch.bfloat16, torch.float32, torch.float64})


def by_hand(q, k, v, seq_lens, scale=1.0):
    if not (isinstance(q, Tensor) and isinstance(k, Tensor) and isinstance(v, Tensor)):
        raise TypeError
    if q.dtype not in FLOATS or k.dtype not in FLOATS or v.dtype not in FLOATS:
        raise TypeError
    T, H, D = q.shape
    Tk, Hk, Dk = k.shape
    Tv, Hv, Dv = v.shape
    if Dk != D or Tv != Tk or Hv != Hk or Dv != D:
        raise TypeError
    if not isinstance(seq_lens, list) or not isinstance(scale, float):
        raise TypeError
    for length in seq_lens:
        if type(length) is not int:
            raise TypeError
    if Tk != seq_lens[-1] or H % Hk != 0:
        raise TypeError
    result = q
    if not isinstance(result, Tensor) or result.dtype not in FLOATS:
        raise TypeError
    To, Ho, Do = result.shape
    if To != T or Ho != H or Do != D:
        raise TypeError
    return result


def with_shapecheck():
    @contract("Tk == seq_lens[-1]", "H % Hk == 0")
    def attend(
        q: Float[Tensor, "T H D"],
        k: Float[Tensor, "Tk Hk D"],
        v: Float[Tensor, "Tk Hk D"],
        seq_lens: list[int],
        scale: float = 1.0,
    ) -> Float[Tensor, "T H D"]:
        return q

    return attend


def with_jaxtyping():
    """Both relations, as jaxtyping can spell them: the last length as a size, and H as a multiple of Hk."""

    @jaxtyped(typechecker=beartype)
    def attend(
        q: Float[Tensor, "T H D"],
        k: Float[Tensor, "{seq_lens[-1]} Hk D"],
        v: Float[Tensor, "{seq_lens[-1]} Hk D"],
        seq_lens: list[int],
        scale: float = 1.0,
    ) -> Float[Tensor, "T Hk*(H//Hk) D"]:
        return q

    return attend


def with_jaxtyping_shapes_only():
    @jaxtyped(typechecker=beartype)
    def attend(
        q: Float[Tensor, "T H D"],
        k: Float[Tensor, "Tk Hk D"],
        v: Float[Tensor, "Tk Hk D"],
        seq_lens: list[int],
        scale: float = 1.0,
    ) -> Float[Tensor, "T H D"]:
        return q

    return attend


def batches():
    """Sixteen calls, each with other shapes."""
    for rows in range(3, 19):
        kv = torch.empty(rows + 4, 2, 16)
        yield torch.empty(rows, 8, 16), kv, kv.clone(), [1, 2, rows + 4]


def fastest(jobs, rounds):
    """The least thread time of each job in microseconds, over interleaved rounds."""
    best = dict.fromkeys(jobs, float("inf"))
    for _ in range(rounds):
        for name, (function, calls) in jobs.items():
            start = time.thread_time_ns()
            for arguments in calls:
                function(*arguments)
            best[name] = min(best[name], (time.thread_time_ns() - start) / len(calls) / 1000)
    return best


def main():
    calls = list(batches())
    call = fastest(
        {
            "hand-written": (by_hand, calls * 50),
            "shapecheck": (with_shapecheck(), calls * 50),
            "jaxtyping + beartype": (with_jaxtyping(), calls),
            "jaxtyping + beartype, shapes only": (with_jaxtyping_shapes_only(), calls),
        },
        rounds=300,
    )
    decoration = fastest(
        {"shapecheck": (with_shapecheck, [()] * 5), "jaxtyping + beartype": (with_jaxtyping, [()] * 5)},
        rounds=30,
    )
    for name, cost in call.items():
        decorating = f"{decoration[name]:8.0f} µs to decorate" if name in decoration else ""
        print(f"{name:35}{cost:8.2f} µs a call{decorating}")
    print(f"shapecheck / hand-written: {call['shapecheck'] / call['hand-written']:.2f}")
    lead = call["jaxtyping + beartype"] / call["shapecheck"]
    print(f"jaxtyping + beartype / shapecheck: {lead:.0f}")


if __name__ == "__main__":
    main()
