"""`onefold plan`, the checks that a run shares with it, and the memory that runs really take."""

import json
import re
import shlex

import pytest

import onefold
from helpers import ragged_rows, read_rows, run_cli, write_rows
from shapes import SHAPES, config_file

QWEN3_5_35B = SHAPES["Qwen3.5-35B-A3B"]
# 118M parameters.
MEDIUM = QWEN3_5_35B | {
    "num_hidden_layers": 4,
    "hidden_size": 768,
    "num_attention_heads": 4,
    "vocab_size": 16000,
    "num_experts": 32,
    "num_experts_per_tok": 4,
    "moe_intermediate_size": 256,
    "linear_num_key_heads": 4,
    "linear_num_value_heads": 8,
}
JOB = {
    "device": "npu",
    "device_memory": "64GiB",
    "nproc_per_node": 8,
    "tensor_model_parallel_size": 4,
    "expert_model_parallel_size": 8,
    "recompute_granularity": "full",
    "optimizer_cpu_offload": True,
    "max_tokens_per_gpu": 10240,
    "rollout_max_response_len": 8192,
}


@pytest.fixture
def large(tmp_path):
    return config_file(tmp_path, QWEN3_5_35B)


def test_the_35b_fits_64_gib_devices(large):
    plan = onefold.plan("grpo", model=large, **JOB)
    assert plan["parameters"] == 34_660_610_688
    assert plan["host_memory"] == plan["checkpoint_bytes"] == 12 * plan["parameters"]
    assert plan["ray_resources"] == {"NPU": 8}
    assert "optimizer" not in plan["memory"]["held"]
    assert not plan["roles"][1]["resharded"]

    plan = onefold.plan(
        "grpo", model=large, **JOB, nnodes=2, pipeline_model_parallel_size=2, rollout_num_gpus_per_engine=8
    )
    assert plan["ray_resources"] == {"NPU": 16}
    assert plan["host_memory"] == pytest.approx(6 * plan["parameters"], rel=1e-3)
    assert [plan["roles"][1][key] for key in ("resharded", "tensor", "expert", "pipeline")] == [True, 4, 8, 1]
    assert plan["memory"]["sampling"]["resharded weights"] == pytest.approx(
        2 * (32.2e9 / 8 + 2.45e9 / 4), rel=0.02
    )


def test_an_asynchronous_job_is_planned_role_by_role(large):
    resource = {"actor": [1, 8], "rollout": [1, 8]}
    options = JOB | {"nnodes": 2, "fully_async": True, "resource": resource, "rollout_num_gpus_per_engine": 4}
    plan = onefold.plan("grpo", model=large, **options)
    assert plan["ray_resources"] == {"NPU": 16}
    assert plan["host_memory"] == 12 * plan["parameters"]
    assert [(role["ranks"], role["tensor"], role["expert"]) for role in plan["roles"]] == [
        (8, 4, 8),
        (8, 4, 4),
    ]
    with pytest.raises(onefold.RefusedError, match="raise --rollout-num-gpus-per-engine"):
        onefold.plan("grpo", model=large, **options | {"rollout_num_gpus_per_engine": 1})


@pytest.mark.parametrize(("job", "memory"), [("sft", "64GiB"), ("grpo", "32GB"), ("sft", "20g")])
def test_a_job_that_does_not_fit_is_given_options_that_do(large, job, memory):
    options = {"model": large, "device_memory": memory, "nproc_per_node": 2}
    with pytest.raises(onefold.RefusedError, match="it fits with") as refusal:
        onefold.plan(job, **options)
    for advice in shlex.split(
        re.sub(r"(--\S+) (?!--)", r"\1=", str(refusal.value).partition("fits with")[2])
    ):
        name, _, value = advice.removeprefix("--").partition("=")
        options[name] = value or True
    assert onefold.plan(job, **options)["fits"]


