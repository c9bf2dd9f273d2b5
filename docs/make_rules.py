"""The pages of docs/rules/, made from the packs. `make docs` writes them."""

import re
from pathlib import Path

from shapecheck.cli import catalogue
from shapecheck.core.contracts import registry

TITLES = {
    "ascend": "Ascend kernels",
    "cuda": "CUDA kernels",
    "pytorch": "torch's own functions",
    "gaudi": "Gaudi's buckets",
    "general": "Triton kernels, sweeps and source code",
}
INDEX = """\
# Rules

`make docs` writes these pages from the packs. `shapecheck rules KERNEL` shows one kernel's rules, with its annotations,
and `shapecheck explain RULE` one rule, with a failing and a repaired call. [Limits](limits.md) says what is not
checked. No rule was run on a device: each rests on the reading, or the run on a CPU, that its basis names.

| Page | Kernels | Rules |
|---|--:|--:|
"""


def cell(text):
    return re.sub(r"[\\`*<|]|\b_|_\b", r"\\\g<0>", text)


def vendor(user):
    return next((each.module.split(".")[2] for each in registry.contracts_for(user)), "general")


def page(title, used, rules):
    bases = list(dict.fromkeys(rule.source for rule in rules if rule.source))
    lines = [f"# {title}", "", "| Applies to | Rules |", "|---|---|"]
    lines += [f"| `{name}` | {', '.join(sorted({rule.name for rule in used[name]}))} |" for name in used]
    lines += ["", "## By name", "", "| Rule | Level | Demands | Help | [Basis](#bases) |", "|---|---|---|---|--:|"]
    for rule in rules:
        basis = bases.index(rule.source) + 1 if rule.source else ""
        lines.append(f"| `{rule.name}` | {rule.level} | {cell(rule.reason)} | {cell(rule.hint)} | {basis} |")
    lines += ["", "## Bases", "", *(f"{number}. {cell(basis)}" for number, basis in enumerate(bases, 1))]
    return "\n".join(lines) + "\n"


def pages():
    users, found = dict(catalogue.users()), {"rules.md": INDEX}
    for name, title in TITLES.items():
        used = {user: rules for user, rules in users.items() if vendor(user) == name}
        rules = sorted({rule.name: rule for rules in used.values() for rule in rules}.values(), key=lambda r: r.name)
        found[f"rules/{name}.md"] = page(title, used, rules)
        found["rules.md"] += (
            f"| [{title}](rules/{name}.md) | {sum('.' in user for user in used) or ''} | {len(rules)} |\n"
        )
    assert {vendor(user) for user in users} <= TITLES.keys()
    return found


if __name__ == "__main__":
    for name, text in pages().items():
        (Path(__file__).parent / name).write_text(text, encoding="utf-8")
