"""The time that `onefold plan` estimates, and the layout that it suggests."""

import json
import shlex

import pytest

import onefold
from helpers import as_arguments, run_cli
from shapes import SHAPES, config_file

PARTS = ("sampling", "training", "communication", "waiting")
CARDS = {"device": "npu", "device_memory": "64GiB"}


@pytest.fixture
def small(tmp_path):
    return {"model": config_file(tmp_path / "small", SHAPES["Qwen3-0.6B"]), **CARDS}


def time_of(job, **options):
    time = onefold.plan(job, **options)["time_estimate"]
    assert time["seconds"] == pytest.approx(sum(time[part] for part in PARTS))
    return time


def test_a_step_that_is_bound_by_arithmetic_takes_six_flops_per_weight_and_token(small):
    options = small | {"global_batch_size": 64, "max_length": 64, "device_tflops": 1, "device_gbps": 1e9}
    time = time_of("sft", **options)
    assert time["seconds"] == time["training"] == pytest.approx(6 * 596e6 * 64 * 64 / 0.85e12, rel=0.02)
    # The layers run once more, and the head does not.
    again = time_of("sft", **options, recompute_granularity="full")["seconds"]
    assert again / time["seconds"] == pytest.approx(1 + 440 / (3 * 596), rel=0.01)


def test_one_answer_takes_as_long_as_reading_the_weights_for_each_token(small):
    sizes = {"rollout_batch_size": 1, "n_samples_per_prompt": 2, "rollout_max_prompt_len": 1}
    time = time_of("grpo", **small, **sizes, rollout_max_response_len=50, device_gbps=1)
    assert time["sampling"] == pytest.approx(50 * 2 * 596e6 / 0.75e9, rel=0.02)


def test_replicas_with_no_sample_and_empty_stages_wait(small):
    options = small | {"global_batch_size": 1, "nproc_per_node": 4}
    for layout in ({}, {"pipeline_model_parallel_size": 4}):
        time = time_of("sft", **options, **layout)
        assert time["waiting"] > 2 * time["training"]


def test_the_faster_options_fit_and_give_the_time_that_was_promised(small):
    slow = {"tensor_model_parallel_size": 8, "optimizer_cpu_offload": True, "recompute_granularity": "full"}
    options = small | slow | {"nproc_per_node": 8, "global_batch_size": 64}
    time = time_of("sft", **options)
    assert time["faster"]["seconds"] < 0.5 * time["seconds"]
    given = as_arguments("plan", **options)
    arguments = ["plan", "sft", *given[given.index("plan") + 1 :], *shlex.split(time["faster"]["options"])]
    pasted = json.loads(run_cli(*arguments, "--json").stdout)["time_estimate"]
    assert (pasted["seconds"], pasted["faster"]) == (pytest.approx(time["faster"]["seconds"]), None)


def test_the_longest_answer_limits_what_more_engines_gain(tmp_path):
    options = CARDS | {
        "model": config_file(tmp_path, SHAPES["Qwen3.5-35B-A3B"]),
        "fully_async": True,
        "nproc_per_node": 8,
        "tensor_model_parallel_size": 4,
        "expert_model_parallel_size": 8,
        "optimizer_cpu_offload": True,
        "rollout_max_response_len": 8192,
    }
    few, many = (time_of("grpo", **options, nnodes=hosts) for hosts in (2, 32))
    assert many["training"] < few["training"] / 12
    assert few["seconds"] / 8 < many["seconds"] < few["seconds"]
    assert many["waiting"] > 0.5 * many["seconds"]


def test_a_mean_above_the_maximum_is_refused(small):
    with pytest.raises(onefold.RefusedError, match="--mean-length 65 is more than the maximum length, 64"):
        onefold.plan("sft", **small, max_length=64, mean_length=65)
