"""Prints the examples of `shapecheck explain`, chosen from tests/cases. `make docs` runs it."""

import copy
import json
import math
import re
from collections import defaultdict
from pathlib import Path

from shapecheck.cases.files import parse_case
from shapecheck.cases.replay import Replay, judge_calls
from shapecheck.cases.values import CaseError
from shapecheck.core.base.errors import ContractError
from shapecheck.core.contracts import loading, registry

ABSENT = object()
REPORT = re.compile(r"https://github\.com/\S+/(?:pull|issues)/\d+")


def findings(case):
    """None if the case cannot be judged."""
    try:
        judge_calls(parse_case(case), outcome := Replay(Path()))
    except (CaseError, ContractError):
        return None
    return None if outcome.error else outcome.findings


def kernels(case):
    return [registry.canonical(call["op"]) for call in case["calls"]]


def differences(a, b):
    return [
        (at, name)
        for at, (x, y) in enumerate(zip(a["calls"], b["calls"], strict=False))
        for name in {**x["kwargs"], **y["kwargs"]}
        if x["kwargs"].get(name, ABSENT) != y["kwargs"].get(name, ABSENT)
    ]


def mends(rule, case):
    return (found := findings(case)) is not None and not any(f.level == "error" or f.rule == rule for f in found)


def nearer(rule, failing, passing):
    """A passing case, with as many of the failing one's arguments as leave it passing."""

    def taking(places):
        case = copy.deepcopy(passing)
        for at, name in places:
            case["calls"][at]["kwargs"].pop(name, None)
            case["calls"][at]["kwargs"] |= {k: v for k, v in failing["calls"][at]["kwargs"].items() if k == name}
        return case

    places = differences(failing, passing)
    for kept in places:
        if mends(rule, case := taking([place for place in places if place != kept])):
            return case
    for place in places * 2:
        passing = case if mends(rule, case := taking([place])) else passing
    return passing


def example(rule, broken, passing):
    """`broken` has the cases that break the rule, with their findings. Those that break no other go first."""

    def distance(pair):
        (bad, found), good = pair
        others = len({finding.rule for finding in found if finding.rule != rule and finding.level == "error"})
        is_other = kernels(bad) != kernels(good) or bad.get("settings") != good.get("settings")
        places = differences(bad, good)
        # Leaving an argument out is seldom the repair that is wanted.
        drops = any(good["calls"][at]["kwargs"].get(name) is None for at, name in places)
        return others, is_other, drops, len(places) or math.inf, len(json.dumps(bad))

    pairs = [(each, good) for each in broken for good in passing[kernels(each[0])[-1]]]
    if not (pair := next((pair for pair in sorted(pairs, key=distance) if mends(rule, pair[1])), None)):
        raise SystemExit(f"{rule}: tests/cases has no call of {kernels(broken[0][0])[-1]} that keeps it")
    (failing, found), good = pair
    repaired = nearer(rule, failing, good) if kernels(good) == kernels(failing) else good
    expect = "violation" if any(finding.level == "error" for finding in found) else "warning"
    return {"failing": failing | {"expect": expect}, "repaired": repaired | {"expect": "pass"}}


def main():
    loading.load_packs()
    broken, reports, passing = defaultdict(list), defaultdict(set), defaultdict(list)
    for path in sorted((Path(__file__).parents[1] / "tests/cases").rglob("*.json")):
        data = json.loads(path.read_bytes())
        found = findings(case := {key: data[key] for key in ("format", "settings", "calls") if key in data})
        for count, kernel in enumerate(kernels(case) * all(finding.level != "error" for finding in found), 1):
            passing[kernel].append(case | {"calls": case["calls"][:count]})
        for rule in {finding.rule for finding in found}:
            broken[rule].append((case, found))
            reports[rule].update(REPORT.findall(data.get("source", "")) * (data.get("expect", "pass") != "pass"))
    lines = [
        f"{json.dumps(rule)}: {json.dumps(example(rule, cases, passing) | {'reports': sorted(reports[rule])})}"
        for rule, cases in sorted(broken.items())
    ]
    print("{\n" + ",\n".join(lines) + "\n}")


if __name__ == "__main__":
    main()
