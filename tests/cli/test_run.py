import importlib.util
import os
import signal
import subprocess
import sys

import pytest

from shapecheck.cases.replay import replay

RUN = ["-m", "shapecheck", "run", "--"]
BUCKETS = "vllm_gaudi.extension.bucketing.linear"
PRELUDE = f"import os, signal, sys; from {BUCKETS} import warmup_range as kernel; GOOD, BAD = (1, 2, 8), (9, 2, 8)\n"

OPERATOR = """
    import torch

    library = torch.library.Library("npu", "FRAGMENT")
    library.define(
        "npu_fused_infer_attention_score(Tensor query, Tensor key, Tensor value, *, SymInt[]? actual_seq_lengths=None,"
        " SymInt[]? actual_seq_lengths_kv=None, int num_heads=1, float scale=1.0, str input_layout='BSH') -> Tensor"
    )
    library.impl("npu_fused_infer_attention_score", lambda query, *_, **__: query.clone(), "CPU")
    library.define("npu_new(Tensor x) -> Tensor")
    library.impl("npu_new", torch.clone, "CPU")

    def attend(keys):
        query, key = (torch.ones(rows, 2, 128).bfloat16() for rows in (5, keys))
        return torch.ops.npu.npu_fused_infer_attention_score(
            torch.ops.npu.npu_new(query), key, key, actual_seq_lengths=[5], actual_seq_lengths_kv=[5],
            num_heads=2, scale=128**-0.5, input_layout="TND",
        )
"""


@pytest.fixture
def run(project):
    """Runs a script that has a kernel with a built-in contract, and no torch to wait for."""
    project.write(BUCKETS.replace(".", "/") + ".py", "def warmup_range(config): return list(config)")

    def run_script(text, **environment):
        project.write("script.py", PRELUDE + project.write("script.py", text).read_text())
        return project.python(*RUN, sys.executable, "script.py", **environment)

    return run_script


def test_a_clean_run_leaves_the_output_alone(run):
    result = run("print(kernel(GOOD))")
    assert (result.returncode, result.stdout) == (0, "[1, 2, 8]\n")
    assert f"1  {BUCKETS}.warmup_range" in result.stderr and "NOTHING" not in result.stderr


@pytest.mark.parametrize(("ending", "status"), [("pass", 1), ("sys.exit(7)", 7), ("os.kill(os.getpid(), 9)", 137)])
def test_an_error_that_was_caught_is_reported_and_the_exit_code_is_kept(run, ending, status):
    result = run(f"try: kernel(BAD)\nexcept TypeError: {ending}")
    assert result.returncode == status
    assert "error[bucket-min-above-max]" in result.stderr and "--> script.py:2" in result.stderr


def test_warn_mode_finishes_and_then_fails(run):
    result = run("for _ in range(3): kernel(BAD)\nprint('done')", SHAPECHECK="warn")
    assert (result.returncode, result.stdout) == (1, "done\n")
    assert "3  bucket-min-above-max" in result.stderr


def test_a_waived_rule_is_listed_as_skipped(run):
    result = run("kernel(BAD)", SHAPECHECK_IGNORE="bucket-min-above-max,bucket-range-empty")
    assert result.returncode == 0
    assert "skipped, waived: bucket-min-above-max (1)" in result.stderr


def test_children_count_once_however_they_start_and_end(run):
    result = run(
        """
        import multiprocessing
        from shapecheck import contract

        @contract("n > 0")
        def own(n): ...

        def work(ending):
            kernel(GOOD), own(1)
            os.kill(os.getpid(), ending) if ending else os._exit(0)

        if __name__ == "__main__":
            kernel(GOOD), own(1)
            for method in ("fork", "spawn", "forkserver"):
                for ending in (0, signal.SIGTERM, signal.SIGKILL):
                    child = multiprocessing.get_context(method).Process(target=work, args=(ending,))
                    child.start()
                    child.join()
        """
    )
    assert result.returncode == 0
    assert f"10  {BUCKETS}.warmup_range" in result.stderr and "10  script.own" in result.stderr


def test_threads_lose_no_counts(run):
    result = run(
        """
        from concurrent.futures import ThreadPoolExecutor
        sys.setswitchinterval(1e-6)
        list(ThreadPoolExecutor(4).map(kernel, [GOOD] * 500))
        """
    )
    assert "500 calls checked" in result.stderr


def test_the_projects_contracts_reach_a_child_in_another_folder(project, tmp_path_factory):
    project.configure('contracts = ["rules"]\ncases = "saved"')
    project.write(
        "rules.py",
        """
        from shapecheck import Rule, contract_for, require

        @contract_for("colorsys.rgb_to_hsv")
        def _(r, g, b):
            require(r <= 1, Rule("unit", "colours end at 1"))
        """,
    )
    command = 'cd "$1" && "$0" -c "import colorsys; colorsys.rgb_to_hsv(2, 0, 0)"'
    result = project.python(*RUN, "sh", "-c", command, sys.executable, tmp_path_factory.mktemp("elsewhere"))
    assert "1  unit" in result.stderr and len(list((project.path / "saved").iterdir())) == 1


@pytest.mark.parametrize("ending", ["", "raise ValueError"])
def test_the_users_sitecustomize_still_runs(project, run, ending):
    project.write("site/sitecustomize.py", f"import sys; sys.marks = getattr(sys, 'marks', 0) + 1\n{ending}")
    path = os.pathsep.join([str(project.path / "site"), os.environ.get("PYTHONPATH", "")])
    result = run("kernel(GOOD); print(sys.marks)", PYTHONPATH=path)
    assert (result.returncode, result.stdout) == (0, "1\n") and "1 call checked" in result.stderr


