"""Whole jobs on the Ascend stand-in, against the CPU."""

import re

import pytest

import onefold
from helpers import assert_same_samples, make_model, ragged_rows, read_rows, write_rows
from jobs_on_devices import (
    ASYNC,
    EXACT,
    EXPERTS,
    FAMILY_JOBS,
    IMAGE_JOBS,
    MOE,
    PIPELINE,
    TENSOR,
    TWINS,
    assert_graphs_replayed,
    assert_nothing_fell_back,
    assert_same_gradients,
    check_episodes,
    check_family,
    check_family_by_default,
    check_further_objectives,
    check_images,
    check_offload_is_pinned_and_overlapped,
    check_quickstart_grpo,
    check_twin_by_default,
    check_twin_in_fp32,
    events_of,
    run_on,
)

LORA = {"train_type": "lora"}
FP32 = ["fp32_inputs"]
# No release is known to take one, so the other tests use the delta step that does without.
FP32_STATES = [*FP32, "fp32_states"]

TRAINING_OPS = {"npu_fusion_attention", "npu_rms_norm", "npu_swiglu", "npu_rotary_mul", "_fused_adamw_"}
DECODING_OPS = {"npu_fused_infer_attention_score", "npu_scatter_nd_update_"}
DECODING_OPS_OF = {
    "qwen3": DECODING_OPS | {"npu_add_rms_norm"},
    MOE: DECODING_OPS
    | {"npu_gemma_rms_norm", "npu_grouped_matmul", "npu_moe_gating_top_k_softmax_v2"}
    | {"npu_moe_init_routing_v2", "npu_moe_finalize_routing"},
}
TWIN_OPS = TRAINING_OPS - {"_fused_adamw_"} | DECODING_OPS_OF[MOE]


def fused_ops_of(npu):
    """That its last run called, forward."""
    names = {event.name.split(".")[1] for event in events_of(npu, "op")}
    return {name for name in names if re.fullmatch(r"_fused_\w+|npu_(?!.*(_backward|_grad|_cast)$)\w+", name)}


@pytest.mark.parametrize(
    ("family", "options", "cards", "layout", "allows"),
    [
        # At temperature 1 two words lie 2e-6 apart across a cut-off, and the CPU disagrees with itself.
        ("qwen3", {"rollout_top_p": 0.9, "rollout_temperature": 0.5, "kl_loss_coef": 0.1}, 1, {}, FP32),
        (
            MOE,
            {"use_rollout_routing_replay": True, "entropy_coef": 0.01, "rollout_top_k": 50},
            1,
            {},
            FP32_STATES,
        ),
        pytest.param(
            MOE,
            {},
            4,
            {TENSOR: 2, PIPELINE: 2, EXPERTS: 2, "optimizer_cpu_offload": True},
            FP32_STATES,
            marks=pytest.mark.thorough,
        ),
        ("qwen3", LORA, 3, ASYNC | {PIPELINE: 2}, FP32),
    ],
    ids=["Qwen3, top-p", "MoE, top-k", "MoE, resharded", "Qwen3, LoRA, async, pipeline 2"],
)
def test_grpo(npu, model_of, grpo_options, family, options, cards, layout, allows, tmp_path):
    """New memory is full of NaN, so the second round also shows that nothing survives in a released pool."""
    options = grpo_options | EXACT | options | {"model": model_of(family), "rollout_max_response_len": 5}
    onefold.grpo(**options | {"output_dir": tmp_path / "cpu"})
    report = run_on(npu, "grpo", options | layout, cards=cards, allows=allows).stderr
    assert_same_samples(tmp_path / "run", tmp_path / "cpu", 2)
    assert_same_gradients(tmp_path / "run", tmp_path / "cpu")
    assert_nothing_fell_back(npu, report)
    assert_graphs_replayed(npu, 1 if "fully_async" in layout else cards)
    expected = TRAINING_OPS | DECODING_OPS_OF[family]
    expected -= {"_fused_adamw_"} if "optimizer_cpu_offload" in layout else set()
    expected |= {"npu_top_k_top_p_sample"} if options.keys() & {"rollout_top_p", "rollout_top_k"} else set()
    expected |= {"npu_recurrent_gated_delta_rule"} if "fp32_states" in allows else set()
    assert fused_ops_of(npu) == expected


@pytest.mark.parametrize("twin", TWINS)
def test_the_35b_jobs_twin_gives_the_cpus_samples_and_gradients(npu, model_of, grpo_options, twin):
    check_twin_in_fp32(npu, twin, grpo_options | {"model": model_of(MOE)}, allows=FP32)
    assert fused_ops_of(npu) == TWIN_OPS


