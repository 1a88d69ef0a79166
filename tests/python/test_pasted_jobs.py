"""Jobs that were written for TRL, ms-swift and verl, pasted whole."""

import dataclasses
import json
import shlex
from pathlib import Path

import datasets
import pytest
import torch
import transformers
import trl
import yaml

import onefold
from helpers import (
    assert_resumes_exactly,
    assert_same_training,
    layout,
    load_model,
    load_tokenizer,
    metrics_of,
    rollouts_of,
    weights_of,
    write_rows,
)
from onefold.host import Host
from oracles import ON_CPU, TEMPERATURE, assert_run_follows, response_logprobs, steps_of_rounds

# By stack and command: the names in its example scripts, each with one of its values there.
EXAMPLES = json.loads(Path(__file__).with_name("example_options.json").read_text())
REWARDS = """
from swift.rewards import ORM, orms
from swift.utils import get_logger
from swift.rollout.multi_turn import MultiTurnScheduler

class Unused(MultiTurnScheduler):
    pass

def varied(completion_ids, **_):
    return [sum(ids) % 97 / 970 for ids in completion_ids]

class Varied(ORM):
    def __call__(self, completions, completion_ids, **_):
        return varied(completion_ids)

orms["external_varied"] = Varied
"""
# With this epsilon an update is nearly proportional to its gradient, so the weights show that too.
STEPS = {"learning_rate": 0.2, "adam_epsilon": 1.0, "max_grad_norm": 0.5, "max_steps": 4, "warmup_steps": 1}


def run(command, line):
    results = []
    Host(results=results).run([*command.split(), *shlex.split(line)])
    return results[-1]


def config_of(folder):
    return yaml.safe_load((folder / "config.yaml").read_text())


def assert_trains_alike(folder, trainer):
    trainer.train()
    theirs = [line for line in trainer.state.log_history if "grad_norm" in line]
    for ours, step in zip(metrics_of(folder), theirs, strict=True):
        assert ours["train/loss"] == pytest.approx(step["loss"], rel=1e-4, abs=1e-6)
        assert ours["train/grad_norm"] == pytest.approx(step["grad_norm"], rel=1e-4)
        assert ours["train/lr"] == pytest.approx(step["learning_rate"])
        assert step["grad_norm"] > 0.01
    weights, expected = weights_of(folder / "final"), trainer.model.state_dict()
    torch.testing.assert_close(weights, {name: expected[name] for name in weights}, atol=2e-5, rtol=0)


def trl_on_our_samples(model, folder, rows, settings):
    rounds = iter(range(1, 99))

    class Replaying(trl.GRPOTrainer):
        def _generate_single_turn(self, prompt_ids, *_, **__):
            samples = rollouts_of(folder, next(rounds))
            assert prompt_ids == [sample["prompt_ids"] for sample in samples]
            return [sample["response_ids"] for sample in samples], None, None

    def varied(completion_ids, **_):
        return [sum(ids) % 97 / 970 for ids in completion_ids]

    config = trl.GRPOConfig(output_dir=folder.with_name("trl"), logging_steps=1, **ON_CPU | settings)
    return Replaying(
        str(model), varied, config, datasets.Dataset.from_list(rows), processing_class=load_tokenizer(model)
    )


@pytest.fixture
def questions(own_model, tmp_path):
    """With many stop tokens, so that answers differ in length."""
    transformers.GenerationConfig(eos_token_id=list(range(30))).save_pretrained(own_model)
    (tmp_path / "plugin.py").write_text(REWARDS)
    rows = [
        {"prompt": [{"role": "user", "content": "Why" + "?" * index}], "solution": "1"} for index in range(9)
    ]
    write_rows(tmp_path / "train.jsonl", rows)
    return rows


def test_a_yaml_file_of_trls_grpo_trains_as_trl_does(own_model, questions, tmp_path):
    settings = STEPS | {
        "per_device_train_batch_size": 4,
        "gradient_accumulation_steps": 2,
        "num_generations": 4,
        "max_completion_length": 12,
        "num_iterations": 2,
        "beta": 0.3,
        "epsilon": 0.02,
        "delta": 1.05,
        "shuffle_dataset": False,
    }
    script = {"model_name_or_path": str(own_model), "dataset_name": str(tmp_path / "train.jsonl")}
    script |= {"reward_funcs": [f"{tmp_path}/plugin.py:varied"], "output_dir": str(tmp_path / "run")}
    (tmp_path / "job.yaml").write_text(yaml.safe_dump(script | settings))
    run("grpo", f"--config {tmp_path}/job.yaml --save-rollouts")
    assert metrics_of(tmp_path / "run")[3]["train/pg_clipfrac"] > 0
    assert_trains_alike(
        tmp_path / "run", trl_on_our_samples(own_model, tmp_path / "run", questions, settings)
    )


