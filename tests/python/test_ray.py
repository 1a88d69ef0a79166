"""Jobs on Ray clusters, each in network namespaces of the test's own."""

import contextlib
import os
import secrets
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

import onefold
from helpers import as_arguments, assert_same_training, metrics_of, steps_recorded
from jobs_on_devices import events_of
from processes import assert_gone, await_steps, make_two_hosts, outcome, rank_of, starter

RAY = str(Path(sys.executable).with_name("ray"))
HEAD = "10.77.0.1:6379"


@pytest.fixture(scope="module", autouse=True)
def ray_environment():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RAY_USAGE_STATS_ENABLED", "0")
        patch.setenv("RAY_AUTH_TOKEN", secrets.token_hex(32))
        yield


def as_head(folder):
    return ["--head", "--include-dashboard=false", "--disable-usage-stats", f"--temp-dir={folder}"]


def start_ray(start, enter, number, role, environment=os.environ):
    options = [f"--node-ip-address=10.77.0.{number}", "--num-cpus=1", "--object-store-memory=80000000"]
    node = start(
        [*enter, RAY, "start", *role, *options, "--block"],
        env=environment | {"PYTHONUNBUFFERED": "1"},
        stderr=subprocess.STDOUT,
    )
    assert any("Ray runtime started" in line for line in node.stdout)


@pytest.fixture(scope="module")
def head():
    """The command that enters the head of a cluster of two hosts, with one CPU each."""
    with tempfile.TemporaryDirectory() as folder, starter() as start:
        hosts = make_two_hosts(start)
        start_ray(start, hosts[0], 1, as_head(folder))
        start_ray(start, hosts[1], 2, [f"--address={HEAD}"])
        yield hosts[0]


def ranks_in(run):
    """Process ids, by rank, of the ranks that write to this folder."""
    ranks = {}
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            command = (process / "cmdline").read_bytes()
            if b"onefold.__main__" in command and os.fsencode(run) in command:
                ranks[rank_of(process.name)] = int(process.name)
    return ranks


@pytest.fixture
def options(grpo_options):
    return grpo_options | {
        "ray_address": HEAD,
        "fully_async": True,
        "resource": '{"actor": [1, 1], "rollout": [1, 1]}',
    }


def test_two_hosts_run_the_async_job_with_the_launchers_environment(head, options, start, tmp_path):
    (tmp_path / "from_outside.py").write_text(
        "import os, signal\n"
        "def reward(completions, label):\n"
        "    if label[0] in (1, 4):\n"
        "        os.kill(os.getpid(), signal.SIGKILL if label[0] == 1 else signal.SIGSTOP)\n"
        "    return [float(os.environ['PRIZE'])] * len(completions)\n"
    )
    options |= {"custom_rm_path": "from_outside.py:reward", "shuffle": False, "reward_timeout": 2}
    launcher = start([*head, *as_arguments("grpo", **options)], env=os.environ | {"PRIZE": "7"}, cwd=tmp_path)
    printed, report = launcher.communicate(timeout=180)
    assert launcher.returncode == 0, report
    assert "wrote " in printed
    assert "3 of 3 publications verified" in report
    steps = metrics_of(options["output_dir"])
    assert [(step["rollout/raw_reward"], step["rollout/reward_failures"]) for step in steps] == [(7, 4)] * 2


def test_a_request_that_the_cluster_cannot_meet_is_refused(head, options, start):
    launchers = [
        start([*head, *as_arguments("grpo", **options | change)])
        for change in (
            {"resource": '{"actor": [1, 2], "rollout": [1, 1]}'},
            {"device": "cuda"},
            {"ray_address": "10.77.0.2:1"},
        )
    ]
    messages = [
        "asks for 3 CPU (2 for the trainer and 1 for the rollout), and the Ray cluster has 2 CPU",
        "asks for 2 GPU",
        "no Ray cluster answers",
    ]
    for (status, (error,)), message in zip(map(outcome, launchers), messages, strict=True):
        assert status == 2
        assert message in error


def test_lost_ranks_are_named_restarted_and_leave_nothing_behind(head, options, start):
    run = options["output_dir"]
    options |= {
        "num_rollout": 100000,
        "distributed_timeout_minutes": 0.05,
        "save_interval": 2,
        "max_restarts": 3,
    }
    launcher = start([*head, *as_arguments("grpo", **options)])
    for rank, number in ((0, signal.SIGKILL), (1, signal.SIGKILL), (0, signal.SIGSTOP), (1, signal.SIGSTOP)):
        await_steps(launcher, run, steps_recorded(run) + 4)
        ranks = ranks_in(run)
        os.kill(ranks[rank], number)
        assert_gone(ranks)
    report = launcher.communicate(timeout=120)[1]
    assert launcher.returncode == 1
    for line in (
        "warning: rank 0 was killed",
        "warning: rank 1 was killed",
        "warning: rank 0 has been silent",
        "error: rank 1 has been silent",
    ):
        assert line in report


@pytest.mark.parametrize(
    "noset", ["", pytest.param("1", marks=pytest.mark.thorough)], ids=["Ray hides the other cards", "NOSET"]
)
def test_a_cluster_with_npus_and_no_gpu_runs_the_async_job(npu, options, two_hosts, start, noset, tmp_path):
    cards = npu.environment(cards=8, allows=["fp32_inputs"], trace="calls") | {
        "ASCEND_RT_VISIBLE_DEVICES": "2,5"
    }
    cards |= {"RAY_EXPERIMENTAL_NOSET_ASCEND_RT_VISIBLE_DEVICES": noset} if noset else {}
    with tempfile.TemporaryDirectory() as folder, starter() as start_node:
        start_ray(start_node, two_hosts[0], 1, [*as_head(folder), '--resources={"NPU": 2}'], cards)
        options |= {"dtype": "float32", "max_staleness": 0, "adam_eps": 1e-4}
        launcher = start([*two_hosts[0], *as_arguments("grpo", **options)], env=cards)
        assert outcome(launcher) == (0, [])
    assert sorted(event.bytes for event in events_of(npu, "open")) == [2, 5]
    on_cpu = {"ray_address": None, "fully_async": None, "resource": None, "output_dir": tmp_path / "cpu"}
    onefold.grpo(**options | on_cpu)
    assert_same_training(options["output_dir"], tmp_path / "cpu")


def test_sft_on_a_cluster_that_the_job_starts(model, dataset, two_hosts, start, tmp_path):
    options = {"model": model, "dataset": dataset, "global_batch_size": 3, "adam_eps": 1e-4}
    arguments = as_arguments(
        "sft", **options, output_dir=tmp_path / "run", ray_address="local", nproc_per_node=2
    )
    assert outcome(start([*two_hosts[0], *arguments])) == (0, [])
    onefold.sft(**options, output_dir=tmp_path / "one")
    assert_same_training(tmp_path / "run", tmp_path / "one")
