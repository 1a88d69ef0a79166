"""SFT against transformers, PEFT and PyTorch's AdamW."""

import json
import math

import peft
import pytest
import torch
from safetensors.torch import save_file

import onefold
from helpers import (
    DATA,
    FAMILIES,
    SMOLLM2,
    assert_scores_match,
    load_model,
    make_model,
    metrics_of,
    ragged_rows,
    read_rows,
    run_cli,
    token_logprobs,
    weights_of,
    write_rows,
)

# On these, half a unit in the last place of its weights moves transformers' own trained log-probs by 4e-5 at
# most. Seed 0 has a token that moves by 2e-4, which no fp32 run could match to 1e-4.
ROWS = ragged_rows([2, 40, 600, 13, 77, 5, 130], seed=1)
# A large epsilon, or Adam would turn the rounding noise in a near-zero gradient into a whole step.
TRAINING = {
    "global_batch_size": 3,
    "train_iters": 5,
    "shuffle": False,
    "lr": 3e-3,
    "min_lr": 1e-3,
    "lr_warmup_fraction": 0.4,
    "weight_decay": 0.3,
    "adam_eps": 1e-3,
    "clip_grad": 0.7,
}
BATCHES = [ROWS[:3], ROWS[3:6], ROWS[6:], ROWS[:3], ROWS[3:6]]
RATES = [1.5e-3, 3e-3, 3e-3, 2.5e-3, 1.5e-3]


def mean_loss(model, rows):
    losses = [
        -token_logprobs(model, row["input_ids"])[torch.tensor(row["labels"][1:]) != -100] for row in rows
    ]
    return torch.cat(losses).mean()


def assert_follows(run, model):
    """Trains `model` as TRAINING says, step by step beside the run's metrics."""
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    groups = [
        {"params": [p for p in trained if (p.ndim > 1) == on], "weight_decay": 0.3 * on}
        for on in (True, False)
    ]
    optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.95), eps=1e-3)
    for metrics, batch, rate in zip(metrics_of(run), BATCHES, RATES, strict=True):
        loss = mean_loss(model, batch)
        loss.backward()
        assert metrics["train/loss"] == pytest.approx(loss.item(), abs=1e-4)
        assert metrics["train/grad_norm"] == pytest.approx(
            torch.nn.utils.clip_grad_norm_(trained, 0.7).item(), rel=1e-4
        )
        assert metrics["train/lr"] == pytest.approx(rate)
        for group in optimizer.param_groups:
            group["lr"] = rate
        optimizer.step()
        optimizer.zero_grad()


@pytest.fixture
def rows(tmp_path):
    return write_rows(tmp_path / "rows.jsonl", ROWS)


@pytest.fixture
def run(tmp_path):
    return tmp_path / "run"


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(
    "batching",
    [{}, {"micro_batch_size": 1}, {"max_tokens_per_gpu": 64, "recompute_granularity": "full"}],
    ids=str,
)
def test_full_training_follows_transformers(model_of, family, batching, rows, run):
    reference = load_model(model_of(family))
    assert_scores_match(onefold.score(model=model_of(family), dataset=rows), reference)
    onefold.sft(
        model=model_of(family), dataset=rows, val_dataset=rows, output_dir=run, **TRAINING, **batching
    )
    assert_follows(run, reference)
    # The weights themselves are compared: 2e-7 between them can send a token to another expert.
    trained = load_model(run / "final")
    torch.testing.assert_close(trained.state_dict(), reference.state_dict(), rtol=0, atol=1e-5)
    assert metrics_of(run)[-1]["eval/loss"] == pytest.approx(mean_loss(trained, ROWS).item(), abs=1e-4)
    assert_scores_match(onefold.score(model=run / "final", dataset=rows), trained)