def test_a_swift_rlhf_line_trains_as_trl_does_with_its_defaults(own_model, questions, tmp_path):
    flags = " ".join(f"--{name} {value}" for name, value in STEPS.items())
    run(
        "grpo",
        f"""--rlhf_type grpo --model {own_model} --tuner_type full --dataset {tmp_path}/train.jsonl {flags}
        --external_plugins {tmp_path}/plugin.py --reward_funcs external_varied --use_vllm true --sleep_level 1
        --vllm_mode colocate --per_device_train_batch_size 2 --gradient_accumulation_steps 4
        --num_generations 4
        --max_completion_length 12 --max_length 100 --deepspeed zero3 --log_completions true
        --train_dataloader_shuffle false --output_dir {tmp_path}/run --save-rollouts""",
    )
    swifts = {"loss_type": "grpo", "beta": 0.04, "temperature": 0.9, "use_bias_correction_kl": False}
    swifts |= {
        "lr_scheduler_type": "cosine",
        "weight_decay": 0.1,
        "adam_beta2": 0.95,
        "shuffle_dataset": False,
    }
    batch = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 4, "num_generations": 4}
    trainer = trl_on_our_samples(own_model, tmp_path / "run", questions, STEPS | swifts | batch)
    assert_trains_alike(tmp_path / "run", trainer)


@pytest.mark.parametrize("form", ["messages", "completion", "text"])
def test_trls_sft_trains_the_same_tokens_and_cuts_the_same_rows(model, form, tmp_path):
    def row(index):
        if form == "text":
            return {"prompt": "Why?", "completion": " So" * index}
        prompt, answer = (
            [{"role": "user", "content": "Why?"}],
            [{"role": "assistant", "content": "So" * index}],
        )
        return (
            {"messages": prompt + answer} if form == "messages" else {"prompt": prompt, "completion": answer}
        )

    rows = [row(index) for index in (1, 3, 30, 8)]
    settings = STEPS | {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "max_length": 60}
    data = write_rows(tmp_path / "rows.jsonl", rows)
    onefold.sft(model_name_or_path=model, dataset_name=data, output_dir=tmp_path / "run", **settings)
    config = trl.SFTConfig(output_dir=tmp_path / "trl", logging_steps=1, **ON_CPU | settings)
    table = datasets.Dataset.from_list(rows)
    trainer = trl.SFTTrainer(
        load_model(model), config, train_dataset=table, processing_class=load_tokenizer(model)
    )
    assert_trains_alike(tmp_path / "run", trainer)


@pytest.mark.parametrize(
    ("command", "config"),
    [("sft", trl.SFTConfig), ("grpo", trl.GRPOConfig), ("dpo", trl.DPOConfig), ("rm", trl.RewardConfig)],
)
def test_every_field_of_trls_configs_is_known(command, config, model, tmp_path):
    fields = [field for kind in (config, trl.ModelConfig) for field in dataclasses.fields(kind) if field.init]
    values = {field.name: None if field.default is dataclasses.MISSING else field.default for field in fields}
    (tmp_path / "job.yaml").write_text(json.dumps(values | {"model_name_or_path": str(model)}))
    assert run(f"plan {command}", f"--config {tmp_path}/job.yaml")["batch"]["per_step"] == 8


@pytest.mark.parametrize("stack", EXAMPLES)
def test_the_names_in_a_stacks_examples_are_known(stack):
    for command, options in EXAMPLES[stack].items():
        for name, value in options.items():
            words = [f"{name}={value}"] if stack == "verl" else [f"--{name}", *value.split()]
            with pytest.raises(onefold.RefusedError) as refusal:
                Host(results=[]).run(["plan", command, *words, "--model", "/no/such/model"])
            assert not any(
                text in str(refusal.value) for text in ("no option", "not allowed", "not supported")
            )


def test_all_that_is_wrong_is_listed_at_once_and_only_a_close_name_is_suggested(model, tmp_path):
    (tmp_path / "job.yaml").write_text("learning_rat: 1\nfp16: true\n")
    with pytest.raises(onefold.RefusedError) as refusal:
        run("sft", f"--model {model} --config {tmp_path}/job.yaml --beta 1 --lora_rank x --quantise 4")
    lines = [line.strip().removeprefix(f"{tmp_path}/") for line in str(refusal.value).splitlines()]
    assert lines[1:] == [
        "job.yaml: --fp16 true would change the job, and is not supported; use --dtype bfloat16",
        "job.yaml: onefold sft has no option --learning-rat; the nearest is --learning-rate",
        "onefold sft has no option --beta",
        "onefold sft has no option --quantise",
        "--lora-rank x is not allowed; give a whole number",
    ]


