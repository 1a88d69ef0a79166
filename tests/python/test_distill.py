"""Both forms of distillation, against TRL's divergence and a hand-worked advantage."""

import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import save_file
from trl.experimental.gkd import GKDTrainer

import onefold
from helpers import (
    TEMPLATES,
    assert_resumes_exactly,
    assert_same_training,
    edit_json,
    layout,
    load_model,
    load_tokenizer,
    make_model,
    metrics_of,
    read_rows,
    rollouts_of,
    run_cli,
    weights_of,
    write_rows,
)
from jobs_on_devices import GYM
from oracles import TEMPERATURE, assert_run_follows, response_logprobs, steps_of_rounds, with_adapter
from shapes import SHAPES, config_file


def make_teacher(folder, family, **changes):
    """Another family and size, with the student's template."""
    make_model(folder, family, seed=1, hidden_size=96, **changes)
    shutil.copy(TEMPLATES / "qwen3.jinja", folder / "chat_template.jinja")
    return folder


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    return make_teacher(tmp_path_factory.mktemp("teacher"), "qwen3_5_moe_text", vocab_size=333)


@pytest.fixture
def options(exact_options, teacher):
    return exact_options | {"teacher_model": teacher, "custom_rm_path": None, "global_batch_size": 6}


def answer_logits(model, samples, words):
    """Of all their answers' tokens, as one row."""
    logits = [
        model(torch.tensor([sample["prompt_ids"] + sample["response_ids"]])).logits[
            0, -len(sample["response_ids"]) - 1 : -1
        ]
        for sample in samples
    ]
    return torch.cat(logits)[None, :, :words]


@pytest.mark.parametrize(("beta", "words", "lora"), [(1, 320, False), (0, 320, True), (0.3, 290, False)])
def test_the_divergence_is_trls(options, beta, words, lora, tmp_path):
    if words < 320:
        options["teacher_model"] = make_teacher(tmp_path / "teacher", "qwen2", vocab_size=words)
    student, teacher = (
        load_model(options["model"]),
        load_model(options["teacher_model"]).requires_grad_(False),
    )
    if lora:
        student = with_adapter(student, tmp_path / "adapter")
        options["adapter"] = tmp_path / "adapter"
    onefold.distill(**options, beta=beta, micro_batch_size=4)
    kls = []

    def losses():
        for steps in steps_of_rounds(options["output_dir"], 6):
            for samples in steps:
                as_read = [
                    s | {"response_ids": [min(i, words - 1) for i in s["response_ids"]]} for s in samples
                ]
                ours, theirs = answer_logits(student, samples, words), answer_logits(teacher, as_read, words)
                labels = torch.zeros(ours.shape[:2])
                kls.append(GKDTrainer.generalized_jsd_loss(ours, theirs, labels, 1, TEMPERATURE).item())
                yield GKDTrainer.generalized_jsd_loss(ours, theirs, labels, beta, TEMPERATURE)

    assert_run_follows(options["output_dir"], student, losses())
    assert [step["train/teacher_kl"] for step in metrics_of(options["output_dir"])] == pytest.approx(
        kls, abs=1e-4
    )
    page = (options["output_dir"] / "report.html").read_text()
    assert "Distillation" in page
    assert "KL from the teacher" in page


def teacher_logprobs(teacher, prompt_ids, response_ids):
    every = (
        answer_logits(teacher, [{"prompt_ids": prompt_ids, "response_ids": response_ids}], 320)[0]
        / TEMPERATURE
    ).log_softmax(-1)
    return every.gather(1, torch.tensor(response_ids)[:, None])[:, 0]


@pytest.mark.parametrize("has_reward", [True, False])
def test_the_teacher_adds_to_each_sampled_tokens_advantage(options, reward_file, has_reward):
    options |= (
        {"custom_rm_path": reward_file}
        if has_reward
        else {"n_samples_per_prompt": 1, "rollout_batch_size": 12}
    )
    onefold.grpo(**options, opd_kl_coef=0.4)
    student, teacher = (
        load_model(options["model"]),
        load_model(options["teacher_model"]).requires_grad_(False),
    )
    kls = []

    def losses():
        for steps in steps_of_rounds(options["output_dir"], 6):
            with torch.no_grad():
                olds = [[response_logprobs(student, sample)[0] for sample in samples] for samples in steps]
            for samples, old in zip(steps, olds, strict=True):
                gaps = [
                    a - teacher_logprobs(teacher, b["prompt_ids"], b["response_ids"])
                    for a, b in zip(old, samples, strict=True)
                ]
                kls.append(torch.cat(gaps).mean().item())
                total = 0
                for sample, then, gap in zip(samples, old, gaps, strict=True):
                    advantage = sample["advantage"] - 0.4 * gap
                    ratio = (response_logprobs(student, sample)[0] - then).exp()
                    total -= torch.minimum(ratio * advantage, ratio.clamp(0.8, 1.28) * advantage).mean()
                yield total / 6

    assert_run_follows(options["output_dir"], student, losses())
    assert [step["train/teacher_kl"] for step in metrics_of(options["output_dir"])] == pytest.approx(
        kls, abs=1e-4
    )


