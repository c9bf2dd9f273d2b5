"""The lines that a sweep notes."""

SOURCE = """
import triton
import triton.language as tl


@triton.jit
def fill(out):
    tl.store(out, 1)


def launch(x):
    fill[(1,)](x)
    return x


def outer(x):
    launch(x)
    if x.item():
        return "after"
    return "never"
"""
RUN = """
import pathlib, torch, shapecheck
with shapecheck.stand_ins("triton"):
    from shapecheck.sweep.tracing import Tracer
    from engine import code
    tracer, first, second = Tracer(pathlib.Path.cwd(), "engine"), {}, {}
    with tracer.lines_into(first):
        code.outer(torch.zeros(1))
    with tracer.lines_into(second):
        code.launch(torch.zeros(1))
print(*first["engine/code.py"], "|", *second["engine/code.py"])
"""


def test_lines_after_a_launch_are_noted_and_each_run_has_its_own(project):
    project.write("engine/__init__.py", "")
    rows = project.write("engine/code.py", SOURCE).read_text().splitlines()
    printed = project.python("-c", RUN).stdout.split("|")
    first, second = ({rows[int(number) - 1].strip() for number in part.split()} for part in printed)
    assert {"return x", 'return "after"', "tl.store(out, 1)"} <= first and 'return "never"' not in first
    assert "return x" in second and "launch(x)" not in second
