"""The output formats of `shapecheck check`."""

import json
import os
import urllib.parse
from pathlib import Path

import jsonschema
import pytest

from tests.static.samples import CALLER_LINE, CLEAN, FAULTY, FAULTY_LINE, HEAD, UNDECIDED, WARNED

ODD_NAME = "a,b: 5%0A é\n#.py"


def output(project, form, *arguments):
    return project.shapecheck("check", "--format", form, *arguments).stdout


def test_text(project):
    lines = output(project, "text", project.write("a.py", FAULTY)).splitlines()
    assert lines[0].startswith("error[T == n]: ")
    assert lines[1].startswith(f"  --> a.py:{FAULTY_LINE} in launch")
    assert any(line.startswith("  for example: ") for line in lines)
    assert f"  via forward   (a.py:{CALLER_LINE})" in lines
    assert lines[-1].startswith("1 error, 0 warnings in 1 file; 1 call site: ")
    assert lines[-1].endswith(" proved, 1 violated, 0 undecided")


def test_text_spells_out_the_control_characters_of_a_name(project):
    assert "--> a\\x1b[2J\\n.py:4 in mask" in output(project, "text", project.write("a\x1b[2J\n.py", WARNED))


def test_json(project, check):
    report = check(project.write("a.py", FAULTY))
    assert list(report) == ["findings", "summary"]
    assert list(report["summary"]) == ["files", "call_sites", "without_contract", "proved", "violated", "undecided"]
    [finding] = report["findings"]
    fixed = {"path", "line", "function", "rule", "level", "message", "parameters", "counterexample", "trace"}
    assert set(finding) == fixed | {"conditions"}
    assert [finding[key] for key in ("path", "line", "function")] == ["a.py", FAULTY_LINE, "launch"]
    assert (finding["rule"], finding["level"], sorted(finding["parameters"])) == ("T == n", "error", ["n", "q"])
    assert finding["trace"] == [{"path": "a.py", "line": CALLER_LINE, "function": "forward"}]
    assert finding["counterexample"]["n"] == finding["counterexample"]["q"]["tensor"][0] + 1


def test_json_names_a_method_with_its_class(project, check):
    source = "import torch\nclass Masks:\n    def make(self, n):\n        return torch.ones(sum(n), sum(n))\n"
    assert [finding["function"] for finding in check(project.write("a.py", source))["findings"]] == ["Masks.make"]


def test_the_undecided_are_listed_only_on_request(project, check):
    path = project.write("a.py", UNDECIDED)
    report = check(path, "--undecided")
    assert len(report["undecided"]) == report["summary"]["undecided"]
    [entry] = [entry for entry in report["undecided"] if entry["rule"] == "T == n"]
    assert list(entry) == ["path", "line", "function", "rule", "reason"]
    assert entry["reason"].startswith("nothing is known about ")
    for form, mark in [
        ("text", "undecided: nothing is known about q\n  a.py:9: "),
        ("github", "::notice "),
        ("sarif", '"open"'),
    ]:
        assert mark in output(project, form, path, "--undecided")
        assert mark not in output(project, form, path)


def test_github(project):
    project.write("a.py", FAULTY)
    project.write("b.py", WARNED)
    error, warning, summary = output(project, "github", ".").splitlines()
    assert error.startswith(f"::error file=a.py,line={FAULTY_LINE},endLine={FAULTY_LINE},title=T == n::")
    assert f"%0Avia forward   (a.py:{CALLER_LINE})" in error
    assert warning.startswith("::warning file=b.py,line=4,endLine=4,title=quadratic-allocation::")
    assert summary.startswith("1 error, 1 warning in 2 files")


def test_github_escapes_names_and_messages(project):
    rule = "max(T, 1) % 1 == len(q[:1])"
    project.write(ODD_NAME, FAULTY.replace("T == n", rule))
    annotation, _ = output(project, "github", ".").splitlines()
    _, head, message = annotation.split("::", 2)
    properties = dict(part.split("=", 1) for part in head.removeprefix("error ").split(","))
    assert properties["file"] == "a%2Cb%3A 5%250A é%0A#.py"
    assert urllib.parse.unquote(properties["title"]) == rule
    assert f"via forward   (a,b: 5%250A é\\n#.py:{CALLER_LINE})" in message.split("%0A")