def test_a_teacher_with_its_own_template_and_end_token(options, model_of):
    """Llama's, with the same tokens."""
    teacher_folder, run = model_of("llama"), options["output_dir"]
    tokenizer = load_tokenizer(teacher_folder)
    ours, theirs = tokenizer.convert_tokens_to_ids(["<|im_end|>", "<|eot_id|>"])
    weights = weights_of(options["model"])
    weights["lm_head.weight"][[ours, theirs]] = 3 * weights["lm_head.weight"][ours]
    save_file(weights, options["model"] / "model.safetensors", {"format": "pt"})
    options |= {
        "teacher_model": teacher_folder,
        "num_rollout": 1,
        "rollout_batch_size": 6,
        "global_batch_size": 24,
    }
    onefold.grpo(**options)

    student, teacher = load_model(options["model"]), load_model(teacher_folder)
    samples = rollouts_of(run, 1)
    assert {ours, theirs} <= {sample["response_ids"][-1] for sample in samples}
    gaps = []
    for sample in samples:
        *answer, last = sample["response_ids"]
        assert theirs not in answer
        turns = [{"role": "user", "content": sample["prompt"]}]
        prompt = tokenizer.apply_chat_template(turns, add_generation_prompt=True)["input_ids"]
        as_read = [*answer, theirs if sample["finish_reason"] == "stop" else last]
        gaps.append(response_logprobs(student, sample)[0] - teacher_logprobs(teacher, prompt, as_read))
    assert metrics_of(run)[0]["train/teacher_kl"] == pytest.approx(torch.cat(gaps).mean().item(), abs=1e-4)
    assert theirs in transformers.GenerationConfig.from_pretrained(run / "final").eos_token_id


def test_a_base_student_is_not_punished_for_its_own_end_token(options, teacher):
    """It has its teacher's template."""
    edit_json(options["model"] / "tokenizer_config.json", eos_token="<|endoftext|>")
    onefold.grpo(**options | {"num_rollout": 1, "global_batch_size": 12})
    student, judge = load_model(options["model"]), load_model(teacher)
    end = load_tokenizer(teacher).eos_token_id
    gaps = []
    for sample in rollouts_of(options["output_dir"], 1):
        *answer, last = sample["response_ids"]
        as_read = [*answer, end if sample["finish_reason"] == "stop" else last]
        gaps.append(
            response_logprobs(student, sample)[0] - teacher_logprobs(judge, sample["prompt_ids"], as_read)
        )
    (step,) = metrics_of(options["output_dir"])
    assert step["rollout/truncated_ratio"] < 1
    assert step["train/teacher_kl"] == pytest.approx(torch.cat(gaps).mean().item(), abs=1e-4)


def test_episodes_are_distilled_on_their_sampled_tokens(options, model_of, teacher, tmp_path):
    (tmp_path / "gym.py").write_text(GYM)
    options |= {"gym_env": f"{tmp_path / 'gym.py'}:Echo", "max_turns": 2, "rollout_max_turn_len": 4}
    options |= {"rollout_max_response_len": 100, "rollout_max_prompt_len": 200, "num_rollout": 1}
    options |= {"global_batch_size": 12}
    onefold.distill(**options)
    samples = rollouts_of(options["output_dir"], 1)
    labels = torch.tensor([[0 if flag else -100 for sample in samples for flag in sample["loss_mask"]]])
    assert labels.min() < labels.max()
    ours, theirs = (answer_logits(load_model(name), samples, 320) for name in (options["model"], teacher))
    expected = GKDTrainer.generalized_jsd_loss(ours, theirs, labels, 1, TEMPERATURE).item()
    assert metrics_of(options["output_dir"])[0]["train/loss"] == pytest.approx(expected, abs=1e-4)

    options["output_dir"] = tmp_path / "refused"
    with pytest.raises(onefold.RefusedError, match="cannot be rendered again"):
        onefold.distill(**options | {"teacher_model": model_of("qwen2")})
    with pytest.raises(onefold.RefusedError, match="nothing to compare"):
        onefold.grpo(**options | {"n_samples_per_prompt": 1, "global_batch_size": 3})