@pytest.mark.parametrize(
    ("family", "lora"),
    [
        ("llama", {"target_modules": "all-linear"}),
        ("qwen2", {"target_modules": ["v_proj", "up_proj", "down_proj"], "use_rslora": True}),
        ("qwen3", {"target_modules": ["k_proj", "o_proj"], "layers_to_transform": [1]}),
        ("qwen3_moe", {"target_modules": ["q_proj", "o_proj"]}),
        ("qwen3_5_text", {"target_modules": "all-linear"}),
        (
            "qwen3_5_moe_text",
            {"target_modules": ["in_proj_qkv", "in_proj_a", "shared_expert_gate", "q_proj"]},
        ),
        ("qwen3_next", {"target_modules": ["in_proj_qkvz", "in_proj_ba", "out_proj"]}),
        ("qwen3_moe", {"target_modules": [], "target_parameters": ["mlp.experts.gate_up_proj"]}),
        ("qwen3_5_moe_text", {"target_modules": ["q_proj"], "target_parameters": ["experts.down_proj"]}),
        (
            "deepseek_v3",
            {
                "target_modules": ["q_a_proj", "kv_a_proj_with_mqa", "kv_b_proj"],
                "target_parameters": ["experts.gate_up_proj", "experts.down_proj"],
            },
        ),
    ],
)
def test_lora_follows_peft(model_of, family, lora, rows, run, tmp_path):
    base = model_of(family)
    torch.manual_seed(0)
    reference = peft.get_peft_model(
        load_model(base), peft.LoraConfig(r=3, lora_alpha=5, init_lora_weights=False, **lora)
    )
    reference.save_pretrained(tmp_path / "adapter")
    onefold.sft(
        model=base,
        adapter=tmp_path / "adapter",
        dataset=rows,
        output_dir=run,
        lora_dropout=0,
        merge_lora=True,
        **TRAINING,
    )
    assert_follows(run, reference)

    scores = onefold.score(model=base, adapter=run / "final", dataset=rows)
    onefold.export(model=base, adapter=run / "final", output_dir=tmp_path / "merged")
    onefold.export(load=run, merge_lora=True, output_dir=tmp_path / "merged-checkpoint")
    onefold.export(load=run, output_dir=tmp_path / "adapter-checkpoint")
    assert_scores_match(scores, reference)
    for adapter in (run / "final", tmp_path / "adapter-checkpoint"):
        assert_scores_match(scores, peft.PeftModel.from_pretrained(load_model(base), adapter))
    for merged in (run / "merged", tmp_path / "merged", tmp_path / "merged-checkpoint"):
        assert_scores_match(scores, load_model(merged))


def test_full_training_merges_a_given_adapter(model, rows, run, tmp_path):
    reference = peft.get_peft_model(
        load_model(model), peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
    )
    reference.save_pretrained(tmp_path / "adapter")
    onefold.sft(
        model=model, adapter=tmp_path / "adapter", train_type="full", dataset=rows, output_dir=run, **TRAINING
    )
    assert_follows(run, reference.merge_and_unload().requires_grad_())


def test_dropout_depends_on_neither_micro_batches_nor_recompute(model, rows, tmp_path):
    def gradient_norms(name, **options):
        onefold.sft(
            model=model, dataset=rows, output_dir=tmp_path / name, train_type="lora", **TRAINING, **options
        )
        return [step["train/grad_norm"] for step in metrics_of(tmp_path / name)]

    whole = gradient_norms("whole", lora_dropout=0.3)
    assert gradient_norms(
        "cut", lora_dropout=0.3, micro_batch_size=1, recompute_granularity="full"
    ) == pytest.approx(whole, rel=1e-4)
    assert gradient_norms("none", lora_dropout=0) != pytest.approx(whole, rel=1e-2)


def test_packed_rows_do_not_see_each_other(model, rows, run):
    onefold.sft(model=model, dataset=rows, output_dir=run, packing=True, max_length=640, global_batch_size=2)
    (step,) = metrics_of(run)
    assert step["train/loss"] == pytest.approx(mean_loss(load_model(model), ROWS).item(), abs=1e-4)


def test_a_split_holds_rows_out(model, dataset, run):
    onefold.sft(
        model=model,
        dataset=dataset,
        output_dir=run,
        split_dataset_ratio=0.1,
        lr=0,
        eval_interval=2,
        global_batch_size=1,
    )
    steps = metrics_of(run)
    assert ["eval/loss" in step for step in steps] == [False, True, False, True, True]
    expected = [mean_loss(load_model(model), [row]).item() for row in read_rows(dataset)]
    assert sorted([step["train/loss"] for step in steps] + [steps[-1]["eval/loss"]]) == pytest.approx(
        sorted(expected), abs=1e-4
    )


def test_bf16_is_as_close_to_fp32_as_in_transformers(model, rows):
    scores = onefold.score(model=model, dataset=rows, dtype="bfloat16")
    with torch.no_grad():
        exact, theirs = (
            torch.cat([token_logprobs(load_model(model, dtype), row["input_ids"]) for row in ROWS])
            for dtype in (torch.float32, torch.bfloat16)
        )
    ours = torch.tensor([logprob for row in scores for logprob in row["logprobs"]])
    assert 0 < (ours - exact).abs().mean() <= 2 * (theirs - exact).abs().mean()


