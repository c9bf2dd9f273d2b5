"""Many processes saving at once, and one that is killed while it saves."""

from shapecheck.cases import saving
from shapecheck.cases.replay import replay

CROWD = """
    import multiprocessing, os, pathlib, sys
    from shapecheck import ContractViolation, guard
    from vllm_gaudi.extension.bucketing.linear import warmup_range

    def work(barrier, minimums):
        barrier.wait()
        for minimum in minimums:
            try:
                warmup_range((minimum, 2, 8))
            except ContractViolation as violation:
                assert "could not be saved" not in violation.__notes__[0]

    def crowd(size, minimums):
        fork = multiprocessing.get_context("fork")
        barrier = fork.Barrier(size)
        with guard():
            workers = [fork.Process(target=work, args=(barrier, minimums(n))) for n in range(size)]
            [worker.start() for worker in workers], [worker.join() for worker in workers]
        print({worker.exitcode for worker in workers})
"""


def saved_by(project, code):
    project.write("vllm_gaudi/extension/bucketing/linear.py", "def warmup_range(config): ...")
    project.write("crowd.py", CROWD)
    result = project.python("-c", f"from crowd import *; {code}", SHAPECHECK_CASES="saved")
    return result.stdout.strip(), list((project.path / "saved").iterdir())


def test_sixteen_processes_save_one_violation_once(project):
    endings, [path] = saved_by(project, "crowd(16, lambda n: [9])")
    assert (endings, replay(path).outcome) == ("{0}", "violation")


def test_sixteen_processes_keep_to_the_limit(project):
    endings, paths = saved_by(project, "crowd(16, lambda n: range(10 + 4 * n, 14 + 4 * n))")
    assert (endings, [replay(path).outcome for path in paths]) == ("{0}", ["violation"] * saving.MAX_PER_RULE)


def test_a_killed_writer_leaves_no_case_and_blocks_nobody(project):
    kill = "pathlib.Path.replace = lambda *_: os.kill(os.getpid(), 9)"
    endings, [draft] = saved_by(project, f"{kill}; crowd(1, lambda n: [9])")
    assert endings == "{-9}" and draft.name.startswith(".")
    endings, [path] = saved_by(project, "crowd(1, lambda n: [9])")
    assert (endings, replay(path).outcome) == ("{0}", "violation")
