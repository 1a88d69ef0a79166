"""The GRPO update against TRL's, on the samples that the run saved."""

import json
import statistics
import subprocess

import peft
import pytest
import torch
import transformers

import onefold
from helpers import (
    as_arguments,
    load_model,
    load_tokenizer,
    metrics_of,
    rollouts_of,
    weights_of,
    write_rows,
)
from oracles import (
    gradient_norm,
    make_trl_trainer,
    response_logprobs,
    trl_inputs,
    with_adapter,
)


def expected_advantages(samples, normalise=True):
    advantages = []
    for sample in samples:
        rewards = [other["reward"] for other in samples if other["group"] == sample["group"]]
        advantages.append(
            (sample["reward"] - statistics.mean(rewards))
            / (statistics.stdev(rewards) + 1e-6 if normalise else 1)
        )
    return advantages


@pytest.fixture
def options(exact_options):
    return exact_options


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ({}, {}),
        ({"global_batch_size": 6, "micro_batch_size": 4}, {}),
        # TRL's KL is k3. These steps are large enough for low_var_kl to clamp.
        ({"global_batch_size": 6, "kl_loss_coef": 0.3, "kl_loss_type": "k3"}, {"beta": 0.3}),
        (
            {"global_batch_size": 6, "advantage_estimator": "gspo", "micro_batch_size": 4},
            {"importance_sampling_level": "sequence"},
        ),
        (
            {"global_batch_size": 4, "calculate_per_token_loss": True, "entropy_coef": 0.2},
            {"loss_type": "bnpo", "entropy_coef": 0.2},
        ),
        (
            {"global_batch_size": 6, "kl_loss_coef": 0.3, "kl_loss_type": "k3", "train_type": "lora"},
            {"beta": 0.3},
        ),
    ],
    ids=["one step", "two steps", "kl", "gspo", "per token with entropy", "lora with kl"],
)
def test_the_update_is_trls(options, ours, theirs, tmp_path):
    base, run = options["model"], options["output_dir"]
    policy, reference = load_model(base), load_model(base)
    if "train_type" in ours:
        policy = with_adapter(policy, tmp_path / "adapter")
        options["adapter"] = tmp_path / "adapter"
    onefold.grpo(**options, **ours, eps_clip=0.1, eps_clip_high=0.15)

    trainer = make_trl_trainer(policy, load_tokenizer(base), tmp_path / "trl", **theirs)
    optimizer = torch.optim.AdamW(
        [p for p in policy.parameters() if p.requires_grad], 0.3, (0.9, 0.98), 1.0, weight_decay=0
    )
    steps = iter(metrics_of(run))
    size = ours.get("global_batch_size", 12)
    for number in (1, 2):
        samples = rollouts_of(run, number)
        assert len({len(sample["response_ids"]) for sample in samples}) > 2
        assert [sample["advantage"] for sample in samples] == pytest.approx(expected_advantages(samples))
        assert {version for sample in samples for version in sample["versions"]} == {number - 1}
        for inputs in [
            trl_inputs(samples[begin : begin + size], policy, reference) for begin in range(0, 12, size)
        ]:
            step = next(steps)
            loss = trainer.compute_loss(policy, inputs)
            loss.backward()
            assert step["train/loss"] == pytest.approx(loss.item(), abs=1e-4)
            assert step["train/grad_norm"] == pytest.approx(gradient_norm(policy), rel=1e-4)
            assert step["train/train_rollout_logprob_abs_diff"] < 1e-4
            optimizer.step()
            optimizer.zero_grad()
    assert (step["train/pg_clipfrac"] > 0) == (size < 12)

    expected = peft.get_peft_model_state_dict(policy) if "adapter" in options else policy.state_dict()
    torch.testing.assert_close(weights_of(run / "final"), dict(expected), atol=1e-5, rtol=0)


