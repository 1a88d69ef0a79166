"""How the ranks of a job start, stop and fail."""

import os
import re
import shutil
import signal
import sys

import pytest
from safetensors.torch import save_file

import onefold
from helpers import (
    as_arguments,
    assert_same_training,
    metrics_of,
    steps_recorded,
    weights_of,
    write_rows,
)
from processes import assert_gone, await_steps, free_port, outcome, ranks_of

TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]


@pytest.fixture
def options(model, dataset, tmp_path):
    return {
        "model": model,
        "dataset": dataset,
        "output_dir": tmp_path / "run",
        "global_batch_size": 3,
        "train_iters": 100000,
        "lr": 1e-3,
        "lr_decay_style": "constant",
        "adam_eps": 1e-4,
    }


def test_a_signal_to_the_launcher_saves(options, start):
    launcher = start(as_arguments("sft", **options), env=os.environ | {"NPROC_PER_NODE": "2"})
    await_steps(launcher, options["output_dir"])
    launcher.send_signal(signal.SIGINT)
    report = launcher.communicate(timeout=120)[1]
    assert launcher.returncode == 128 + signal.SIGINT
    assert (
        report.count("continue with --resume"),
        report.count("data     6 rows"),
        report.count("Traceback"),
    ) == (1, 1, 0)
    step = steps_recorded(options["output_dir"])
    assert onefold.sft(**options, resume=True, exit_interval=step + 1)["step"] == step + 1
    assert len(metrics_of(options["output_dir"])) == step + 1


@pytest.mark.parametrize(
    ("number", "message"),
    [
        (signal.SIGKILL, "rank 1 was killed by SIGKILL"),
        (signal.SIGSTOP, "rank 1 has been silent for 6 s"),
        (signal.SIGTERM, "rank 1 got SIGTERM"),
    ],
)
def test_a_lost_rank_ends_the_job_without_a_save(options, start, number, message):
    launcher = start(as_arguments("sft", **options, nproc_per_node=2, distributed_timeout_minutes=0.1))
    await_steps(launcher, options["output_dir"])
    ranks = ranks_of(launcher)
    os.kill(ranks[1], number)
    status, (error,) = outcome(launcher)
    assert status == 1
    assert message in error
    assert not (options["output_dir"] / "checkpoints").exists()
    assert_gone(ranks)


def test_ranks_do_not_outlive_their_launcher(options, start):
    launcher = start(as_arguments("sft", **options, nproc_per_node=2))
    await_steps(launcher, options["output_dir"])
    ranks = ranks_of(launcher)
    launcher.kill()
    assert_gone(ranks)


def test_a_wait_longer_than_the_timeout_is_no_fault_while_a_rank_works(grpo_options):
    def slow(completions):
        import time

        time.sleep(7)
        return list(range(len(completions)))

    options = grpo_options | {"custom_rm_path": None, "num_rollout": 1, "rollout_batch_size": 1}
    assert (
        onefold.grpo(**options, reward=slow, nproc_per_node=2, distributed_timeout_minutes=0.05)["step"] == 1
    )


def test_a_job_in_which_no_rank_makes_progress_is_ended(options, start, tmp_path):
    model = shutil.copytree(options["model"], tmp_path / "model")
    # Opening a pipe that nobody writes to never returns, like a file on a dead network share.
    (model / "model.safetensors").unlink()
    os.mkfifo(model / "model.safetensors")
    launcher = start(
        as_arguments("sft", **options | {"model": model}, nproc_per_node=2, distributed_timeout_minutes=0.05)
    )
    status, (error,) = outcome(launcher)
    assert status == 1
    assert "no rank has made progress for 3 s" in error


def test_one_ranks_refusal_is_shown_once_and_nothing_is_written(options, start, tmp_path):
    rows = write_rows(tmp_path / "bad.jsonl", [{"input_ids": [1, 2]}, {"nonsense": 1}])
    launcher = start(as_arguments("sft", **options | {"dataset": rows}, nproc_per_node=2))
    report = launcher.communicate(timeout=120)[1]
    assert launcher.returncode == 2
    assert re.fullmatch(r"device .*\nerror: .*bad.jsonl line 2: .*\n", report)
    assert not options["output_dir"].exists()


