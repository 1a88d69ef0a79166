"""The other RL losses, against TRL's where it has them, and else against their formulas."""

import shlex

import pytest
import torch
import yaml

import onefold
from helpers import (
    assert_resumes_exactly,
    assert_same_training,
    layout,
    load_model,
    load_tokenizer,
    make_model,
    metrics_of,
    rollouts_of,
)
from onefold.host import Host
from oracles import assert_run_follows, make_trl_trainer, response_logprobs, steps_of_rounds, trl_inputs

TWO_STEPS = {"global_batch_size": 6, "micro_batch_size": 4}


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (
            {"advantage_estimator": "cispo", "eps_clip": 1, "eps_clip_high": 0.1},
            {"loss_type": "cispo", "epsilon_high": 1.1},
        ),
        (
            {"advantage_estimator": "sapo", "sapo_tau_pos": 0.7, "sapo_tau_neg": 2},
            {"loss_type": "sapo", "sapo_temperature_pos": 0.7, "sapo_temperature_neg": 2},
        ),
        ({"advantage_estimator": "dr_grpo"}, {"loss_type": "dr_grpo", "max_completion_length": 12}),
        ({"use_opsm": True, "opsm_delta": 0.02}, {"off_policy_mask_threshold": 0.02}),
    ],
    ids=["cispo", "sapo", "dr_grpo", "opsm"],
)
def test_the_update_is_trls(exact_options, ours, theirs, tmp_path):
    base, run = exact_options["model"], exact_options["output_dir"]
    onefold.grpo(**exact_options | TWO_STEPS | {"eps_clip": 0.1, "eps_clip_high": 0.15} | ours)
    policy = load_model(base)
    trainer = make_trl_trainer(policy, load_tokenizer(base), tmp_path / "trl", **theirs)

    def losses():
        for steps in steps_of_rounds(run, 6):
            for inputs in [trl_inputs(samples, policy, policy) for samples in steps]:
                inputs["num_items_in_batch"] = inputs["completion_mask"].sum()
                yield trainer.compute_loss(policy, inputs)

    assert_run_follows(run, policy, losses())
    if "use_opsm" in ours:
        assert 0 < max(step["train/masked_ratio"] for step in metrics_of(run)) < 1
    if ours.get("advantage_estimator") == "dr_grpo":
        samples = rollouts_of(run, 1)
        assert [sample["advantage"] for sample in samples] == pytest.approx(
            leads_of(rewards_of(samples)).tolist()
        )


def rewards_of(samples):
    return torch.tensor([sample["reward"] for sample in samples], dtype=torch.float64)


def leads_of(rewards):
    return (rewards.view(-1, 4) - rewards.view(-1, 4).mean(1, keepdim=True)).flatten()


def whitened(advantages):
    tokens = torch.cat(advantages)
    return [(values - tokens.mean()) / (tokens.var() + 1e-8).sqrt() for values in advantages]


def rloo(rewards, kls):
    rewards = rewards - 0.2 * torch.stack([kl.sum() for kl in kls])
    return [lead * 4 / 3 + 0 * kl for lead, kl in zip(leads_of(rewards), kls, strict=True)]


def reinforce_plus_plus(rewards, kls):
    returns = []
    for reward, kl in zip(rewards, kls, strict=True):
        by_token = torch.cat([-0.2 * kl[:-1], (reward - 0.2 * kl[-1])[None]])
        returns.append(
            torch.stack([(by_token[t:] * 0.9 ** torch.arange(len(kl) - t)).sum() for t in range(len(kl))])
        )
    return whitened(returns)


def with_baseline(rewards, kls):
    return whitened([lead - 0.2 * kl for lead, kl in zip(leads_of(rewards), kls, strict=True)])


def as_in_ms_swift(rewards, kls):
    leads = leads_of(rewards - 0.2 * torch.stack([kl.sum() for kl in kls]))
    return [lead / leads.std() + 0 * kl for lead, kl in zip(leads, kls, strict=True)]


