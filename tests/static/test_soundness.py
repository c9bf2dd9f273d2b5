"""Random programs against what they really do. Set SOUNDNESS_SEED and SOUNDNESS_COUNT for a longer search.

Each is run on all the inputs that its contract admits, and then gets a rule that is only just kept or broken.
"""

import itertools
import os
import random
import re
from collections import Counter

import torch

# " | " parts the choices for a <symbol>. In a statement, ";" starts a line and ">" at its start indents it.
GRAMMAR = {
    "c": "0 | 1 | 2 | 3 | -1 | -2 | 5",
    "size": "1 | 2 | 3",
    "a": "<c> | n | n | k | -n | box.size | table['rows']",
    "cut": ":<a> | <a>: | <a>:<a> | <a>::2",
    "int": """<a> + <a> | <a> * <c> | <a> // <a> | <a> % <a> | max(<a>, <a>) | abs(<a>) | len(<list>) | sum(<list>)
        | xs[<a>] | len(<tensor>) | x.size(-1) | x.numel() | (<a> if <test> else <a>) | (<a> and <a>) | len(box)
        | box.even | table.get('extra', <a>) | len(table) | depth(<a>) | next(iter(xs), <a>) | (lambda v: v + k)(<a>)
        | sum(pairs(xs)) | len({*xs, <a>}) | max(map(abs, xs), default=<a>) | <a> << <size> | <a> ** 2
        | (n + <c>).bit_length() | 1 << (k - 1).bit_length()""",
    "test": "<a> < <a> | <a> == <a> | n % 2 | <a> in xs | xs | flag | 'extra' in table | 0 < <a> <= 2 | all(xs)",
    "list": """xs[<cut>] | xs + [<a>] | [<a>] * <a> | sorted(xs) | [*xs, *x.shape] | [v for v in xs if v < <a>]
        | list(range(<a>, <a>)) | list(table.values()) | [at for at, v in enumerate(xs) if v]
        | list(filter(None, xs))""",
    "tensor": """x[<cut>] | x[..., <cut>] | x.reshape(<a>, -1) | x.transpose(0, -1) | torch.cat([x, x[<cut>]])
        | x.new_ones(<a>, 2) | x.split(<size>)[-1] | x.sum(0) | x.expand(<size>, *x.shape) | x[[0, -1]]
        | x @ x.T | x[None]""",
    "simple": """n = <int> | n = <int> | k = <int> | k += <int> | xs = <list> | x = <tensor> | x = <tensor>
        | xs.append(<a>) | k = xs.pop() | xs[<cut>] = [<a>] | box.size = <int> | box.even = <a> | box.grow(<a>)
        | table['rows'] = <int> | table['extra'] = <a> | table.pop('extra', 0) | k, *xs = [<a>, *xs] | x.unsqueeze_(0)
        | [xs][0].clear() | bump() | list(map(xs.append, [<a>]))""",
    "statement": """<simple> | <simple> | <simple> | if <test>:;><simple> | if <test>:;><simple>;else:;><simple>
        | for _ in range(<a>):;><simple> | for v in list(xs):;>if v == <a>:;>>break;><simple>;else:;><simple>
        | left = n;while left > 0:;>left -= 2;><simple> | if <test>:;>return | if (k := <int>) > 1:;><simple>
        | try:;><simple>;><simple>;except (IndexError, RuntimeError, ZeroDivisionError):;><simple>;finally:;>k += 1
        | match <a>:;>case 1:;>><simple>;>case _:;>><simple> | with suppress(IndexError):;>k = xs[<a>];><simple>""",
}
PROGRAM = """\
from contextlib import suppress
import torch
from jaxtyping import Float
from shapecheck import contract

@contract("got {relation}")
def need(got): ...

class Box:
    def __init__(self, size):
        self.size = size
    def __len__(self):
        return abs(self.size)
    def grow(self, by):
        self.size += by
    @property
    def even(self):
        return self.size - self.size % 2
    @even.setter
    def even(self, size):
        self.size = size + size % 2

def depth(n):
    return 0 if n <= 0 else 1 + depth(n - 1)

def pairs(items):
    for item in items:
        yield 2 * item

@contract("-1 <= n <= 3", "1 <= T <= 3")
def main(x: Float[torch.Tensor, "T 2"], n: int, flag: bool):
    k, xs, box, table = len(x), [n, 2, 0], Box(n), dict(rows=2)
    def bump():
        nonlocal k
        k += 1
{body}
    need({measure})
"""
MEASURES = {"n": "n", "k": "k", "xs": "len(xs) + sum(xs)", "x": "x.numel()", "box": "box.size", "table": "len(table)"}


def expand(text, rng):
    return re.sub(r"<(\w+)>", lambda found: expand(rng.choice(re.split(r"\s+\| ", GRAMMAR[found[1]])), rng), text)


def observed(source):
    """What `need` is given, without shapecheck. Nothing if a run fails."""
    names, seen = {}, []
    exec(re.sub(r"(?m)^@contract.*", "", source), names)
    names["need"] = seen.append
    try:
        for rows, n, flag in itertools.product(range(1, 4), range(-1, 4), (False, True)):
            names["main"](torch.zeros(rows, 2), n, flag)
    except (ArithmeticError, LookupError, RuntimeError, TypeError, ValueError):
        return []
    return seen


def draw(rng):
    """A program, and whether it breaks its rule."""
    while True:
        lines = [line for _ in range(rng.randint(1, 3)) for line in expand("<statement>", rng).split(";")]
        body = "\n".join("    " + re.sub(r"^>+", lambda found: "    " * len(found[0]), line) for line in lines)
        measure = MEASURES[rng.choice(re.findall(rf"\b({'|'.join(MEASURES)})\b", lines[-1])[:1] or ["k"])]
        if body.count("**") + body.count("<<") < 2 and (seen := observed(PROGRAM.format(**locals(), relation=""))):
            kept, broken = [f"<= {max(seen)}", f">= {min(seen)}"], [f"< {max(seen)}", f"!= {rng.choice(seen)}"]
            relation = rng.choice(kept + broken)
            return PROGRAM.format(**locals()), relation in broken


def test_no_verdict_is_false_and_most_are_reached(project, check):
    seed, count = os.environ.get("SOUNDNESS_SEED", "0"), int(os.environ.get("SOUNDNESS_COUNT", 200))
    programs = {f"p{at}.py": draw(random.Random(f"{seed}/{at}")) for at in range(count)}
    for name, (source, _) in programs.items():
        project.write(name, source)
    report, tally, false = check(".", "--undecided", "--no-cache"), Counter(), []
    for name, (source, is_broken) in programs.items():
        found = [each for each in report["findings"] if each["path"] == name]
        errors = {each["rule"][:3] for each in found if each["level"] == "error"}
        is_open = any(each["path"] == name and each["rule"][:3] == "got" for each in (*report["undecided"], *found))
        if errors - ({"got"} if is_broken else set()) or (is_broken and not is_open):
            false += [source.splitlines()[5], source.partition("k += 1")[2], *(f["message"] for f in found)]
        tally[is_broken, bool(errors) if is_broken else not is_open] += 1
    assert not false, "\n".join(false)
    assert all(tally[is_broken, True] > tally[is_broken, False] for is_broken in (True, False)), tally