def test_bf16_keeps_updates_that_it_cannot_represent(model, dataset, run):
    onefold.sft(model=model, dataset=dataset, output_dir=run, dtype="bfloat16", lr=1e-5, train_iters=3)
    name = "model.norm.weight"
    start = weights_of(model)[name]
    master = weights_of(run / "checkpoints/step-000003")[f"weights/{name}"]
    assert master.dtype == torch.float32
    assert 0 < (master - start).abs().max() < 1e-4
    assert weights_of(run / "final")[name].equal(master.bfloat16())
    assert load_model(run / "final", "auto").dtype == torch.bfloat16


def test_a_tuned_model_stops_although_padding_is_its_end_token(model, run, tmp_path):
    data = write_rows(tmp_path / "ping.jsonl", [{"prompt": "ping", "completion": "pong"}])
    onefold.sft(model=model, dataset=data, output_dir=run, lr=1e-2, train_iters=40, enable_thinking=False)
    (answer,) = onefold.generate(
        model=run / "final", prompt_data=data, rollout_temperature=0, enable_thinking=False, reward="exact"
    )
    assert (answer["response"], answer["finish_reason"], answer["reward"]) == ("pong", "stop", 1)


def test_an_export_carries_over_foreign_tensors_but_no_stale_head(dataset, run, tmp_path):
    model = make_model(tmp_path / "model", "qwen2")
    weights = weights_of(model)
    extra = {
        "lm_head.weight": weights["model.embed_tokens.weight"].clone(),
        "mtp.fc.weight": torch.ones(3).half(),
    }
    save_file(weights | extra, model / "model.safetensors")
    onefold.sft(model=model, dataset=dataset, output_dir=run, lr=1e-2, train_iters=2)
    onefold.export(load=run / "checkpoints/step-000002", output_dir=tmp_path / "exported")
    for folder in (run / "final", tmp_path / "exported"):
        assert weights_of(folder).keys() == {*weights, "mtp.fc.weight"}
        assert weights_of(folder)["mtp.fc.weight"].dtype == torch.half
        assert (folder / "tokenizer.json").read_bytes() == (model / "tokenizer.json").read_bytes()


def test_logits_never_exist_for_a_whole_batch(model, tmp_path):
    """8,192 tokens of logits over a vocabulary of 151,936 are 4.6 GiB."""

    def peak_memory(name, length):
        data = write_rows(tmp_path / f"{name}.jsonl", [{"input_ids": [row + 1] * length} for row in range(8)])
        result = run_cli(
            "sft",
            "--model",
            config,
            "--random-init",
            "--dataset",
            data,
            "--output-dir",
            tmp_path / name,
            "--max-tokens-per-gpu",
            8192,
        )
        assert result.returncode == 0, result.stderr
        (step,) = read_rows(tmp_path / name / "metrics.jsonl")
        assert step["train/loss"] == pytest.approx(math.log(151936), abs=0.2)
        return step["perf/peak_memory"]

    config = tmp_path / "config.json"
    config.write_text(
        json.dumps(
            json.loads((model / "config.json").read_text()) | {"vocab_size": 151936, "hidden_size": 32}
        )
    )
    assert peak_memory("long", 1024) - peak_memory("short", 2) < 1.5 * 2**30


def test_the_head_gives_the_same_gradient_over_several_chunks(run, tmp_path):
    model = make_model(tmp_path / "model", "qwen2", vocab_size=151936)
    onefold.sft(
        model=model,
        dataset=write_rows(tmp_path / "rows.jsonl", [{"input_ids": list(range(500))}]),
        output_dir=run,
    )
    reference = load_model(model)
    (-token_logprobs(reference, list(range(500))).mean()).backward()
    norm = torch.cat([parameter.grad.double().flatten() for parameter in reference.parameters()]).norm()
    assert metrics_of(run)[0]["train/grad_norm"] == pytest.approx(norm.item(), rel=1e-4)


@pytest.mark.skipif(not DATA.exists(), reason="the GSM8K data is not here")
def test_the_real_smollm2_follows_transformers_on_gsm8k():
    try:
        scores = onefold.score(model=SMOLLM2, dataset=f"{DATA}/gsm8k-test.jsonl#6")
    except onefold.RefusedError as error:
        if "the hub did not give it" not in str(error):
            raise
        pytest.skip(str(error))
    assert_scores_match(scores, load_model(SMOLLM2))