@pytest.mark.parametrize(
    ("ours", "advantages_of"),
    [
        ({"advantage_estimator": "rloo", "kl_coef": 0.2}, rloo),
        ({"advantage_estimator": "reinforce_plus_plus", "kl_coef": 0.2, "gamma": 0.9}, reinforce_plus_plus),
        ({"advantage_estimator": "reinforce_plus_plus_baseline", "kl_coef": 0.2}, with_baseline),
        ({"scale_rewards": "advantages", "kl_in_reward": True, "kl_loss_coef": 0.2}, as_in_ms_swift),
    ],
    ids=["rloo", "reinforce++", "with a baseline", "ms-swift's"],
)
def test_a_kl_in_the_reward_follows_its_formula(exact_options, ours, advantages_of):
    base, run = exact_options["model"], exact_options["output_dir"]
    onefold.grpo(**exact_options | TWO_STEPS | ours)
    policy, reference = load_model(base), load_model(base)

    def loss_of(samples, old, advantages):
        logprobs = [response_logprobs(policy, sample)[0] for sample in samples]
        if advantages_of is rloo:
            return -(torch.cat(advantages) * torch.cat(logprobs)).mean()
        ratios = [(now - then).exp() for now, then in zip(logprobs, old, strict=True)]
        pairs = zip(ratios, advantages, strict=True)
        return sum(-torch.minimum(r * a, r.clamp(0.8, 1.28) * a).mean() for r, a in pairs) / 6

    def losses():
        for first, second in steps_of_rounds(run, 6):
            with torch.no_grad():
                old = [response_logprobs(policy, sample)[0] for sample in first + second]
                kls = [
                    a - response_logprobs(reference, b)[0] for a, b in zip(old, first + second, strict=True)
                ]
            advantages = advantages_of(rewards_of(first + second), kls)
            yield loss_of(first, old[:6], advantages[:6])
            yield loss_of(second, old[6:], advantages[6:])

    assert_run_follows(run, policy, losses())
    assert metrics_of(run)[-1]["train/kl_loss"] != 0


def test_a_masked_answers_kl_counts_in_its_groups_mean(exact_options):
    base, run = exact_options["model"], exact_options["output_dir"]
    options = exact_options | {"advantage_estimator": "rloo", "kl_coef": 0.2, "mask_truncated": True}
    onefold.grpo(**options)
    first = onefold.grpo(**options | {"num_rollout": 1, "output_dir": run.with_name("first")})["final"]
    samples, policy, reference = rollouts_of(run, 2), load_model(first), load_model(base)
    assert {sample["finish_reason"] for sample in samples} == {"stop", "length"}
    with torch.no_grad():
        kls = [
            response_logprobs(policy, sample)[0] - response_logprobs(reference, sample)[0]
            for sample in samples
        ]
    expected = [values[0].item() for values in rloo(rewards_of(samples), kls)]
    assert [sample["advantage"] for sample in samples] == pytest.approx(expected, abs=1e-4)


def test_all_at_once_is_unchanged_by_layout_and_resumes_within_a_round(grpo_options, tmp_path):
    options = grpo_options | {
        "advantage_estimator": "reinforce_plus_plus",
        "loss_type": "sapo",
        "kl_coef": 0.1,
        "use_opsm": True,
        "tis_mode": "mask",
        "tis_level": "sequence",
        "teacher_model": make_model(tmp_path / "teacher", "qwen2", seed=1),
        "opd_kl_coef": 0.1,
        "rollout_top_p": 0.9,
        "global_batch_size": 4,
        "lr": 3e-3,
        "adam_eps": 1e-4,
    }
    onefold.grpo(**options)
    assert_resumes_exactly(onefold.grpo, options, stop=4)
    sharded = {"output_dir": tmp_path / "sharded", "micro_batch_size": 1, "offload_frozen_models": True}
    onefold.grpo(**options | sharded | layout(4, pipeline=2))
    assert_same_training(tmp_path / "sharded", options["output_dir"])