def test_a_process_without_kernels_imports_nothing_and_the_report_is_loud(project):
    result = project.python(*RUN, sys.executable, "-c", "import sys; print({'shapecheck', 'numpy'} & set(sys.modules))")
    assert (result.returncode, result.stdout) == (0, "set()\n")
    assert "NOTHING WAS CHECKED: no call" in result.stderr


def test_a_package_that_imports_another_before_it_defines_its_kernel(project):
    project.write("flashinfer.py", "")
    project.write("torch_npu.py", "import flashinfer\ndef _npu_paged_attention(**given): ...")
    result = project.python(*RUN, sys.executable, "-c", "import torch_npu; torch_npu._npu_paged_attention()")
    assert "1  torch_npu._npu_paged_attention" in result.stderr
    assert "NOTHING WAS CHECKED: every rule was skipped" in result.stderr


def test_pytest_and_its_workers(project):
    project.write("test_own.py", "from shapecheck import contract\ndef test(): contract('n > 0')(lambda n: n)(1)")
    result = project.python(*RUN, sys.executable, "-m", "pytest", "-n1", "-Werror::pytest.PytestAssertRewriteWarning")
    assert result.returncode == 0
    assert "1 call checked" in result.stdout and "1 call checked" in result.stderr


def test_off_is_loud(run):
    result = run("kernel(BAD)", SHAPECHECK="off")
    assert result.returncode == 0 and "NOTHING WAS CHECKED: the mode is off" in result.stderr


def test_a_process_that_cannot_be_guarded_runs_and_is_named(project, run):
    result = project.python(*RUN, "env", "SHAPECHECK=loud", sys.executable, "-c", PRELUDE + "print(kernel(BAD))")
    assert (result.returncode, result.stdout) == (0, "[9, 2, 8]\n")
    assert "WITHOUT GUARDS" in result.stderr and "'loud' is not one of" in result.stderr


def test_a_command_that_cannot_run(project):
    assert project.shapecheck("run").exit_code == 2
    result = project.shapecheck("run", "--", "no-such-program")
    assert result.exit_code == 2 and "cannot run 'no-such-program'" in result.stderr


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP])
def test_a_signal_goes_to_the_command_and_the_report_follows(run, number):
    script = PRELUDE + "print(kernel(GOOD), flush=True); sys.stdin.read()"
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([sys.executable, *RUN, sys.executable, "-c", script], text=True, **pipes) as process:
        process.stdout.readline()
        process.send_signal(number)
        assert process.wait(60) == 128 + number
        assert "1 call checked" in process.stderr.read()


def test_two_torchrun_ranks_over_gloo(project):
    project.write("vendor.py", OPERATOR)
    project.write(
        "rank.py",
        """
        import torch.distributed as dist
        from vendor import attend

        dist.init_process_group("gloo")
        total = attend(5).float()
        dist.all_reduce(total)
        assert total.mean() == 2
        if dist.get_rank() == 1:
            attend(8)
        dist.barrier()
        """,
    )
    launch = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    launch += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "rank.py"]
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    result = project.python(*RUN, sys.executable, *launch, GLOO_SOCKET_IFNAME=loopback, SHAPECHECK_CASES="saved")
    report = result.stderr.rpartition("shapecheck: 3 calls checked")[2]
    assert result.returncode == 1
    assert "3  torch_npu.npu_fused_infer_attention_score" in report and "1  kv-length-mismatch" in report
    assert "without a contract:\n    3  torch.ops.npu.npu_new\n" in report
    [case] = (project.path / "saved").iterdir()
    assert [finding.rule for finding in replay(case).findings] == ["kv-length-mismatch"]


@pytest.mark.skipif(not importlib.util.find_spec("ray"), reason="Ray is not installed")
def test_ray_tasks_and_a_killed_actor(project):
    project.write("vendor.py", OPERATOR)
    project.write(
        "driver.py",
        """
        import ray

        def work(keys):
            from vendor import attend
            return len(attend(keys))

        @ray.remote
        class Worker:
            def step(self, keys): return work(keys)

        ray.init("local", num_cpus=1, resources={"TPU": 0}, include_dashboard=False, object_store_memory=10**8)
        print(ray.util.get_node_ip_address(), ray.get(ray.remote(work).remote(5)))
        worker = Worker.remote()
        try:
            ray.get(worker.step.remote(8))
        except TypeError:
            print("refused")
        ray.kill(worker)
        """,
    )
    # Without this file Ray asks cloud metadata servers where it runs, even with usage statistics off.
    project.write("ray_bootstrap_config.yaml", "max_workers: 0")
    loopback_only = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}
    result = project.python(*RUN, sys.executable, "driver.py", HOME=str(project.path), **loopback_only)
    assert result.returncode == 1 and "127.0.0.1 5\n" in result.stdout and "refused" in result.stdout, result.stderr
    assert "2  torch_npu.npu_fused_infer_attention_score" in result.stderr and "1  kv-length-mismatch" in result.stderr


def test_contracts_may_import_a_package_that_only_a_stand_in_provides(project):
    project.configure('contracts = ["backend"]')
    project.write("backend.py", "import torch_npu, shapecheck\n@shapecheck.contract_for('mine.op')\ndef op(): ...")
    result = project.python(
        "-m", "shapecheck", "run", "--stand-ins", "torch_npu", "--", sys.executable, "-c", "import backend"
    )
    assert result.returncode == 0 and "WITHOUT GUARDS" not in result.stderr
    assert "your contracts that got no call: mine.op" in result.stderr
    assert "mine.op" in project.shapecheck("rules").stdout and "torch_npu" not in sys.modules