def test_top_p_narrows_the_policy_but_not_the_entropy(options):
    onefold.grpo(**options | {"num_rollout": 1}, rollout_top_p=0.7, entropy_coef=0.1)
    policy = load_model(options["model"])
    losses, entropies = [], []
    for sample in rollouts_of(options["output_dir"], 1):
        _, every = response_logprobs(policy, sample)
        kept = transformers.TopPLogitsWarper(0.7)(None, every).log_softmax(-1)
        logprobs = kept.gather(1, torch.tensor(sample["response_ids"])[:, None])[:, 0]
        entropies.append(-(every.exp() * every).sum(-1))
        losses.append((-sample["advantage"] * logprobs - 0.1 * entropies[-1]).mean())
    torch.stack(losses).mean().backward()
    (step,) = metrics_of(options["output_dir"])
    assert step["train/grad_norm"] == pytest.approx(gradient_norm(policy), rel=1e-4)
    assert step["train/entropy"] == pytest.approx(torch.cat(entropies).mean().item(), abs=1e-4)
    assert step["train/train_rollout_logprob_abs_diff"] < 1e-4
    assert step["train/tis"] == pytest.approx(1, abs=1e-4)


def test_masked_answers_leave_numerator_and_denominator(options):
    onefold.grpo(**options | {"num_rollout": 1}, mask_truncated=True, disable_grpo_std_normalization=True)
    samples = rollouts_of(options["output_dir"], 1)
    assert [sample["advantage"] for sample in samples] == pytest.approx(
        expected_advantages(samples, normalise=False)
    )
    kept = [sample for sample in samples if sample["finish_reason"] == "stop"]
    assert 0 < len(kept) < len(samples)
    policy = load_model(options["model"])
    torch.stack(
        [-sample["advantage"] * response_logprobs(policy, sample)[0].mean() for sample in kept]
    ).mean().backward()
    (step,) = metrics_of(options["output_dir"])
    assert step["train/grad_norm"] == pytest.approx(gradient_norm(policy), rel=1e-4)
    assert step["rollout/truncated_ratio"] == pytest.approx(1 - len(kept) / len(samples))


def test_groups_with_equal_rewards_count_in_the_denominator(options):
    def flat_for_even_prompts(completions, completion_ids, label):
        return [sum(ids) * (number % 2) for ids, number in zip(completion_ids, label, strict=True)]

    onefold.grpo(
        **options | {"num_rollout": 1, "custom_rm_path": None}, reward=flat_for_even_prompts, shuffle=False
    )
    policy = load_model(options["model"])
    samples = rollouts_of(options["output_dir"], 1)
    scored = [response_logprobs(policy, sample) for sample in samples]
    sum(
        -sample["advantage"] * chosen.mean() / 12 for sample, (chosen, _) in zip(samples, scored, strict=True)
    ).backward()
    # An answer with no advantage gets no pass, so its surprise stands in for its entropy.
    entropies = [
        -(every.exp() * every).sum(-1) if sample["advantage"] else -chosen
        for sample, (chosen, every) in zip(samples, scored, strict=True)
    ]
    (step,) = metrics_of(options["output_dir"])
    assert step["train/tokens"] == sum(map(len, entropies))
    assert step["rollout/zero_std_ratio"] == pytest.approx(2 / 3)
    assert step["train/grad_norm"] == pytest.approx(gradient_norm(policy), rel=1e-4)
    assert step["train/entropy"] == pytest.approx(torch.cat(entropies).mean().item(), abs=1e-4)


def test_a_step_with_every_answer_masked_is_skipped(grpo_options, capfd):
    onefold.grpo(**grpo_options, mask_truncated=True, ignore_eos=True)
    assert [step["train/skipped"] for step in metrics_of(grpo_options["output_dir"])] == [True, True]
    assert "step 2 is skipped" in capfd.readouterr().err


def test_equal_rewards_change_nothing_and_are_reported(options, capfd):
    onefold.grpo(
        **options | {"custom_rm_path": None, "num_rollout": 3},
        reward=lambda completions: [0.7] * len(completions),
    )
    assert [step["train/grad_norm"] for step in metrics_of(options["output_dir"])] == [0, 0, 0]
    torch.testing.assert_close(
        weights_of(options["output_dir"] / "final"), weights_of(options["model"]), atol=0, rtol=0
    )
    assert "every group's rewards were equal" in capfd.readouterr().err


def test_the_overlong_penalty(options):
    onefold.grpo(**options, overlong_penalty=0.5, overlong_buffer=8)
    for sample in rollouts_of(options["output_dir"], 1):
        assert sample["reward"] == pytest.approx(
            sample["rewards"]["varied"] - 0.5 * max(0, len(sample["response_ids"]) - 4) / 8
        )