def test_a_teacher_with_other_tokens_is_refused_before_any_step(options, teacher, tmp_path):
    other = shutil.copytree(teacher, tmp_path / "other")
    parts = json.loads((other / "tokenizer.json").read_text())
    words = parts["model"]["vocab"]
    words["x"], words["y"] = words["y"], words["x"]
    edit_json(other / "tokenizer.json", model=parts["model"])
    for train in (onefold.distill, onefold.grpo):
        with pytest.raises(onefold.RefusedError, match='another vocabulary: the token "x"'):
            train(**options | {"teacher_model": other})
    with pytest.raises(onefold.RefusedError, match="--teacher-model is sharded as the trainer is"):
        onefold.plan("distill", model=teacher, teacher_model=options["model"], **layout(4, tensor=4))
    with_adapter(load_model(options["model"]), tmp_path / "adapter")
    with pytest.raises(onefold.RefusedError, match="is an adapter; merge it first"):
        onefold.plan("distill", model=teacher, teacher_model=tmp_path / "adapter")
    with pytest.raises(onefold.RefusedError, match="pass --lmbda 1"):
        onefold.plan("distill", model=teacher, teacher_model=teacher, rlhf_type="gkd")


def test_a_student_that_is_its_teacher_is_healthy(options):
    result = onefold.distill(**options | {"teacher_model": options["model"]})
    assert abs(result["metrics"]["train/teacher_kl"]) < 1e-5


@pytest.mark.parametrize(
    "sharded",
    [
        layout(4, tensor=2, pipeline=2) | {"offload_frozen_models": True},
        {"nproc_per_node": 3, "rollout_num_gpus": 1, "fully_async": True, "max_staleness": 0},
    ],
    ids=["tensor and pipeline", "replicas, async"],
)
def test_it_is_unchanged_by_layout_and_resumes(options, sharded, tmp_path):
    options |= {"teacher_model": make_teacher(tmp_path / "teacher", "qwen3_moe", vocab_size=291), "beta": 0.5}
    # Its prompts are in another template.
    shutil.copy(TEMPLATES / "qwen2_5.jinja", tmp_path / "teacher/chat_template.jinja")
    onefold.distill(**options)
    assert_resumes_exactly(onefold.distill, options, stop=3)
    onefold.distill(**options | sharded | {"output_dir": tmp_path / "sharded"}, micro_batch_size=2)
    assert_same_training(tmp_path / "sharded", options["output_dir"])


def test_plan_counts_the_teacher_and_offloads_it_where_it_must(tmp_path):
    models = {
        "model": config_file(tmp_path / "student", SHAPES["Qwen3-0.6B"]),
        "teacher_model": config_file(tmp_path / "teacher", SHAPES["Qwen3-4B"]),
        "device": "npu",
    }
    roomy = onefold.plan("distill", **models, device_memory="64GiB")
    assert roomy["memory"]["held"]["teacher"] == pytest.approx(2 * 4.02e9, rel=0.01)
    assert not roomy["offloads_frozen_models"]
    tight = onefold.plan("distill", **models, device_memory="26GiB")
    assert tight["offloads_frozen_models"]
    assert "teacher" not in tight["memory"]["held"]
    assert tight["host_memory"] == tight["memory"]["scoring"]["teacher"] == roomy["memory"]["held"]["teacher"]


@pytest.mark.thorough
def test_neither_models_logits_exist_for_a_whole_batch(tmp_path):
    model = make_model(tmp_path / "model", "qwen2", vocab_size=151936, hidden_size=12, num_hidden_layers=1)
    prompts = write_rows(tmp_path / "prompts.jsonl", [{"prompt_ids": [5]}])

    def peak_memory(tokens):
        run = tmp_path / str(tokens)
        options = (
            f"--rollout-batch-size 1 --n-samples-per-prompt 16 --rollout-max-response-len {tokens // 16}"
        )
        result = run_cli(
            *f"distill --model {model} --teacher-model {model} --prompt-data {prompts} {options}".split(),
            *f"--ignore-eos --beta 0.5 --max-tokens-per-gpu 9000 --output-dir {run}".split(),
        )
        assert result.returncode == 0, result.stderr
        (step,) = read_rows(run / "metrics.jsonl")
        assert step["train/tokens"] == tokens
        return step["perf/peak_memory"]

    assert peak_memory(8192) - peak_memory(16) < 3 * 2**30
