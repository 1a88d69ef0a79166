"""DPO and its kin, and reward models, against TRL's."""

import csv
import math
import shutil

import datasets
import peft
import pytest
import torch
import transformers
import trl
from trl.experimental import cpo, orpo

import onefold
from helpers import (
    assert_resumes_exactly,
    assert_same_training,
    edit_json,
    final_bytes,
    layout,
    load_model,
    load_tokenizer,
    make_model,
    metrics_of,
    rollouts_of,
    weights_of,
    write_rows,
)
from oracles import ON_CPU, OPTIMIZER, assert_run_follows, with_adapter


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


# Two prompts are the same, and some answers start alike.
TEXTS = [
    ("What is the capital of France?", " Paris.", " It is Rome, of course, as all know."),
    ("What is the capital of France?", " It is Paris, on the Seine.", " It is Lyon."),
    ("Hi", " Hello! Wie geht's? 你好", " Go away"),
    ("Count to three, and then say why you stopped there:", " 1 2 3, as asked", " 7"),
    ("Name a colour.", " Blue", " Twelve"),
]
PLAIN = [{"prompt": prompt, "chosen": good, "rejected": bad} for prompt, good, bad in TEXTS]
CHATS = [
    {"prompt": [user(prompt)], "chosen": [assistant(good.strip())], "rejected": [assistant(bad.strip())]}
    for prompt, good, bad in TEXTS
]
RATE = 0.02
BATCHES = [[0, 1, 2], [3, 4], [0, 1, 2]]


@pytest.fixture
def options(model_of, tmp_path):
    return OPTIMIZER | {
        "model": model_of("qwen2"),
        "dataset": CHATS,
        "output_dir": tmp_path / "run",
        "lr": RATE,
        "lr_decay_style": "constant",
        "global_batch_size": 3,
        "train_iters": 3,
        "shuffle": False,
    }


def losses_of(trainer, model):
    for batch in BATCHES:
        yield trainer.compute_loss(model, trainer.data_collator([trainer.train_dataset[i] for i in batch]))


@pytest.mark.parametrize(
    ("family", "rows", "ours", "theirs"),
    [
        ("qwen2", CHATS, {}, {}),
        (
            "qwen3_5_text",
            PLAIN,
            {"beta": 0.3, "rpo_alpha": 0.5},
            {"beta": 0.3, "loss_type": ["sigmoid", "sft"], "loss_weights": [1, 0.5]},
        ),
        (
            "qwen3",
            PLAIN,
            {"loss_type": "ipo", "beta": 0.4, "micro_batch_size": 2},
            {"loss_type": ["ipo"], "beta": 0.4},
        ),
        ("qwen2", CHATS, {"train_type": "lora"}, {}),
    ],
    ids=["dpo", "a hybrid, with sft", "ipo", "an adapter goes on"],
)
def test_dpo_is_trls(options, model_of, family, rows, ours, theirs, tmp_path):
    base = model_of(family)
    policy, reference = load_model(base), load_model(base)
    if "train_type" in ours:
        # TRL then copies the adapter as the reference.
        policy, reference = with_adapter(policy, tmp_path / "adapter"), None
        options["adapter"] = tmp_path / "adapter"
    onefold.dpo(**options | ours | {"model": base, "dataset": rows}, apply_chat_template=rows is CHATS)

    config = trl.DPOConfig(output_dir=tmp_path / "trl", max_length=None, **ON_CPU, **theirs)
    trainer = trl.DPOTrainer(
        policy,
        reference,
        config,
        train_dataset=datasets.Dataset.from_list(rows),
        processing_class=load_tokenizer(base),
    )
    assert_run_follows(options["output_dir"], policy, losses_of(trainer, policy), RATE, beta2=0.95)
    steps = metrics_of(options["output_dir"])
    logged = trainer._metrics["train" if policy.training else "eval"]
    assert [step["train/reward_margin"] for step in steps] == pytest.approx(
        logged["rewards/margins"], abs=1e-4
    )
    assert steps[0]["train/reward_margin"] == steps[0]["train/reward_accuracy"] == 0
    assert steps[2]["train/reward_accuracy"] == pytest.approx(logged["rewards/accuracies"][2])


