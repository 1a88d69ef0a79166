"""Context parallelism, YaRN and sliding windows. parallel_test.cpp and rollout_test.cpp try random cases."""

import json
import re

import peft
import pytest
import torch

import onefold
from helpers import (
    YARN,
    assert_resumes_exactly,
    assert_same_samples,
    assert_scores_match,
    edit_json,
    layout,
    load_model,
    make_model,
    ragged_rows,
    token_logprobs,
)
from jobs_on_devices import ASYNC, EXACT, MOE, assert_same_gradients
from oracles import OPTIMIZER, assert_run_follows
from shapes import SHAPES, config_file

# The second step is one token, which is fewer than there are ranks.
ROWS = ragged_rows([150, 7, 90, 2])
SLIDING = {"use_sliding_window": True, "sliding_window": 21, "max_window_layers": 1}


def assert_samples_match(answers, reference):
    assert answers
    for answer in answers:
        with torch.no_grad():
            expected = token_logprobs(reference, answer["prompt_ids"] + answer["response_ids"])
        assert answer["logprobs"] == pytest.approx(expected[-len(answer["logprobs"]) :].tolist(), abs=1e-4)


def sample(model, lengths=(1, 20, 130), **options):
    options = {
        "n_samples_per_prompt": 2,
        "rollout_max_response_len": 45,
        "rollout_prefill_tokens": 50,
    } | options
    return onefold.generate(model=model, prompt_data=ragged_rows(lengths), ignore_eos=True, **options)


def assert_sft_follows(model, run, reference=None, **options):
    reference = reference or load_model(model)
    onefold.sft(
        model=model,
        dataset=ROWS,
        output_dir=run,
        global_batch_size=3,
        shuffle=False,
        lr_decay_style="constant",
        **OPTIMIZER | options,
    )

    def losses():
        for rows in (ROWS[:3], ROWS[3:]):
            trained = [
                token_logprobs(reference, row["input_ids"])[torch.tensor(row["labels"][1:]) != -100]
                for row in rows
            ]
            yield -torch.cat(trained).mean()

    assert_run_follows(run, reference, losses(), beta2=0.95)


@pytest.mark.parametrize(
    ("family", "changes", "ranks"),
    [
        ("qwen3", SLIDING, layout(3, context=3)),
        (MOE, {}, layout(8, tensor=2, pipeline=2, expert=4, context=2) | {"recompute_granularity": "full"}),
        ("deepseek_v3", {}, layout(2, expert=2, context=2)),
    ],
    ids=["a window, 2 KV heads over 3 ranks", "DeltaNet, every axis", "latents"],
)
def test_context_ranks_follow_transformers(family, changes, ranks, tmp_path):
    model = make_model(tmp_path / "model", family, **changes)
    assert_sft_follows(model, tmp_path / "run", val_dataset=ROWS, **ranks)


@pytest.mark.parametrize(
    "options",
    [
        {"advantage_estimator": "gspo", "global_batch_size": 6, "kl_loss_coef": 0.1, "entropy_coef": 0.01},
        {
            "rollout_top_p": 0.9,
            "rollout_temperature": 0.5,
            "use_rollout_routing_replay": True,
            "train_type": "lora",
            "target_modules": "all-experts",
        },
    ],
    ids=["GSPO", "LoRA on experts, replayed routes"],
)
def test_grpo_on_context_ranks(model_of, grpo_options, options, tmp_path):
    options = grpo_options | EXACT | options | {"model": model_of(MOE)}
    onefold.grpo(**options | {"output_dir": tmp_path / "one"})
    if "train_type" in options:
        options |= ASYNC | {"nproc_per_node": 4, "rollout_num_gpus": 2}
    onefold.grpo(**layout(2, expert=2, context=2) | options)
    assert_same_samples(tmp_path / "run", tmp_path / "one", 2)
    assert_same_gradients(tmp_path / "run", tmp_path / "one")


