"""Miniature twins of real jobs, on Gloo ranks, against one rank. parallel_test.cpp tries random layouts."""

import pytest
from safetensors.torch import save_file

import onefold
from helpers import (
    assert_same_samples,
    assert_same_training,
    assert_scores_match,
    layout,
    load_model,
    make_model,
    ragged_rows,
    weights_of,
    write_rows,
)

# With a batch of 4, every second step has one row, of one token, for all the ranks.
ROWS = ragged_rows([60, 141, 60, 4, 2])
# A large epsilon, or Adam would turn the rounding noise in a near-zero gradient into a whole step.
OPTIMIZER = {"lr": 3e-3, "min_lr": 1e-3, "adam_eps": 1e-4, "lr_decay_style": "cosine"}
SFT = OPTIMIZER | {"global_batch_size": 4, "train_iters": 4, "shuffle": False}


@pytest.fixture
def rows(tmp_path):
    return write_rows(tmp_path / "rows.jsonl", ROWS)


@pytest.fixture(scope="module")
def moe(tmp_path_factory):
    """Qwen3.5-MoE with 2 KV heads, in whose first layer all experts but three are idle."""
    model = make_model(tmp_path_factory.mktemp("moe"), "qwen3_5_moe_text", multimodal=True, vocab_size=323)
    weights = weights_of(model)
    weights["model.language_model.embed_tokens.weight"][:, 0] = 3
    weights["model.language_model.layers.0.mlp.gate.weight"][3:, 0] = -5
    save_file(weights, model / "model.safetensors", {"format": "pt"})
    return model


def assert_same_result(run, expected, rows, name="final"):
    assert_same_training(run, expected)
    assert weights_of(run / name).keys() == weights_of(expected / name).keys()
    assert_scores_match(onefold.score(model=run / name, dataset=rows), load_model(expected / name))


def test_lora_sft_on_tensor_2(model_of, rows, tmp_path):
    options = SFT | {"model": model_of("qwen2"), "dataset": rows, "train_type": "lora", "merge_lora": True}
    options |= {"micro_batch_size": 1, "recompute_granularity": "full"}
    onefold.sft(**options, output_dir=tmp_path / "one")
    result = onefold.sft(**options, output_dir=tmp_path / "run", **layout(2, tensor=2))
    assert result["step"] == 4
    assert_same_result(tmp_path / "run", tmp_path / "one", rows, "merged")
    for name, factor in weights_of(tmp_path / "one/final").items():
        assert weights_of(tmp_path / "run/final")[name].allclose(factor, atol=1e-5)
    assert sorted(path.name for path in (tmp_path / "run/logs").iterdir()) == ["rank-0.log", "rank-1.log"]


def test_full_sft_on_tensor_2_pipeline_2_resumes_under_other_layouts(rows, tmp_path):
    model = make_model(tmp_path / "model", "qwen3", tie_word_embeddings=True, num_hidden_layers=3)
    assert "lm_head.weight" not in weights_of(model)
    options = SFT | {
        "model": model,
        "dataset": rows,
        "val_dataset": rows,
        "eval_interval": 2,
        "train_iters": 7,
    }
    options |= {"packing": True, "max_length": 141, "global_batch_size": 2, "max_tokens_per_gpu": 64}
    onefold.sft(**options, output_dir=tmp_path / "one")
    options |= {"output_dir": tmp_path / "run", "resume": True}
    onefold.sft(**options, **layout(4, tensor=2, pipeline=2), exit_interval=3)
    files = sorted(path.name for path in (tmp_path / "run/checkpoints/step-000003").glob("*.safetensors"))
    assert files == [f"rank-0000{rank}.safetensors" for rank in range(4)]
    onefold.sft(**options, exit_interval=4)
    onefold.sft(**options, **layout(3), optimizer_cpu_offload=True)
    assert_same_result(tmp_path / "run", tmp_path / "one", rows)
    onefold.export(load=tmp_path / "run", output_dir=tmp_path / "exported")
    assert (tmp_path / "exported/model.safetensors").read_bytes() == (
        tmp_path / "run/final/model.safetensors"
    ).read_bytes()


@pytest.mark.parametrize(
    ("ranks", "options"),
    [
        (
            layout(8, tensor=2, pipeline=2, expert=4) | {"rollout_num_gpus_per_engine": 4},
            {"kl_loss_coef": 0.1, "rollout_top_p": 0.9},
        ),
        (
            layout(8, tensor=4, expert=8) | {"optimizer_cpu_offload": True},
            {"use_rollout_routing_replay": True, "rollout_batch_size": 1, "global_batch_size": 2},
        ),
        (
            layout(2) | {"rollout_num_gpus_per_engine": 2},
            {"train_type": "lora", "advantage_estimator": "gspo"},
        ),
    ],
    ids=[
        "tensor 2, pipeline 2, experts 4",
        "tensor 4 over 2 KV heads, experts 8",
        "LoRA, data 2, one engine",
    ],
)
def test_grpo_on_a_moe(moe, grpo_options, prompts, ranks, options, rows, tmp_path):
    options = (
        grpo_options | OPTIMIZER | options | {"model": moe, "num_rollout": 3, "rollout_max_response_len": 5}
    )
    options |= {"recompute_granularity": "full", "micro_batch_size": 2, "merge_lora": "train_type" in options}
    options |= {"eval_prompt_data": ["held", f"{prompts}#2"], "skip_eval_before_train": True}
    onefold.grpo(**options | {"output_dir": tmp_path / "one"})
    onefold.grpo(**options | ranks, exit_interval=2)
    onefold.grpo(**options, resume=True)
    assert_same_samples(tmp_path / "run", tmp_path / "one", 3)
    assert_same_result(
        tmp_path / "run", tmp_path / "one", rows, "merged" if options["merge_lora"] else "final"
    )


def test_generate_and_score_run_sharded(moe, prompts, rows):
    def length(completions, completion_ids):
        return [len(set(ids)) for ids in completion_ids]

    options = {"model": moe, "prompt_data": prompts, "reward": length, "rollout_max_response_len": 6}
    expected = onefold.generate(**options)
    for ours, theirs in zip(onefold.generate(**options, **layout(2, expert=2)), expected, strict=True):
        assert (ours["response_ids"], ours["reward"]) == (theirs["response_ids"], theirs["reward"])
    scores = onefold.score(
        model=moe, dataset=rows, **layout(2, pipeline=2), decoder_first_pipeline_num_layers=1
    )
    for ours, theirs in zip(scores, onefold.score(model=moe, dataset=rows), strict=True):
        assert ours["logprobs"] == pytest.approx(theirs["logprobs"], abs=1e-4)


def test_bf16_resumes_bit_for_bit_under_the_same_layout(moe, rows, tmp_path):
    options = (
        SFT | layout(2, tensor=2) | {"model": moe, "dataset": rows, "dtype": "bfloat16", "save_interval": 2}
    )
    onefold.sft(**options, output_dir=tmp_path / "run")
    unbroken = (tmp_path / "run/final/model.safetensors").read_bytes()
    (tmp_path / "run/checkpoints/step-000004/rank-00001.safetensors").write_text("damaged")
    onefold.sft(**options, output_dir=tmp_path / "run", resume=True)
    assert (tmp_path / "run/checkpoints/damaged-step-000004").exists()
    assert (tmp_path / "run/final/model.safetensors").read_bytes() == unbroken