@pytest.mark.parametrize(
    ("family", "loss"), [("qwen3", "simpo"), ("qwen3", "orpo"), ("qwen3_5_text", "orpo")]
)
def test_the_losses_with_no_reference_are_trls(options, model_of, family, loss, tmp_path):
    base = model_of(family)
    onefold.dpo(**options | {"model": base, "dataset": PLAIN}, loss_type=loss, apply_chat_template=False)
    policy = load_model(base)
    common = ON_CPU | {"output_dir": tmp_path / "trl", "remove_unused_columns": False}
    simpo = cpo.CPOConfig(**common, loss_type="simpo", cpo_alpha=0, beta=2, simpo_gamma=1)
    make, config = (
        (cpo.CPOTrainer, simpo) if loss == "simpo" else (orpo.ORPOTrainer, orpo.ORPOConfig(**common))
    )
    trainer = make(
        policy, config, train_dataset=datasets.Dataset.from_list(PLAIN), processing_class=load_tokenizer(base)
    )
    assert_run_follows(options["output_dir"], policy, losses_of(trainer, policy), RATE, beta2=0.95)


def test_a_pairs_prompt_is_computed_once(options, model_of, tmp_path):
    def flops(family, prompt):
        rows = [{"prompt_ids": [7] * prompt, "chosen_ids": [1, 2], "rejected_ids": [3]}]
        given = {"model": model_of(family), "train_iters": 1, "output_dir": tmp_path / f"{family}-{prompt}"}
        pair = onefold.dpo(**options | given | {"dataset": rows})
        alone = {"input_ids": [7] * prompt + [1, 2], "labels": [-100] * prompt + [1, 2]}
        one = onefold.sft(**options | given | {"dataset": [alone], "output_dir": tmp_path / f"sft-{family}"})
        return pair["metrics"]["perf/flops"] / one["metrics"]["perf/flops"]

    assert 1 < flops("qwen3", 100) < 1.05
    assert 1 < flops("qwen3_5_text", 100) < 1.05


@pytest.mark.parametrize("train", [onefold.dpo, onefold.rm])
def test_it_is_unchanged_by_layout_and_resumes(options, model_of, train, tmp_path):
    options |= {
        "model": model_of("qwen3_5_text"),
        "val_dataset": CHATS[1:],
        "shuffle": True,
        "train_iters": 4,
    }
    train(**options)
    assert_resumes_exactly(train, options, stop=1)
    sharded = layout(4, tensor=2) if train is onefold.rm else layout(4, pipeline=2)
    train(**options | sharded | {"output_dir": tmp_path / "sharded"}, micro_batch_size=1)
    assert_same_training(tmp_path / "sharded", options["output_dir"])
    assert "Pairs that the chosen answer wins" in (tmp_path / "sharded/report.html").read_text()


def test_a_resumed_run_keeps_the_starting_models_logprobs(options, own_model, tmp_path):
    options |= {"model": own_model, "global_batch_size": 1}
    onefold.dpo(**options | {"output_dir": tmp_path / "whole"})
    onefold.dpo(**options, exit_interval=1)
    start = (own_model / "model.safetensors").read_bytes()
    shutil.copy(tmp_path / "whole/final/model.safetensors", own_model)
    onefold.dpo(**options, resume=True)
    assert final_bytes(options["output_dir"]) == final_bytes(tmp_path / "whole")

    longer = options | {"train_iters": 5}
    with pytest.raises(onefold.RefusedError, match="more pairs need the reference"):
        onefold.dpo(**longer, resume=True)
    (own_model / "model.safetensors").write_bytes(start)
    onefold.dpo(**longer, resume=True)
    onefold.dpo(**longer | {"output_dir": tmp_path / "longer"})
    assert final_bytes(options["output_dir"]) == final_bytes(tmp_path / "longer")


def test_every_stacks_rows_mean_the_same(model, tmp_path):
    before = [{"role": "system", "content": "S"}, user("a"), assistant("b"), user("Q")]
    good, bad = assistant("Yes"), assistant("No, never")
    shared = [
        {"from": {"user": "human", "assistant": "gpt"}.get(turn["role"], "system"), "value": turn["content"]}
        for turn in [*before, good, bad]
    ]
    texts = {"chosen": "Yes", "rejected": "No, never"}
    history = {"system": "S", "history": [["a", "b"]]}
    rows = [
        {"prompt": before, "chosen": [good], "rejected": [bad]},
        {"chosen": [*before, good], "rejected": [*before, bad]},
        {"prompt": "Q", "chosen": [*before, good], "rejected": [*before, bad], "messages": [*before, good]},
        {"messages": [*before, good], "rejected_response": "No, never"},
        {"messages": [*before, good], "rejected_messages": [*before, bad]},
        history | {"query": "Q", "response": "Yes", "rejected_response": "No, never"},
        history | {"instruction": "Q", "input": ""} | texts,
        history | {"question": "Q"} | texts,
        {"conversations": shared[:4], "chosen": shared[4], "rejected": shared[5]},
    ]
    first, *others = onefold.inspect(model=model, dataset=rows)
    assert others == [first] * (len(rows) - 1)
    tokenizer = load_tokenizer(model)
    for side, turn in (("chosen", good), ("rejected", bad)):
        assert first[side]["input_ids"] == tokenizer.apply_chat_template([*before, turn])["input_ids"]
        trained = tokenizer.decode([label for label in first[side]["labels"] if label >= 0])
        assert trained == f"<think>\n\n</think>\n\n{turn['content']}<|im_end|>\n"

    (tmp_path / "pairs.csv").write_text(
        "Chosen,Rejected\nThe sky is 蓝,The sky is 蓬\n", encoding="utf-8-sig"
    )
    (pair,) = onefold.inspect(model=model, dataset=tmp_path / "pairs.csv")
    assert tokenizer.decode([label for label in pair["chosen"]["labels"] if label >= 0]) == " 蓝<|im_end|>"