def test_further_objectives_on_context_ranks(model, grpo_options, tmp_path):
    """The teacher has another template, so its tokens fall to other ranks than the student's."""
    teacher = make_model(tmp_path / "teacher", "qwen2")
    rows = [
        {"prompt": "Is the sky blue today?" * n, "chosen": "Yes", "rejected": "No, it is green" * n}
        for n in (1, 3)
    ]
    pairs = EXACT | {"model": model, "dataset": rows, "val_dataset": rows, "train_iters": 2}
    sampled = grpo_options | EXACT | {"teacher_model": teacher, "num_rollout": 1}
    for command, options in [
        ("rm", pairs),
        ("dpo", pairs | {"rpo_alpha": 0.5}),
        ("distill", sampled | {"beta": 0.5}),
        ("grpo", sampled | {"reward_model": tmp_path / "rm-one/final"}),
    ]:
        getattr(onefold, command)(**options | {"output_dir": tmp_path / f"{command}-one"})
        getattr(onefold, command)(**options | {"output_dir": tmp_path / command}, **layout(2, context=2))
        assert_same_gradients(tmp_path / command, tmp_path / f"{command}-one")


def test_context_ranks_resume_bit_for_bit(model_of, tmp_path):
    options = {
        "model": model_of("glm4_moe"),
        "dataset": ROWS,
        "output_dir": tmp_path / "run",
        "train_iters": 2,
    }
    options |= layout(2, context=2) | {"packing": True, "max_length": 160, "global_batch_size": 1}
    onefold.sft(**options)
    assert_resumes_exactly(onefold.sft, options, stop=1)


def test_a_size_that_does_not_divide_the_heads_is_refused(model):
    with pytest.raises(
        onefold.RefusedError,
        match=r"size 2 x --tensor-model-parallel-size 2 .* 6 attention heads; use 1 or 3",
    ):
        onefold.plan("sft", model=model, **layout(4, tensor=2, context=2))


def test_plan_proposes_context_ranks_and_they_divide_the_activations(tmp_path):
    job = {"model": config_file(tmp_path, SHAPES["Qwen3-4B"]), "device": "npu", "nproc_per_node": 8}
    job |= {
        "rope_scaling": "yarn",
        "max_model_len": 131072,
        "max_length": 131072,
        "recompute_granularity": "full",
    }
    with pytest.raises(onefold.RefusedError, match=r"it fits with .*--context-parallel-size"):
        onefold.plan("sft", **job, device_memory="64GB")
    one, four = (
        onefold.plan("sft", **job, device_memory="500GB", context_parallel_size=size, micro_batch_size=1)
        for size in (1, 4)
    )
    assert four["memory"]["training"]["activations"] == pytest.approx(
        one["memory"]["training"]["activations"] / 4, rel=0.05
    )
    assert [four["roles"][0][axis] for axis in ("context", "data")] == [4, 2]


@pytest.mark.parametrize("family", ["qwen2", "qwen3_moe"])
def test_windows_follow_transformers(family, tmp_path):
    model = make_model(tmp_path / "model", family, **SLIDING)
    assert_samples_match(sample(model), load_model(model))
    assert_samples_match(sample(model, disable_kernels="all"), load_model(model))
    assert_sft_follows(model, tmp_path / "run")


def test_mistral_with_a_full_layer(tmp_path):
    model = make_model(tmp_path / "model", "mistral")
    edit_json(model / "config.json", layer_types=["full_attention", "sliding_attention"])
    assert_samples_match(sample(model), load_model(model))


def test_a_window_needs_no_pool_of_the_whole_sequence(model_of):
    model = model_of("mistral")
    assert_samples_match(sample(model, [400], kv_pool_tokens=48), load_model(model))
    with pytest.raises(onefold.RefusedError, match="KV pool of 36 tokens"):
        sample(model, [400], kv_pool_tokens=36)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"truncate": False, "beta_fast": 9, "beta_slow": 2},
        {"attention_factor": 0.8},
        {"factor": None},
        {"mscale": 2.0, "mscale_all_dim": 0.5},
    ],
    ids=str,
)
def test_a_configs_yarn_follows_transformers(settings, tmp_path):
    for family in ("qwen3", "qwen3_5_text"):
        model = make_model(tmp_path / family, family, rope_parameters=YARN | settings)
        assert_scores_match(onefold.score(model=model, dataset=ragged_rows([400])), load_model(model))


