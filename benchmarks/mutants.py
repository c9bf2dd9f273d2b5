"""Seeded shape mistakes in the lines of vllm-ascend that its last sweeps reached, as plants for sweep.py.

python benchmarks/mutants.py CHECKOUT [--count N] [--seed N] > mutants.json

Not every mutant is a bug: a slice may be redundant, and a padded count may do no harm.
"""

import argparse
import ast
import copy
import json
import random
import re
from pathlib import Path

from reach import FOLDERS, reached

COUNTS = re.compile(r"\w*num_\w*(tokens|reqs|decodes|prefills)\w*")


def mistakes(node, names):
    """Each kind of mistake that fits this expression, and the expression with it."""
    changed = copy.deepcopy(node)
    if isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Load):
        part = changed.slice.elts[0] if isinstance(changed.slice, ast.Tuple) else changed.slice
        if isinstance(part, ast.Slice) and part.upper and not isinstance(part.upper, ast.Constant):
            upper, part.upper = part.upper, None
            yield "dropped-slice", ast.unparse(changed)
            part.upper = ast.BinOp(upper, ast.Sub(), ast.Constant(1))
            yield "off-by-one", ast.unparse(changed)
    elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load) and COUNTS.fullmatch(node.id):
        twins = {f"{node.id}_padded", node.id.removesuffix("_padded"), node.id.replace("_actual_", "_input_")}
        yield from (("padded-for-real", twin) for twin in sorted(twins & names - {node.id}))
    elif isinstance(node, ast.Call) and getattr(node.func, "attr", "") in ("view", "reshape", "permute"):
        changed.args[-2:] = changed.args[:-3:-1]
        if ast.unparse(changed) != ast.unparse(node):
            yield "swapped-axes", ast.unparse(changed)


def mutants(file, lines, name):
    rows = file.read_bytes().splitlines()
    for function in (node for node in ast.walk(ast.parse(file.read_bytes())) if isinstance(node, ast.FunctionDef)):
        asserted = {part for node in ast.walk(function) if isinstance(node, ast.Assert) for part in ast.walk(node)}
        for node in (node for node in ast.walk(function) if node not in asserted):
            if isinstance(node, ast.expr) and node.lineno == node.end_lineno and node.lineno in lines:
                before = [each for each in ast.walk(function) if getattr(each, "lineno", node.lineno) < node.lineno]
                names = {
                    getattr(each, "id", None) or getattr(each, "arg", None)
                    for each in before
                    if not isinstance(each, ast.keyword)
                }
                for kind, text in mistakes(node, names):
                    row = rows[node.lineno - 1]
                    new = row[: node.col_offset].decode() + text + row[node.end_col_offset :].decode()
                    edit = {"file": name, "lines": [node.lineno] * 2, "with": new}
                    yield kind, f"{kind} {name}:{node.lineno}:{node.col_offset}", edit


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checkout", type=Path)
    parser.add_argument("--count", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    given = parser.parse_args()
    kinds = {}
    for file, lines in sorted(reached(given.checkout).items()):
        if (name := file.relative_to(given.checkout)).parts[1] in FOLDERS:
            for kind, label, edit in mutants(file, lines, name.as_posix()):
                kinds.setdefault(kind, {})[label] = [edit]
    draw = random.Random(given.seed)
    shuffled = [draw.sample(sorted(each.items()), len(each)) for _, each in sorted(kinds.items())]
    in_turn = [mutant for group in zip(*shuffled, strict=False) for mutant in group]
    print(json.dumps(dict(in_turn[: given.count]), indent=1))


if __name__ == "__main__":
    main()
