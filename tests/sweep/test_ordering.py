"""Which configurations `--since` runs first."""

from shapecheck.sweep.ordering import Run, likeliest_first


def test_another_way_through_the_changed_function_goes_before_a_quicker_repeat():
    runs = [Run({"a.py": {1, 2}}, 1), Run({"a.py": {1, 2}}, 2), Run({"a.py": {1, 3}}, 5)]
    assert likeliest_first(runs, {"a.py": {1, 2, 3}}) == [0, 2, 1]


def test_other_files_tell_runs_apart_that_are_alike_in_the_changed_one():
    plain, drafting = {"a.py": {1}, "b.py": {1}}, {"a.py": {1}, "b.py": {1, 2}}
    assert likeliest_first([Run(plain, 2), Run(plain, 1), Run(drafting, 9)], {"a.py": {1}}) == [2, 1, 0]


def test_nothing_is_lost_without_records():
    assert likeliest_first([Run({}, 0), Run({}, 0)], {"a.py": {1}}) == [0, 1]