def host_arguments(options, index, port, **changes):
    cluster = {"nnodes": 2, "node_rank": index, "master_addr": "127.0.0.1", "master_port": port}
    return as_arguments("sft", **options | cluster | changes)


def test_hosts_that_do_not_share_the_output_folder_are_refused(options, start, tmp_path):
    port = free_port()
    hosts = [
        start(host_arguments(options, index, port, output_dir=tmp_path / f"host-{index}/run"))
        for index in (0, 1)
    ]
    for status, (error,) in map(outcome, hosts):
        assert status == 2
        assert "rank 1 does not see rank 0's --output-dir" in error
    assert not list(tmp_path.glob("host-*"))


def test_hosts_with_other_options_are_refused(options, start):
    port = free_port()
    hosts = [start(host_arguments(options, index, port, seed=index)) for index in (0, 1)]
    expected = "error: rank 1: --seed is 1 here and 0 on rank 0; run the same command on every host"
    assert [outcome(host) for host in hosts] == [(2, [expected])] * 2


def test_hosts_with_other_weights_are_refused(options, own_model, start):
    save_file(
        {name: -tensor for name, tensor in weights_of(own_model).items()}, own_model / "model.safetensors"
    )
    port = free_port()
    hosts = [
        start(host_arguments(options, 0, port)),
        start(host_arguments(options, 1, port, model=own_model)),
    ]
    for status, (error,) in map(outcome, hosts):
        assert status == 2
        assert "rank 1: --model or --adapter holds other files" in error


def test_a_rank_of_another_build_is_refused(options, start, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "import onefold._build\nonefold._build.SOURCE_DIGEST = 'other'\n"
    )
    shared = os.environ | {"NNODES": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    hosts = [
        start(as_arguments("sft", **options), env=shared | own)
        for own in ({"NODE_RANK": "0"}, {"NODE_RANK": "1", "PYTHONPATH": str(tmp_path)})
    ]
    for status, (error,) in map(outcome, hosts):
        assert status == 2
        assert re.search(r"rank 1: it runs Onefold .*, and rank 0 runs Onefold", error)


def under_torchrun(hosts, start, **options):
    arguments = as_arguments("sft", **options)[1:]
    cluster = ["--nnodes=2", "--nproc-per-node=2", "--master-addr=10.77.0.1", "--master-port=29511"]
    return [
        start([*enter, *TORCHRUN, *cluster, f"--node-rank={index}", *arguments])
        for index, enter in enumerate(hosts)
    ]


def test_two_hosts_run_a_job_through_torchrun(options, two_hosts, start, tmp_path):
    options |= {"train_iters": 3}
    hosts = under_torchrun(two_hosts, start, **options, tensor_model_parallel_size=2)
    outputs = [host.communicate(timeout=180) for host in hosts]
    assert [host.returncode for host in hosts] == [0, 0], outputs
    assert [output.count("wrote ") for output, _ in outputs] == [1, 0]
    onefold.sft(**options | {"output_dir": tmp_path / "one"})
    assert_same_training(options["output_dir"], tmp_path / "one")


@pytest.mark.parametrize("saves", [True, False], ids=["torchrun is signalled", "a rank is killed"])
def test_under_torchrun_only_a_signal_to_the_launcher_saves(options, two_hosts, start, saves):
    arguments = as_arguments("sft", **options)[1:]
    launcher = start([*two_hosts[0], *TORCHRUN, "--nproc-per-node=2", "--master-addr=127.0.0.1", *arguments])
    await_steps(launcher, options["output_dir"])
    ranks = ranks_of(launcher)
    os.kill(*(launcher.pid, signal.SIGTERM) if saves else (ranks[1], signal.SIGKILL))
    report = launcher.communicate(timeout=120)[1]
    assert ("continue with --resume" if saves else "SIGKILL") in report
    assert any(options["output_dir"].glob("checkpoints/step-*")) == saves
    assert_gone(ranks)