@pytest.mark.parametrize("twin", [pytest.param("async", marks=pytest.mark.thorough), "colocated"])
def test_the_35b_jobs_twin_runs_in_bf16_by_default(npu, model_of, grpo_options, twin):
    report = check_twin_by_default(npu, twin, grpo_options | {"model": model_of(MOE)})
    assert "delta step (npu_recurrent_gated_delta_rule) is refused by this release" in report
    assert "scaled, in place" in report
    assert fused_ops_of(npu) == TWIN_OPS | {"npu_grouped_matmul_add_"}


@pytest.mark.thorough
def test_the_offline_quickstarts_grpo(npu, tmp_path):
    check_quickstart_grpo(npu, tmp_path)


@pytest.mark.parametrize(
    ("family", "options", "cards", "layout"),
    [
        ("qwen3", {}, 1, {}),
        (MOE, LORA | {"recompute_granularity": "full"}, 1, {}),
        pytest.param("qwen3", LORA, 4, {TENSOR: 2, PIPELINE: 2}, marks=pytest.mark.thorough),
        (MOE, {}, 4, {TENSOR: 2, PIPELINE: 2, EXPERTS: 2}),
    ],
    ids=["Qwen3", "MoE, LoRA", "Qwen3, LoRA, tensor 2, pipeline 2", "MoE, tensor 2, pipeline 2, experts 2"],
)
def test_sft(npu, model_of, family, options, cards, layout, tmp_path):
    rows = write_rows(tmp_path / "rows.jsonl", ragged_rows([60, 600, 31, 4, 2]))
    options = EXACT | options | {"model": model_of(family), "dataset": rows, "global_batch_size": 4}
    onefold.sft(**options, output_dir=tmp_path / "cpu")
    options |= layout | {"output_dir": tmp_path / "npu"}
    as_installed = (family, cards) == ("qwen3", 1)  # once, for it starts slowly
    report = run_on(npu, "sft", options, cards=cards, allows=FP32, as_installed=as_installed).stderr
    assert_same_gradients(tmp_path / "npu", tmp_path / "cpu")
    assert_nothing_fell_back(npu, report)
    assert fused_ops_of(npu) == TRAINING_OPS | ({"npu_grouped_matmul"} if family == MOE else set())
    assert [event.bytes for event in events_of(npu, "open")] == list(range(cards))


def test_calls_are_split_at_the_ops_limits(npu, tmp_path):
    """Of 1,024 packed sequences, and of a pool with as many blocks as the sequences have together."""
    model = make_model(tmp_path / "model", "qwen3", num_hidden_layers=1)
    rows = write_rows(tmp_path / "rows.jsonl", ragged_rows([3] * 1100))
    options = {"model": model, "dataset": rows, "dtype": "float32", "output": tmp_path / "scores"}
    assert_nothing_fell_back(npu, run_on(npu, "score", options, allows=FP32).stderr)
    for ours, theirs in zip(
        read_rows(tmp_path / "scores"), onefold.score(model=model, dataset=rows), strict=True
    ):
        assert ours["logprobs"] == pytest.approx(theirs["logprobs"], abs=1e-4)

    prompts = write_rows(tmp_path / "long.jsonl", [{"prompt_ids": ragged_rows([520])[0]["input_ids"]}])
    options = {"model": model, "prompt_data": prompts, "dtype": "float32"}
    options |= {"n_samples_per_prompt": 4, "rollout_max_response_len": 4}
    report = run_on(npu, "generate", options | {"output": tmp_path / "samples"}, allows=FP32).stderr
    assert_nothing_fell_back(npu, report)
    for ours, theirs in zip(read_rows(tmp_path / "samples"), onefold.generate(**options), strict=True):
        assert ours["logprobs"] == pytest.approx(theirs["logprobs"], abs=1e-4)


def test_offload_is_pinned_and_overlapped(npu, model, tmp_path):
    check_offload_is_pinned_and_overlapped(npu, model, tmp_path)


def test_further_objectives_give_the_cpus_gradients(npu, grpo_options, model_of):
    check_further_objectives(npu, grpo_options, model_of(MOE), allows=FP32)


def test_episodes_of_a_hybrid_give_the_cpus_samples(npu, model_of, tmp_path):
    check_episodes(npu, model_of(MOE), tmp_path, allows=FP32)


@pytest.mark.parametrize(("family", "changes", "options", "layout"), FAMILY_JOBS)
def test_a_family_gives_the_cpus_samples_and_gradients(npu, grpo_options, family, changes, options, layout):
    check_family(npu, family, changes, grpo_options | options, layout, allows=FP32)


@pytest.mark.thorough
@pytest.mark.parametrize(("family", "changes", "options"), [job.values[:3] for job in FAMILY_JOBS])
def test_a_family_runs_in_bf16_by_default(npu, grpo_options, family, changes, options):
    check_family_by_default(npu, family, changes, grpo_options | options)


@pytest.mark.parametrize(("family", "layout"), IMAGE_JOBS)
def test_images(npu, reward_file, family, layout, tmp_path):
    check_images(npu, tmp_path, reward_file, family, layout, allows=FP32 if layout else ())