def test_verls_overrides_mean_what_they_mean_there(model, prompts, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "gsm8k").mkdir()
    (tmp_path / "gsm8k/test.jsonl").write_text(prompts.read_text())
    (tmp_path / "score.py").write_text(
        "def compute_score(solution_str, **_):\n"
        "    return {'score': len(solution_str), 'acc': 0, 'pred': 'x'}\n"
    )
    line = f"""algorithm.adv_estimator=grpo data.train_files={prompts} "data.val_files=['gsm8k/test.jsonl']"
        data.train_batch_size=2 data.max_response_length=6 actor_rollout_ref.model.path={model}
        actor_rollout_ref.actor.ppo_mini_batch_size=1 actor_rollout_ref.rollout.n=3
        actor_rollout_ref.rollout.name=vllm trainer.total_epochs=1
        actor_rollout_ref.actor.use_kl_loss=True actor_rollout_ref.actor.kl_loss_type=mse trainer.test_freq=2
        +actor_rollout_ref.actor.fsdp_config.param_offload=True trainer.save_freq=-1 trainer.logger=[console]
        actor_rollout_ref.actor.optim.lr_warmup_steps=1 custom_reward_function.path=score.py
        trainer.project_name=p trainer.experiment_name=e trainer.total_training_steps=null"""
    assert run("grpo", line)["step"] == 6
    expected = {
        "global_batch_size": 3,
        "kl_loss_coef": 0.001,
        "kl_loss_type": "k2",
        "eps_clip_high": 0.2,
        "eps_clip_c": 3,
        "calculate_per_token_loss": True,
        "use_tis": False,
        "eval_interval": 4,
        "eval_temperature": 0,
        "save_interval": None,
        "weight_decay": 0.01,
    }
    folder = tmp_path / "checkpoints/p/e"
    assert {name: config_of(folder)[name] for name in expected} == expected
    steps = metrics_of(folder)
    assert [step["train/lr"] for step in steps[:3]] == [0, 5e-7, 1e-6]
    assert steps[3]["eval/gsm8k/reward/compute_score/acc"] == 0
    assert run("grpo", line)["step"] == 6  # It resumes, as verl does.
    with pytest.raises(onefold.RefusedError, match="paste the whole line"):
        run("grpo", f"--output-dir {folder} --resume actor_rollout_ref.actor.clip_ratio_high=0.28")
    with pytest.raises(onefold.RefusedError, match="another command"):
        run("sft", f"--output-dir {folder} --resume")

    nested = {"algorithm": {"adv_estimator": "rloo"}, "actor_rollout_ref": {"rollout": {"n": 4}}}
    (tmp_path / "job.yaml").write_text(yaml.safe_dump(nested))
    plan = run("plan grpo", f"--config job.yaml actor_rollout_ref.model.path={model}")
    assert plan["batch"] == {
        "prompts": 1024,
        "answers": 4,
        "steps_per_round": 4,
        "per_step": 1024,
        "data_parallel_ranks": 1,
    }
    with pytest.raises(onefold.RefusedError, match="PPO with a critic"):
        run("plan grpo", f"actor_rollout_ref.model.path={model}")


def test_a_flag_overrides_a_file_also_to_turn_something_off(model, dataset, tmp_path):
    job = {"model_name_or_path": str(model), "dataset_name": str(dataset), "use_peft": True, "max_steps": 9}
    job |= {"max_length": 10, "lr_scheduler_type": "constant", "warmup_steps": 2, "num_train_epochs": 1}
    (tmp_path / "job.yaml").write_text(yaml.safe_dump(job))
    flags = "--use_peft false --max_steps -1 --max_length None --lr_scheduler_type cosine --eos_token None"
    run("sft", f"--config {tmp_path}/job.yaml {flags} --output-dir {tmp_path}/a")
    expected = {"train_type": "full", "train_iters": None, "truncate": False, "lr_warmup_iters": 2}
    assert {name: config_of(tmp_path / "a")[name] for name in expected} == expected

    other = write_rows(tmp_path / "other.jsonl", [{"text": "Other"}])
    run("sft", f"--config {tmp_path}/a/config.yaml --dataset_name {other} --output-dir {tmp_path}/b")
    assert config_of(tmp_path / "b")["dataset"] == [str(other)]