SLIME = "--colocate --input-key prompt"
SWIFT = "--rlhf_type grpo"
PASTED = [
    (
        f"{SLIME} --advantage-estimator cispo --eps-clip 1 --eps-clip-high 4",
        {"advantage_estimator": "cispo", "calculate_per_token_loss": False, "eps_clip_high": 4},
    ),
    (
        f"{SLIME} --advantage-estimator reinforce_plus_plus --normalize-advantages --kl-coef 0.01",
        {"advantage_estimator": "reinforce_plus_plus", "kl_coef": 0.01, "kl_loss_type": "k1"},
    ),
    (
        f"{SLIME} --use-tis --tis-clip-low 0.5 --custom-tis-function-path loss.icepop_function --use-opsm",
        {"use_tis": True, "tis_mode": "mask", "tis_clip_low": 0.5, "use_opsm": True, "opsm_against": "old"},
    ),
    (
        f"{SLIME} --use-opd --opd-type megatron --opd-kl-coef 0.5 --opd-teacher-load MODEL",
        {"teacher_model": "MODEL", "opd_kl_coef": 0.5},
    ),
    (
        f"{SWIFT} --loss_type cispo --epsilon_high 5",
        {"loss_type": "cispo", "eps_clip": 1, "eps_clip_high": 4, "kl_loss_coef": 0.04, "use_tis": False},
    ),
    (
        f"{SWIFT} --loss_type sapo --tau_pos 0.5 --tau_neg 2 --beta 0 --epsilon 0.1",
        {"sapo_tau_pos": 0.5, "sapo_tau_neg": 2, "kl_loss_coef": 0, "eps_clip": 0.1, "eps_clip_high": 0.1},
    ),
    (
        f"{SWIFT} --advantage_estimator rloo",
        {
            "advantage_estimator": "rloo",
            "loss_type": "grpo",
            "kl_in_reward": True,
            "calculate_per_token_loss": False,
        },
    ),
    (
        f"{SWIFT} --advantage_estimator reinforce_plus_plus --scale_rewards batch",
        {"advantage_estimator": "grpo", "scale_rewards": "advantages", "kl_in_reward": True},
    ),
    (
        f"{SWIFT} --rollout_importance_sampling_mode sequence_mask --rollout_importance_sampling_threshold 3 "
        "--off_policy_sequence_mask_delta 0.05 --teacher_model MODEL --teacher_kl_coef 2",
        {"use_tis": True, "tis_mode": "mask", "tis_level": "mean", "tis_clip": 3, "opsm_delta": 0.05}
        | {"opsm_against": "sampler", "opd_kl_coef": 2},
    ),
]


def test_pasted_flags_have_their_own_stacks_meaning(grpo_options, model, tmp_path):
    small = grpo_options | {"num_rollout": 1, "rollout_batch_size": 1, "rollout_max_response_len": 2}
    small |= {"custom_rm_path": None, "rm_type": "math"}
    for number, (flags, expected) in enumerate(PASTED):
        given = small | {"output_dir": tmp_path / str(number)}
        words = [f"--{name}={value}" for name, value in given.items() if value is not None]
        assert Host(results=[]).run(["grpo", *words, *shlex.split(flags.replace("MODEL", str(model)))]) == 0
        saved = yaml.safe_load(
            (tmp_path / str(number) / "config.yaml").read_text().replace(str(model), "MODEL")
        )
        assert {name: saved[name] for name in expected} == expected, flags


def test_what_would_be_another_job_is_refused(model):
    for options, message in [
        ({"kl_coef": 0.1}, "use --kl-loss-coef"),
        ({"advantage_estimator": "rloo", "kl_coef": 0.1, "kl_loss_coef": 0.1}, "twice"),
        ({"advantage_estimator": "rloo", "n_samples_per_prompt": 1}, "nothing to compare"),
        ({"advantage_estimator": "dr_grpo", "calculate_per_token_loss": True}, "length limit"),
        ({"tis_clip_low": 3}, "above --tis-clip"),
        ({"loss_type": "cispo", "epsilon_high": 0.28}, "largest weight"),
        ({"use_opd": True, "opd_type": "sglang"}, "--teacher-model"),
        ({"use_opd": True}, "go together"),
        ({"rlhf_type": "dpo"}, "onefold dpo"),
    ]:
        with pytest.raises(onefold.RefusedError, match=message):
            onefold.plan("grpo", model=model, **options)
    assert onefold.plan(
        "grpo", model=model, advantage_estimator="reinforce_plus_plus", n_samples_per_prompt=1
    )