def test_dynamic_sampling_fills_rounds_and_loses_no_prompt(grpo_options):
    def only_odd_prompts_vary(completions, completion_ids, label):
        return [sum(ids) * (number % 2) for ids, number in zip(completion_ids, label, strict=True)]

    onefold.grpo(
        **grpo_options | {"custom_rm_path": None, "rollout_batch_size": 2},
        reward=only_odd_prompts_vary,
        dynamic_sampling=True,
        shuffle=False,
    )
    run = grpo_options["output_dir"]
    assert [[sample["prompt_index"] for sample in rollouts_of(run, number)[::4]] for number in (1, 2)] == [
        [1, 3],
        [5, 1],
    ]
    assert [step["rollout/filtered_groups"] for step in metrics_of(run)] == [2, 3]


def test_dynamic_sampling_gives_up(grpo_options, capfd):
    onefold.grpo(
        **grpo_options | {"custom_rm_path": None},
        reward="math",
        dynamic_sampling=True,
        dynamic_sampling_tries=3,
    )
    assert [step["rollout/filtered_groups"] for step in metrics_of(grpo_options["output_dir"])] == [6, 6]
    assert "after 3 --dynamic-sampling-tries" in capfd.readouterr().err


def test_evaluation_reports_pass_at_k_and_leaves_training_alone(grpo_options, prompts, tmp_path):
    def one_in_four(completions, label):
        return [float(index == 0 and number < 3) for index, number in enumerate(label)]

    options = grpo_options | {"custom_rm_path": None, "reward": one_in_four}
    onefold.grpo(
        **options, eval_prompt_data=["held", f"{prompts}#6", prompts], eval_interval=1, keep_best="eval/held"
    )
    onefold.grpo(**options | {"output_dir": tmp_path / "plain"})
    for step, plain in zip(metrics_of(options["output_dir"]), metrics_of(tmp_path / "plain"), strict=True):
        assert step.items() >= plain.items()
        assert [step[f"eval/held{name}"] for name in ("", "/pass@1", "/pass@2", "/pass@4")] == pytest.approx(
            [1 / 8, 1 / 8, 1 / 4, 1 / 2]
        )
        assert step["eval/prompts/pass@4"] == pytest.approx(3 / 7)


def test_sampling_makes_no_copy_of_the_weights_and_frees_its_pool(model, tmp_path):
    """The reward worker looks at the trainer between sampling and training."""
    shape = {
        "hidden_size": 1024,
        "intermediate_size": 8192,
        "num_hidden_layers": 3,
        "head_dim": 512,
        "num_key_value_heads": 6,
    }
    (tmp_path / "config.json").write_text(json.dumps(json.loads((model / "config.json").read_text()) | shape))
    (tmp_path / "probe.py").write_text(
        "import os\n"
        "def resident(completions):\n"
        "    pages = int(open(f'/proc/{os.getppid()}/statm').read().split()[1])\n"
        "    return [pages * os.sysconf('SC_PAGESIZE')] * len(completions)\n"
    )

    def resident_bytes(name, config, prompt_length):
        data = write_rows(tmp_path / "ids.jsonl", [{"input_ids": [row] * prompt_length} for row in range(24)])
        options = {
            "rollout_batch_size": 24,
            "n_samples_per_prompt": 2,
            "rollout_max_response_len": 2,
            "mask_truncated": True,
            "ignore_eos": True,
        }
        arguments = as_arguments(
            "grpo",
            model=config,
            random_init=True,
            train_type="lora",
            lora_rank=1,
            prompt_data=data,
            custom_rm_path=f"{tmp_path}/probe.py:resident",
            output_dir=tmp_path / name,
            **options,
        )
        subprocess.run(arguments, check=True, timeout=300)
        return metrics_of(tmp_path / name)[0]["rollout/raw_reward"]

    weights = 3 * 1024 * (3 * 8192 + 4 * 6 * 512) * 4  # 432 MiB; the prompts fill 108 MiB of the pool
    growth = resident_bytes("large", tmp_path / "config.json", 64) - resident_bytes(
        "small", model / "config.json", 1
    )
    assert growth == pytest.approx(weights, abs=50 * 2**20)