def test_trls_batch_counts_the_replicas(model):
    job = {
        "model_name_or_path": model,
        "per_device_train_batch_size": 2,
        "num_generations": 4,
        "nproc_per_node": 4,
    }
    batch = onefold.plan("grpo", **job, gradient_accumulation_steps=3, steps_per_generation=6)["batch"]
    assert (batch["prompts"], batch["per_step"], batch["steps_per_round"]) == (12, 24, 2)
    with pytest.raises(onefold.RefusedError, match="1 data-parallel rank, a generation has 2 samples"):
        onefold.plan("grpo", **job | {"nproc_per_node": 2}, tensor_model_parallel_size=2)


def test_ms_swifts_own_rewards():
    cases = [
        ("<think>a</think>\n<answer>0.5</answer>", (1, 1)),
        ("So it is \\boxed{\\frac12}", (1, 0)),
        ("<think>a</think><answer>2</answer> more", (0, 0)),
    ]
    rows = [{"response": text, "solution": "Thus $\\frac{1}{2}$"} for text, _ in cases]
    graded = onefold.grade(
        input=rows, reward=["onefold.rewards.swift:accuracy", "onefold.rewards.swift:format"]
    )
    assert [tuple(row["rewards"].values()) for row in graded] == [expected for _, expected in cases]


def test_several_passes_over_a_round_keep_its_old_policy(exact_options):
    options = exact_options | {"ppo_epochs": 2, "global_batch_size": 6, "eps_clip": 0.1, "eps_clip_c": 1.3}
    options |= {"num_rollout": None, "train_iters": 7, "use_tis": False}
    onefold.grpo(**options)
    folder, model = options["output_dir"], load_model(options["model"])

    def losses():
        for steps in steps_of_rounds(folder, 6):
            with torch.no_grad():
                old = [[response_logprobs(model, sample)[0] for sample in step] for step in steps]
            for samples, before in [*zip(steps, old, strict=True)] * 2:
                terms = []
                for sample, logprobs in zip(samples, before, strict=True):
                    ratio, advantage = (
                        (response_logprobs(model, sample)[0] - logprobs).exp(),
                        sample["advantage"],
                    )
                    term = torch.max(-advantage * ratio, -advantage * ratio.clamp(0.9, 1.28))
                    terms.append((term.clamp(max=-1.3 * advantage) if advantage < 0 else term).mean())
                yield torch.stack(terms).mean()

    assert options["rollout_temperature"] == TEMPERATURE
    assert_run_follows(folder, model, (loss for _, loss in zip(range(7), losses(), strict=False)))
    assert_resumes_exactly(onefold.grpo, options, stop=2)
    apart = {
        "output_dir": folder.with_name("async"),
        "fully_async": True,
        "max_staleness": 0,
        "train_iters": 4,
    }
    onefold.grpo(**options | apart | layout(2))
    for ours, theirs in zip(metrics_of(apart["output_dir"]), metrics_of(folder), strict=False):
        assert ours["train/grad_norm"] == pytest.approx(theirs["train/grad_norm"], rel=1e-4)


def test_an_answer_ends_with_the_token_that_completes_a_stop_string(model, grpo_options):
    job = {"model": model, "rollout_max_response_len": 40, "n_samples_per_prompt": 4}
    free = onefold.generate(["Go on"], **job)
    tokenizer = load_tokenizer(model)
    texts = [[tokenizer.decode(token) for token in line["response_ids"]] for line in free]
    # Two tokens long, so that no single one has it.
    stop = next(
        a + b
        for a, b in zip(texts[0][3:], texts[0][4:], strict=False)
        if (a + b).isascii() and (a + b).isalnum()
    )
    stopped = onefold.generate(["Go on"], **job, rollout_stop=["never said", stop])
    for whole, pieces, line in zip(free, texts, stopped, strict=True):
        length = next((end for end in range(41) if stop in "".join(pieces[:end])), 40)
        assert line["response_ids"] == whole["response_ids"][:length]
    assert (stopped[0]["finish_reason"], stopped[0]["response"][-len(stop) :]) == ("stop", stop)

    letters = {"rollout_stop": list("abcdefghijklmnop"), "num_rollout": 1}
    onefold.grpo(**grpo_options | letters)
    apart = grpo_options["output_dir"].with_name("async")
    onefold.grpo(**grpo_options | letters | {"output_dir": apart, "fully_async": True, "nproc_per_node": 2})
    assert_same_training(apart, grpo_options["output_dir"])
    assert metrics_of(apart)[0]["rollout/truncated_ratio"] < 0.9