def with_yarn(folder):
    settings = {"rope_type": "yarn", "rope_theta": 1e6, "factor": 4.0, "original_max_position_embeddings": 64}
    return load_model(make_model(folder, "qwen3", rope_parameters=settings, max_position_embeddings=256))


@pytest.fixture
def short(tmp_path):
    return make_model(tmp_path / "short", "qwen3", max_position_embeddings=64)


@pytest.mark.parametrize("older_spelling", [False, True])
def test_an_override_is_trained_sampled_and_exported(short, older_spelling, tmp_path):
    if older_spelling:
        config = json.loads((short / "config.json").read_text())
        config |= {"rope_theta": config.pop("rope_parameters")["rope_theta"], "rope_scaling": None}
        (short / "config.json").write_text(json.dumps(config))
    reference, stretch = with_yarn(tmp_path / "long"), {"rope_scaling": "yarn", "max_model_len": 250}
    assert_samples_match(sample(short, **stretch), reference)
    assert_sft_follows(short, tmp_path / "run", reference, **stretch)
    onefold.export(load=tmp_path / "run", output_dir=tmp_path / "exported")
    for folder in (tmp_path / "run/final", tmp_path / "exported"):
        scores = onefold.score(model=folder, dataset=ROWS)
        assert_scores_match(scores, reference)
        assert_scores_match(scores, load_model(folder))
        assert load_model(folder).config.max_position_embeddings == 250
    with pytest.raises(onefold.RefusedError, match="rope-scaling was"):
        onefold.sft(model=short, dataset=ROWS, output_dir=tmp_path / "run", resume=True)


def test_an_adapter_keeps_its_override(short, tmp_path):
    run = tmp_path / "run"
    onefold.sft(
        model=short,
        dataset=ROWS,
        output_dir=run,
        train_type="lora",
        lr=1e-2,
        merge_lora=True,
        rope_scaling={"type": "yarn", "factor": 4},
    )
    onefold.export(load=run, output_dir=tmp_path / "adapter")
    onefold.export(load=run, merge_lora=True, output_dir=tmp_path / "of-checkpoint")
    onefold.export(model=short, adapter=tmp_path / "adapter", output_dir=tmp_path / "of-adapter")
    scores = onefold.score(model=short, adapter=run / "final", dataset=ROWS)
    assert_scores_match(scores, peft.PeftModel.from_pretrained(with_yarn(tmp_path / "long"), run / "final"))
    for merged in (run / "merged", tmp_path / "of-checkpoint", tmp_path / "of-adapter"):
        assert_scores_match(scores, load_model(merged))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_model_len": 65}, "add --rope-scaling yarn"),
        ({"rope_scaling": "yarn"}, "add --max-model-len"),
        ({"rope_scaling": "dynamic", "max_model_len": 128}, "dynamic is not supported"),
        ({"rope_scaling": {"rope_type": "yarn", "factor": 2}, "max_model_len": 129}, 'raise the "factor"'),
        ({"rope_scaling": {"rope_type": "yarn", "factor": "big"}}, '"factor" "big"'),
        ({"rope_scaling": {"rope_type": "yarn", "factor": 2, "beta": 1}}, '"beta"'),
    ],
)
def test_a_bad_override_is_refused(short, options, message):
    with pytest.raises(onefold.RefusedError, match=re.escape(message)):
        onefold.score(model=short, dataset=ROWS, **options)


@pytest.mark.parametrize("family", ["llama", "deepseek_v3"])
def test_a_scaled_model_keeps_its_scaling_while_the_length_fits(model_of, family):
    options = {"model": model_of(family), "dataset": ROWS}
    assert onefold.score(**options, rope_scaling="yarn", max_model_len=512) == onefold.score(**options)


def test_yarn_does_not_replace_the_scaling_of_llama_3(model_of):
    with pytest.raises(onefold.RefusedError, match="would replace the llama3 scaling"):
        onefold.score(model=model_of("llama"), dataset=ROWS, rope_scaling="yarn", max_model_len=4096)