def test_a_table_gives_what_json_lines_do(model, tmp_path):
    rows = [
        {"prompt": "Call it.", "chosen": '{"name": "f"}', "rejected": "[1, 2]"},
        {"prompt": "Q", "chosen": [assistant("A")], "rejected": {"from": "gpt", "value": "B"}},
        {"prompt": None, "chosen": "It is 1", "rejected": "It is 12"},
    ]
    with (tmp_path / "pairs.csv").open("w", newline="") as file:
        table = csv.DictWriter(file, list(rows[0]))
        table.writeheader()
        table.writerows(rows)
    assert onefold.inspect(model=model, dataset=tmp_path / "pairs.csv") == onefold.inspect(
        model=model, dataset=rows
    )


def test_bad_pairs_are_named(model, capfd):
    bad = [
        ({"prompt": "Q", "chosen": "A", "rejected": "A"}, "are the same"),
        ({"prompt": "Q", "chosen": " ", "rejected": "B"}, "the chosen answer is empty"),
        ({"prompt": "Q", "chosen": "A", "rejected": ""}, "the rejected answer is empty"),
        ({"prompt": "Q", "chosen": "A", "rejected": None}, "the rejected answer is empty"),
        ({"prompt": "Q", "rejected": "B"}, 'no "chosen"'),
        (
            {"chosen": [user("Q"), assistant("A")], "rejected": [user("R"), assistant("B")]},
            "different prompts",
        ),
        ({"chosen": "A", "rejected": "B"}, "do not start alike"),
        ({"prompt_ids": [1], "chosen_ids": [2], "rejected_ids": [2]}, "are the same"),
        ({"prompt": "Q", "completion": "A"}, "a pair needs"),
        (PLAIN[0] | {"weight": 2}, "every pair is trained alike"),
    ]
    for row, message in bad:
        with pytest.raises(onefold.RefusedError, match=f"line 2: .*{message}"):
            onefold.inspect(model=model, dataset=[PLAIN[0], row])
    kept = onefold.inspect(
        model=model, dataset=[*PLAIN, *(row for row, _ in bad)], skip_bad_rows=True, pairs=True, max_length=60
    )
    assert len(kept) == 2
    assert "dropped 3 of 5 rows: longer than" in capfd.readouterr().err


def load_classifier(folder):
    return transformers.AutoModelForSequenceClassification.from_pretrained(folder)


@pytest.mark.parametrize(
    ("family", "rows", "lora"),
    [("qwen2", CHATS, False), ("qwen3_5_text", PLAIN, False), ("llama", CHATS, True)],
)
def test_a_reward_model_is_trls(options, model_of, family, rows, lora, tmp_path):
    rows = [row | {"margin": index / 2} for index, row in enumerate(rows)]
    options |= {
        "model": model_of(family),
        "dataset": rows,
        "apply_chat_template": rows[0]["prompt"] != TEXTS[0][0],
    }
    start = onefold.rm(**options | {"output_dir": tmp_path / "start", "lr": 0, "train_iters": 1})["final"]
    model = load_classifier(start)
    # As when TRL starts from the language model, whose config names no padding.
    model.get_input_embeddings().padding_idx = None
    assert model.score.weight.std().item() == pytest.approx(0.02, rel=0.3)
    if lora:
        model = with_adapter(model, tmp_path / "adapter", task_type="SEQ_CLS")
        options |= {"model": start, "adapter": tmp_path / "adapter"}
    onefold.rm(**options, center_rewards_coefficient=0.3)

    config = trl.RewardConfig(
        output_dir=tmp_path / "trl", max_length=None, center_rewards_coefficient=0.3, **ON_CPU
    )
    trainer = trl.RewardTrainer(
        model, config, train_dataset=datasets.Dataset.from_list(rows), processing_class=load_tokenizer(start)
    )
    run = options["output_dir"]
    assert_run_follows(
        run, model, losses_of(trainer, model), RATE, 0.95, final="adapter" if lora else "final"
    )
    ids = torch.arange(20, 40)[None]
    assert load_classifier(run / "final")(ids).logits.item() == pytest.approx(
        model(ids).logits.item(), abs=1e-4
    )


