"""Files as people save them, and files that `shapecheck check` cannot read."""

import argparse
import ast
import inspect
import json
import os

import pytest

from shapecheck.static.source.index import MAX_BYTES, MAX_DEPTH
from shapecheck.static.source.syntax import descendants
from tests.static.samples import FAULTY, FAULTY_LINE, WARNED


def assert_named(project, name, reason):
    """The input is named with its reason, and the file after it is still checked."""
    project.write("z.py", FAULTY)
    result = project.shapecheck("check", "--format", "json", name, "z.py")
    [line] = result.stderr.splitlines()
    assert line.startswith(f"shapecheck: {name}: {reason}")
    assert [finding["path"] for finding in json.loads(result.stdout)["findings"]] == ["z.py"]
    assert result.exit_code == 2


UNREADABLE = {
    "syntax": (b"x = 1\ndef (:\n", "cannot be parsed: line 2: "),
    "NUL": (b"x = 1\n\0\n", "cannot be parsed: source code"),
    "not UTF-8": (b"x = 1\ny = 2\nz = '\xe9'\n", "cannot be decoded"),
    "UTF-16": ("x = 1\n".encode("utf-16"), "cannot be decoded"),
    "unknown cookie": (b"# coding: klingon\n", "cannot be decoded"),
    "no text encoding": (b"# coding: hex\n", "cannot be decoded"),
    "cookie against BOM": (b"\xef\xbb\xbf# coding: latin-1\n", "cannot be decoded"),
    "deep sum": (b"x = 1" + b" + 1" * MAX_DEPTH, "nested more than 400 deep"),
    "deep signs": (b"x = " + b"-" * 100_000 + b"1", "nested more than 400 deep"),
    "very deep sum": (b"x = 1" + b" + 1" * 200_000, "nested more than 400 deep"),
    "deep elif": (b"if x: pass\n" + b"elif x: pass\n" * MAX_DEPTH, "nested more than 400 deep"),
    "deep brackets": (b"x = " + b"(" * 500 + b")" * 500, "cannot be parsed: line 1: too many nested"),
}


@pytest.mark.parametrize("kind", UNREADABLE)
def test_a_file_that_is_not_python(project, kind):
    data, reason = UNREADABLE[kind]
    project.write("a.py", data)
    assert_named(project, "a.py", reason)


@pytest.mark.parametrize("name", ["absent.py", "no/such/folder", "x" * 300, "x" * 300 + "/a.py"], ids=lambda n: n[-14:])
def test_a_missing_path(project, name):
    assert_named(project, name, "cannot be read: ")


def test_a_folder_without_python(project):
    project.write("notes/a.txt", "")
    assert_named(project, "notes", "the folder holds no Python file")


def test_a_link_to_itself(project):
    os.symlink("a.py", "a.py")
    assert_named(project, "a.py", "cannot be read: ")


def test_a_pipe(project):
    os.mkfifo("a.py")
    assert_named(project, "a.py", "not a regular file")


def test_a_file_past_the_size_limit(project):
    os.truncate(project.write("a.py", ""), MAX_BYTES + 1)
    assert_named(project, "a.py", "larger than the limit of 16 MiB")


def test_nesting_just_within_the_limit_is_checked(project, check):
    source = FAULTY.replace("len(q) + 1", "len(q)" + " + 1" * (MAX_DEPTH - 10))
    assert [finding["line"] for finding in check(project.write("a.py", source))["findings"]] == [FAULTY_LINE]


def test_an_unreadable_neighbour_is_not_an_error(project, check):
    project.write("broken.py", "def (")
    source = "from broken import attend as other\n" + FAULTY.replace("    if pad:", "    if other(q) or pad:")
    assert check(project.write("a.py", source))["summary"]["files"] == 1


TEXT = WARNED.replace("mask", "masqué")
COOKIE = "# -*- coding: latin-1 -*-\n"
SAVED = {
    "UTF-8": f"\n\n{TEXT}".encode(),
    "BOM": f"\n\n{TEXT}".encode("utf-8-sig"),
    "BOM and cookie": f"# coding: utf-8\n\n{TEXT}".encode("utf-8-sig"),
    "CRLF": f"\n\n{TEXT}".replace("\n", "\r\n").encode(),
    "CR": f"\n\n{TEXT}".replace("\n", "\r").encode(),
    "form feed": f"\f\n# \u2028\n{TEXT}".encode(),
    "cookie": f"{COOKIE}\n{TEXT}".encode("latin-1"),
    "cookie on line 2": f"#!/bin/python\n{COOKIE}{TEXT}".encode("latin-1"),
    "cookie and CR": f"{COOKIE}\n{TEXT}".replace("\n", "\r").encode("latin-1"),
    "cookie after an accent": f"# René\n{COOKIE}{TEXT}".encode("latin-1"),
    "GBK": f"# coding: gbk\n# 注意力\n{TEXT}".encode("gbk"),
    "stray byte in a comment": b"# Ren\xe9\n\n" + TEXT.encode(),
}


@pytest.mark.parametrize("kind", SAVED)
def test_whatever_python_reads_is_read(project, check, kind):
    data = SAVED[kind]
    try:
        ast.parse(data)
    except SyntaxError:
        pytest.skip("this version of Python refuses it")
    [finding] = check(project.write("a.py", data))["findings"]
    assert (finding["line"], finding["function"]) == (6, "masqué")
    waived = data.replace(b"max(lengths))", b"max(lengths))  # shapecheck: ignore[quadratic-allocation]")
    assert check(project.write("a.py", waived))["findings"] == []


@pytest.mark.parametrize("form", ["text", "json", "github", "sarif"])
def test_a_name_that_is_not_utf_8(project, form):
    project.write(os.fsdecode(b"caf\xe9.py"), FAULTY)
    result = project.shapecheck("check", "--format", form, ".")
    assert (result.exit_code, result.stderr) == (1, "")
    assert "caf" in result.stdout


def test_the_quick_walk_meets_each_node_that_pythons_own_does():
    rare = "match a:\n case {'a': 1, **r} | A(x=[1, *b]): pass\nf'{a!r:{b}}', {**a}\ndef f(*, a, b=1): global z"
    tree = ast.parse(inspect.getsource(argparse) + rare)
    marks = (ast.expr_context, ast.operator, ast.cmpop, ast.boolop, ast.unaryop)
    assert set(descendants(tree)) == {node for node in ast.walk(tree) if not isinstance(node, marks)}