@pytest.fixture
def sarif(project):
    """A log with an error, a warning, undecided rules and a file that could not be read."""
    for name, source in {ODD_NAME: FAULTY, "b.py": WARNED, "c.py": UNDECIDED, "d.py": "def ("}.items():
        project.write(name, source)
    return json.loads(output(project, "sarif", ".", "--undecided"))


def test_sarif(sarif):
    [run] = sarif["runs"]
    error, warning, *undecided = run["results"]
    assert (sarif["version"], error["level"], warning["level"]) == ("2.1.0", "error", "warning")
    assert {(entry["kind"], entry["level"]) for entry in undecided} == {("open", "none")}
    assert {entry["ruleId"] for entry in run["results"]} == {rule["id"] for rule in run["tool"]["driver"]["rules"]}
    assert error["locations"][0]["physicalLocation"] == {
        "artifactLocation": {"uri": "a%2Cb%3A%205%250A%20%C3%A9%0A%23.py"},
        "region": {"startLine": FAULTY_LINE, "endLine": FAULTY_LINE},
    }
    steps = error["codeFlows"][0]["threadFlows"][0]["locations"]
    assert [step["location"]["physicalLocation"]["region"]["startLine"] for step in steps] == [CALLER_LINE, FAULTY_LINE]
    [invocation] = run["invocations"]
    assert not invocation["executionSuccessful"]
    assert invocation["toolExecutionNotifications"][0]["message"]["text"].startswith("d.py: cannot be parsed")


def test_sarif_gives_a_file_outside_the_working_directory_an_absolute_uri(project, monkeypatch):
    path = project.write("a.py", WARNED)
    monkeypatch.chdir(project.write("elsewhere/b.py", "").parent)
    [result] = json.loads(output(project, "sarif", path))["runs"][0]["results"]
    assert result["locations"][0]["physicalLocation"]["artifactLocation"]["uri"] == path.as_uri()


SCHEMA = os.environ.get("SARIF_SCHEMA") and Path(os.environ["SARIF_SCHEMA"]).absolute()


@pytest.mark.skipif(not SCHEMA, reason="set SARIF_SCHEMA to the path of OASIS's sarif-schema-2.1.0.json")
def test_sarif_fits_its_schema(project, sarif):
    schema = json.loads(SCHEMA.read_bytes())
    validator = jsonschema.validators.validator_for(schema)(schema)
    clean = json.loads(output(project, "sarif", project.write("e.py", CLEAN)))
    assert [error.message for log in (sarif, clean) for error in validator.iter_errors(log)] == []
    assert not validator.is_valid(clean | {"version": "2.0.0"})


def test_a_branch_taken_twice_is_shown_once(project):
    source = f"""{HEAD}
def padded(rows):
    if rows > 3:
        return rows + 1
    return rows

@contract
def forward(q: Float[Tensor, "T D"], r: Float[Tensor, "S D"]):
    attend(q, len(q) + (padded(len(q)) - len(q)) * (padded(len(r)) - len(r)))
"""
    assert output(project, "text", project.write("a.py", source)).count("when rows > 3") == 1


def test_sarif_doubles_braces_and_describes_each_rule(project):
    source = "from shapecheck import contract\n@contract('n in {0}')\ndef f(n): ...\ndef g():\n    f(1)\n"
    [run] = json.loads(output(project, "sarif", project.write("a.py", source + WARNED)))["runs"]
    assert "n in {{0}}" in run["tool"]["driver"]["rules"][0]["fullDescription"]["text"]
    assert [rule["shortDescription"]["text"] for rule in run["tool"]["driver"]["rules"]] == [
        "the rule n in {{0}} holds",
        "no tensor has two axes that grow with the number of tokens",
    ]