def test_a_new_score_head_goes_with_its_adapter(options, tmp_path):
    options |= {
        "model": make_model(tmp_path / "model", "qwen3_5_text", multimodal=True),
        "train_type": "lora",
    }
    onefold.rm(**options)
    run = options["output_dir"]
    onefold.export(load=run, merge_lora=True, output_dir=tmp_path / "saved")
    onefold.export(model=options["model"], adapter=run / "adapter", output_dir=tmp_path / "merged")
    for name in ("saved", "merged"):
        torch.testing.assert_close(weights_of(tmp_path / name), weights_of(run / "final"))
    base = transformers.AutoModelForSequenceClassification.from_pretrained(options["model"], num_labels=1)
    ids = torch.arange(20, 40)[None]
    adapted = peft.PeftModel.from_pretrained(base, run / "adapter")(ids).logits.item()
    assert load_classifier(run / "final")(ids).logits.item() == pytest.approx(adapted, abs=1e-4)


@pytest.fixture(scope="module")
def judge(model_of, tmp_path_factory):
    """With Llama's template, whose last token is its padding."""
    folder = tmp_path_factory.mktemp("judge")
    rows = write_rows(folder / "pairs.jsonl", CHATS)
    return onefold.rm(model=model_of("llama"), dataset=rows, lr=1e-3, output_dir=folder / "run")["final"]


@pytest.mark.parametrize(
    "sharded",
    [{}, layout(3, pipeline=2) | {"rollout_num_gpus": 1, "fully_async": True}],
    ids=["alone", "async"],
)
def test_grpo_adds_a_reward_models_score(grpo_options, prompts, judge, sharded):
    onefold.grpo(
        **grpo_options,
        **sharded,
        reward_model=judge,
        reward_weights=[2, 0.5],
        system="Be brief.",
        eval_prompt_data=prompts,
    )
    model, tokenizer = load_classifier(judge), load_tokenizer(judge)
    samples = rollouts_of(grpo_options["output_dir"], 2)
    for sample in samples:
        turns = [
            {"role": "system", "content": "Be brief."},
            user(sample["prompt"]),
            assistant(sample["response"]),
        ]
        score = model(tokenizer.apply_chat_template(turns, return_tensors="pt")["input_ids"]).logits.item()
        assert sample["rewards"]["reward_model"] == pytest.approx(score, abs=1e-4)
        assert sample["reward"] == pytest.approx(2 * sample["rewards"]["varied"] + 0.5 * score, abs=1e-4)
    last = metrics_of(grpo_options["output_dir"])[-1]
    assert last["rollout/raw_reward"] == pytest.approx(sum(sample["reward"] for sample in samples) / 12)
    assert math.isfinite(last["eval/prompts/reward/reward_model"])


def test_what_a_reward_model_cannot_read_is_a_counted_failure(grpo_options, judge, model, tmp_path, capfd):
    options = grpo_options | {"custom_rm_path": None, "num_rollout": 1, "rollout_batch_size": 7}
    # Only with its own template is any conversation too long.
    options["apply_chat_template"] = False
    short = shutil.copytree(judge, tmp_path / "short")
    edit_json(short / "config.json", max_position_embeddings=150)
    metrics = onefold.grpo(**options, reward_model=short)["metrics"]
    assert 0 < metrics["rollout/reward_failures"] < 28
    assert "reward_model: the conversation has" in capfd.readouterr().err

    with pytest.raises(onefold.RefusedError, match="is no sequence classifier; train one"):
        onefold.plan("grpo", model=model, reward_model=model)
    with pytest.raises(onefold.RefusedError, match="is a reward model"):
        onefold.plan("sft", model=judge)


def test_plan_keeps_no_second_model_for_pairs_and_knows_other_stacks_names(model):
    of_sft = onefold.plan("sft", model=model, max_length=100)
    of_dpo = onefold.plan(
        "dpo", model=model, max_length=100, rlhf_type="simpo", tuner_type="full", cpo_alpha=0, ref_model=model
    )
    assert of_dpo["memory"]["held"] | {"runtime": 0} == of_sft["memory"]["held"] | {"runtime": 0}
    assert of_dpo["longest_sample"] == 200
    assert onefold.plan("rm", model=model)["parameters"] == of_sft["parameters"] - 319 * 48
    with pytest.raises(onefold.RefusedError, match="is not where training starts"):
        onefold.plan("dpo", model=model, ref_model="another")