def test_the_plan_is_printed_before_it_is_refused(large):
    result = run_cli("plan", "sft", "--model", large, "--device-memory", "64GiB", "--json")
    assert result.returncode == 2
    assert json.loads(result.stdout)["fits_with"] in result.stderr


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            {"tensor_model_parallel_size": 3},
            "does not divide the model's 16 attention heads; use 1, 2, 4, 8 or 16",
        ),
        (
            {"tensor_model_parallel_size": 4, "pipeline_model_parallel_size": 4},
            "multiple of 16 ranks, and training has 8",
        ),
        ({"pipeline_model_parallel_size": 41}, "use at most 40"),
        ({"expert_model_parallel_size": 3}, "does not divide the model's 256 experts; use 1, 2, 4 or 8"),
        (
            {"expert_model_parallel_size": 8, "pipeline_model_parallel_size": 2},
            "4 ranks of a pipeline stage; use 1, 2 or 4",
        ),
        ({"pipeline_model_parallel_size": 2, "decoder_first_pipeline_num_layers": 40}, "every stage a layer"),
        ({"rollout_num_gpus_per_engine": 3}, "use 1, 2, 4 or 8"),
    ],
)
def test_an_impossible_layout_is_refused_with_values_that_work(large, grpo_options, change, message):
    options = grpo_options | change | {"model": large, "nproc_per_node": 8}
    with pytest.raises(onefold.RefusedError, match=message):
        onefold.plan("grpo", **options)
    with pytest.raises(onefold.RefusedError, match=message):
        onefold.grpo(**options)
    assert not grpo_options["output_dir"].exists()


def test_a_run_that_cannot_fit_is_refused_before_it_reads_data(tmp_path):
    huge = config_file(tmp_path, QWEN3_5_35B | {"num_experts": 25600})
    with pytest.raises(onefold.RefusedError, match="the weights and their training state need"):
        onefold.sft(model=huge, dataset="absent.jsonl", output_dir=tmp_path / "run", nproc_per_node=2)


def test_short_prompts_are_not_credited_with_a_long_ones_savings(grpo_options, tmp_path):
    def planned_activations(*lengths):
        onefold.grpo(
            **grpo_options
            | {"prompt_data": [{"prompt_ids": [5] * length} for length in lengths], "num_rollout": 1}
            | {"output_dir": tmp_path / str(lengths)}
        )
        log = (tmp_path / str(lengths) / "logs/rank-0.log").read_text()
        size, unit = re.search(r"activations\s+([\d.]+) (\w)", log).groups()
        return float(size) * 1024 ** "BKMG".index(unit)

    assert planned_activations(200, 2, 2) > 2 * planned_activations(200, 200, 200)


def test_the_plan_is_within_15_percent_of_the_measured_peak_and_no_rank_holds_the_model(tmp_path):
    def command(*arguments):
        result = run_cli(*arguments, "--device=cpu")
        assert result.returncode == 0, result.stderr
        return result.stdout

    def measured_peak(run):
        return read_rows(tmp_path / run / "metrics.jsonl")[-1]["perf/peak_memory"]

    rows = write_rows(
        tmp_path / "rows.jsonl", [{"input_ids": row["input_ids"]} for row in ragged_rows([128] * 2)]
    )
    job = [
        "sft",
        "--dataset",
        rows,
        "--max-length=128",
        "--global-batch-size=2",
        "--train-iters=2",
        "--no-save-optim",
    ]
    whole = [
        *job,
        "--model",
        config_file(tmp_path, MEDIUM),
        "--random-init",
        "--output-dir",
        tmp_path / "whole",
    ]
    plan = json.loads(command("plan", *whole, "--json"))
    command(*whole)
    assert plan["parameters"] > 100e6
    assert plan["peak_memory"] == pytest.approx(measured_peak("whole"), rel=0.15)

    # The last step's figure also covers loading from files, and the save of the step before.
    sharded = [
        *job,
        "--model",
        tmp_path / "whole/final",
        "--output-dir",
        tmp_path / "sharded",
        "--save-interval=1",
    ]
    sharded += [
        "--nproc-per-node=4",
        "--tensor-model-parallel-size=4",
        "--expert-model-parallel-size=4",
        "--train-type=lora",
    ]
    plan = json.loads(command("plan", *sharded, "--json"))
    command(*sharded)
    assert plan["peak_memory"] == pytest.approx(measured_peak("sharded"), rel=0.15)
    assert measured_peak("sharded") - plan["memory"]["held"]["runtime"] < 0.6 * 4 * plan["parameters"]
