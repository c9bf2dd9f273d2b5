"""shapecheck, pyrefly's tensor shapes and torchtyc on a model with jaxtyping's annotations, and on its faulty twins.

python benchmarks/models.py RIGHT.py FAULTY.py...

A mistake is found if its file gets a report on a line, or of a kind, that the right one does not. The peers must be
installed: pyrefly, pyrefly-torch-stubs, pyrefly-einops-stubs and torchtyc. pyrefly reads the annotations only under a
decorator of its own, so it gets a copy with that.
"""

import ast
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

TOOLS = {
    "shapecheck": (["shapecheck", "check", "--no-cache", "--format", "github"], r"line=(\d+),.*title=(.*?)::"),
    "pyrefly": (["pyrefly", "check", "--preset=default", "--output-format=min-text"], r":(\d+):.*\[([\w-]+)\]$"),
    "torchtyc": (["torchtyc", "check"], r":(\d+):\d+: (?:error|warning)\[(.*?)\]"),
}


def for_pyrefly(source):
    tree = ast.parse(source)
    for node in (node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)):
        shapes = re.findall(r"Tensor, '(.*?)'", ast.unparse(node))
        if axes := sorted(set(re.findall(r"\*?[a-zA-Z]\w*", " ".join(shapes)))):
            node.decorator_list.append(ast.parse(f"static_jaxtyping({' '.join(axes)!r})", mode="eval").body)
    return f"from shape_extensions import static_jaxtyping\n{ast.unparse(tree)}"


def reports(command, pattern, file):
    source = Path(file).read_text()
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "model.py").write_text(for_pyrefly(source) if command[0] == "pyrefly" else source)
        done = subprocess.run([*command, "model.py"], cwd=folder, capture_output=True, text=True)
    if done.returncode not in (0, 1):
        sys.exit(done.stderr or done.stdout)
    return set(re.findall(pattern, done.stdout, re.MULTILINE))


right, *twins = sys.argv[1:]
for name, tool in TOOLS.items():
    began, false = time.perf_counter(), reports(*tool, right)
    found = [twin for twin in twins if reports(*tool, twin) - false]
    seconds = (time.perf_counter() - began) / (len(twins) + 1)
    print(f"| {name} | {len(found)} of {len(twins)} | {len(false)} | {seconds:.1f} | {' '.join(found)}", flush=True)
