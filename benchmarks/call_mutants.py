"""Mechanical mistakes at the calls of torch_npu's kernels. Lines keep their numbers."""

import ast
import itertools
import random

from shapecheck.core.contracts import loading, registry


def kernel_calls(tree):
    """Each call that spells out a kernel with a contract, with that contract and the function around it."""
    loading.load_packs()
    owners = {
        node: function
        for function in ast.walk(tree)
        if isinstance(function, ast.FunctionDef)
        for node in ast.walk(function)
    }
    for node in ast.walk(tree):
        contracts = registry.contracts_for(ast.unparse(node.func)) if isinstance(node, ast.Call) else []
        if contracts and contracts[0].guarded:
            yield node, contracts[0], owners.get(node, tree)


def _arguments(call, contract):
    named = dict(zip(contract.positional, call.args, strict=False)) | {k.arg: k.value for k in call.keywords if k.arg}
    return {name: node for name, node in named.items() if not isinstance(node, ast.Constant | ast.Starred)}


def _is_slice(node):
    return isinstance(node, ast.Subscript) and any(isinstance(part, ast.Slice) for part in ast.walk(node.slice))


def delete_slice(call, contract, function, pick):
    """In an argument, or in an earlier assignment to the variable that is passed."""
    given = list(_arguments(call, contract).values())
    names = {node.id for node in given if isinstance(node, ast.Name)}
    earlier = [node for node in ast.walk(function) if isinstance(node, ast.Assign) and node.lineno < call.lineno]
    values = given + [node.value for node in earlier if getattr(node.targets[0], "id", None) in names]
    slices = [node for value in values for node in ast.walk(value) if _is_slice(node)]
    return [(node := pick(slices), ast.unparse(node.value))] if slices else []


def swap_arguments(call, contract, function, pick):
    """Two neighbours, neither of them a literal."""
    given = list(_arguments(call, contract).values())
    pairs = [(a, b) for a, b in itertools.pairwise(given) if ast.unparse(a) != ast.unparse(b)]
    a, b = pick(pairs) if pairs else (None, None)
    return [(a, ast.unparse(b)), (b, ast.unparse(a))] if pairs else []


def change_dtype(call, contract, function, pick):
    """A cast to float32, of an argument that the contract annotates with a shape."""
    arrays = [node for name, node in _arguments(call, contract).items() if name in contract.declaration.specs]
    return [(node := pick(arrays), f"({ast.unparse(node)}).to(torch.float32)")] if arrays else []


MUTATIONS = (delete_slice, swap_arguments, change_dtype)


def mutated(source, mutation):
    """The source with one mistake for each call that admits one, and the lines of those calls."""
    starts = [0]
    for line in source.splitlines(keepends=True):
        starts.append(starts[-1] + len(line))

    def span(node):
        return starts[node.lineno - 1] + node.col_offset, starts[node.end_lineno - 1] + node.end_col_offset

    edits, lines = {}, []
    for call, contract, function in kernel_calls(ast.parse(source)):
        own = mutation(call, contract, function, random.Random(call.lineno).choice)
        edits |= {span(node): text for node, text in own}
        lines += [call.lineno] * bool(own)
    end = len(source)
    for (start, stop), text in sorted(edits.items(), reverse=True):
        if stop <= end:
            breaks = "\n" * source[start:stop].count(b"\n")
            source, end = source[:start] + f"({text}{breaks})".encode() + source[stop:], start
    return source, lines
