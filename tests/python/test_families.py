"""What is particular to some families. test_sft.py and test_generate.py cover every family."""

import json
import re
import shutil

import peft
import pytest
import torch
from safetensors.torch import save_file

import onefold
from helpers import (
    assert_scores_match,
    edit_json,
    final_bytes,
    layout,
    load_model,
    make_model,
    metrics_of,
    ragged_rows,
    token_logprobs,
    weights_of,
    write_rows,
)

NEW_FAMILIES = ["qwen3_moe", "qwen3_5_text", "qwen3_5_moe_text"]
TRAINING = {"lr": 1e-2, "train_iters": 3, "global_batch_size": 3, "lr_decay_style": "constant"}


def with_experts_fused(weights):
    fused = {name: tensor for name, tensor in weights.items() if not re.search(r"experts\.\d", name)}
    for root in {name.split(".0.down_proj")[0] for name in weights if "experts.0.down_proj" in name}:
        gate, up, down = (
            torch.stack([weights[f"{root}.{expert}.{part}_proj.weight"] for expert in range(8)])
            for part in ("gate", "up", "down")
        )
        fused |= {f"{root}.gate_up_proj": torch.cat([gate, up], 1), f"{root}.down_proj": down}
    return fused


def layout_of(weights):
    return {name: (tensor.shape, tensor.dtype) for name, tensor in weights.items()}


@pytest.mark.parametrize("family", NEW_FAMILIES)
def test_a_row_scores_the_same_whatever_is_packed_before_it(model_of, family, tmp_path):
    first, other, row = ragged_rows([150, 3, 200])
    alone, *packed = (
        onefold.score(model=model_of(family), dataset=write_rows(tmp_path / "rows.jsonl", rows))[-1]
        for rows in ([row], [first, row], [other, row])
    )
    for scores in packed:
        assert scores["logprobs"] == pytest.approx(alone["logprobs"], abs=1e-5)


@pytest.mark.parametrize("family", NEW_FAMILIES)
def test_decoding_follows_transformers_across_chunks(model_of, family, tmp_path):
    samples = onefold.generate(
        model=model_of(family),
        prompt_data=write_rows(tmp_path / "prompts.jsonl", ragged_rows([1, 2, 64, 200])),
        n_samples_per_prompt=2,
        rollout_max_response_len=70,
        rollout_prefill_tokens=90,
        kv_pool_tokens=330,
        ignore_eos=True,
    )
    reference = load_model(model_of(family))
    for sample in samples:
        expected = token_logprobs(reference, sample["prompt_ids"] + sample["response_ids"])[-70:]
        assert sample["logprobs"] == pytest.approx(expected.tolist(), abs=1e-4)


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("multimodal", [False, True])
def test_an_export_keeps_the_layout_and_every_untrained_tensor(fused, multimodal, dataset, tmp_path):
    model = make_model(tmp_path / "model", "qwen3_5_moe_text", multimodal)
    weights = with_experts_fused(weights_of(model)) if fused else weights_of(model)
    assert any(name.endswith("experts.down_proj") for name in weights) == fused
    root = "model.language_model." if multimodal else "model."
    weights = {
        re.sub(r"^model\.(language_model\.|(?!visual))", root, name): weights[name] for name in weights
    }
    weights |= {"mtp.layers.0.mlp.experts.0.up_proj.weight": torch.randn(3, 2), "mtp.step": torch.tensor(7)}
    save_file(weights, model / "model.safetensors", {"format": "pt"})
    (model / "preprocessor_config.json").write_text("{}")
    assert_scores_match(onefold.score(model=model, dataset=dataset), load_model(model))

    onefold.sft(model=model, dataset=dataset, output_dir=tmp_path / "run", **TRAINING)
    onefold.export(load=tmp_path / "run", output_dir=tmp_path / "exported")
    for folder in (tmp_path / "run/final", tmp_path / "exported"):
        exported = weights_of(folder)
        assert layout_of(exported) == layout_of(weights)
        for name, tensor in exported.items():
            assert tensor.equal(weights[name]) == name.startswith(("mtp.", "model.visual.")), name
        assert (folder / "preprocessor_config.json").exists()
        assert_scores_match(onefold.score(model=folder, dataset=dataset), load_model(folder))


def test_fp32_vectors_of_a_bf16_model_stay_fp32(dataset, tmp_path):
    model = make_model(tmp_path / "model", "qwen3_5_moe_text")
    weights = {
        name: tensor if name.endswith(("A_log", "linear_attn.norm.weight")) else tensor.bfloat16()
        for name, tensor in weights_of(model).items()
    }
    save_file(weights, model / "model.safetensors")
    onefold.sft(model=model, dataset=dataset, output_dir=tmp_path / "run", dtype="bfloat16", lr=0)
    onefold.export(load=tmp_path / "run", output_dir=tmp_path / "exported")
    for exported in (weights_of(tmp_path / "run/final"), weights_of(tmp_path / "exported")):
        assert layout_of(exported) == layout_of(weights)
        assert all(exported[name].equal(weights[name]) for name in weights)


@pytest.mark.parametrize(
    ("family", "multimodal"),
    [("qwen3_moe", False), ("qwen3_5_text", True), ("qwen3_5_moe_text", True), ("qwen3_5_moe_text", False)],
)
def test_peft_applies_all_of_an_adapter(family, multimodal, dataset, tmp_path, capfd):
    model = make_model(tmp_path / "model", family, multimodal)
    run = tmp_path / "run"
    onefold.sft(model=model, dataset=dataset, output_dir=run, train_type="lora", merge_lora=True, **TRAINING)
    (coverage,) = re.findall(r"lora +rank 8 on .*", capfd.readouterr().err)
    assert ("in_proj_qkv" in coverage, "routed experts stay frozen" in coverage) == (
        "_5" in family,
        "moe" in family,
    )
    assert all((".language_model." in name) == multimodal for name in weights_of(run / "final"))
    scores = onefold.score(model=model, adapter=run / "final", dataset=dataset)
    assert_scores_match(scores, peft.PeftModel.from_pretrained(load_model(model), run / "final"))
    assert_scores_match(scores, load_model(run / "merged"))


@pytest.mark.parametrize(
    ("family", "multimodal", "ranks"),
    [
        ("qwen3_5_moe_text", True, layout(2, expert=2)),
        ("glm4_moe_lite", False, {}),
        ("qwen3_next", False, {}),
    ],
)
def test_an_adapter_of_all_experts_opens_in_peft_merges_and_samples(
    family, multimodal, ranks, dataset, tmp_path
):
    model, run = make_model(tmp_path / "model", family, multimodal), tmp_path / "run"
    lora = {"train_type": "lora", "target_modules": "all-experts", "merge_lora": True}
    onefold.sft(model=model, dataset=dataset, output_dir=run, **TRAINING | lora | ranks)
    factors = weights_of(run / "final")
    assert sum(".experts." in name for name in factors) == (12 if multimodal else 8)
    assert all(factor.any() for factor in factors.values())
    reference = peft.PeftModel.from_pretrained(load_model(model), run / "final")
    assert peft.get_peft_model_state_dict(reference).keys() == factors.keys()
    scores = onefold.score(model=model, adapter=run / "final", dataset=dataset)
    assert_scores_match(scores, reference)
    assert_scores_match(scores, load_model(run / "merged"))
    for sample in onefold.generate(
        model=model,
        adapter=run / "final",
        prompt_data=ragged_rows([3, 40]),
        rollout_max_response_len=9,
        ignore_eos=True,
    ):
        expected = token_logprobs(reference, sample["prompt_ids"] + sample["response_ids"])[-9:]
        assert sample["logprobs"] == pytest.approx(expected.tolist(), abs=1e-4)


def test_prediction_layers_and_the_routers_bias_are_exported_untrained(dataset, tmp_path):
    model = make_model(tmp_path / "model", "glm4_moe")
    weights = weights_of(model) | {"model.layers.3.eh_proj.weight": torch.randn(3, 2)}
    save_file(weights, model / "model.safetensors", {"format": "pt"})
    onefold.sft(model=model, dataset=dataset, output_dir=tmp_path / "run", **TRAINING)
    onefold.export(load=tmp_path / "run", output_dir=tmp_path / "exported")
    for exported in (weights_of(tmp_path / "run/final"), weights_of(tmp_path / "exported")):
        assert layout_of(exported) == layout_of(weights)
        for name, tensor in exported.items():
            assert tensor.equal(weights[name]) == name.endswith(("eh_proj.weight", "correction_bias")), name
    edit_json(model / "config.json", num_nextn_predict_layers=0)
    with pytest.raises(onefold.RefusedError, match=r"holds model\.layers\.3\.eh_proj"):
        onefold.score(model=model, dataset=dataset)


def test_fp8_blocks_load_and_export_as_bf16(dataset, tmp_path):
    """No side of a matrix is a whole number of blocks."""
    model = make_model(tmp_path / "model", "deepseek_v3")
    plain = shutil.copytree(model, tmp_path / "plain")
    weights, stored = weights_of(model) | {"model.layers.3.eh_proj.weight": torch.randn(9, 30)}, {}
    for name in [name for name in weights if "_proj" in name and name.endswith("weight")]:
        rows, columns = weights[name].shape
        factors = torch.rand(-(-rows // 7), -(-columns // 13)) / 100 + 0.002
        spread = factors.repeat_interleave(7, 0).repeat_interleave(13, 1)[:rows, :columns]
        stored |= {
            name: (weights[name] / spread).clamp(-448, 448).to(torch.float8_e4m3fn),
            f"{name}_scale_inv": factors,
        }
        weights[name] = (stored[name].float() * spread).bfloat16()
    save_file(weights, plain / "model.safetensors", {"format": "pt"})
    save_file(weights | stored, model / "model.safetensors", {"format": "pt"})
    with pytest.raises(onefold.RefusedError, match="is in FP8, and the config"):
        onefold.score(model=model, dataset=dataset)
    edit_json(
        model / "config.json", quantization_config={"quant_method": "fp8", "weight_block_size": [7, 13]}
    )
    assert_scores_match(onefold.score(model=model, dataset=dataset, **layout(2, tensor=2)), load_model(plain))

    onefold.sft(model=model, dataset=dataset, output_dir=tmp_path / "run", lr=0)
    onefold.export(load=tmp_path / "run", output_dir=tmp_path / "exported")
    for folder in (tmp_path / "run/final", tmp_path / "exported"):
        torch.testing.assert_close(weights_of(folder), weights, rtol=0, atol=0, check_dtype=False)
        assert not hasattr(load_model(folder).config, "quantization_config")
    edit_json(model / "config.json", quantization_config={"quant_method": "fp8", "weight_block_size": [8, 8]})
    with pytest.raises(onefold.RefusedError, match="_scale_inv, floating point of shape"):
        onefold.score(model=model, dataset=dataset)


@pytest.mark.parametrize(
    "change",
    [
        {"scoring_func": "softmax"},
        {"topk_method": "greedy"},
        {"moe_layer_freq": 2},
        {"n_group": 5},
        {"topk_group": 5},
        {"index_topk": 2048},
    ],
    ids=str,
)
def test_another_router_or_attention_is_refused_by_its_key(model_of, change, tmp_path):
    config = shutil.copy(model_of("deepseek_v3") / "config.json", tmp_path)
    edit_json(tmp_path / "config.json", **change)
    with pytest.raises(onefold.RefusedError, match=next(iter(change))):
        onefold.plan("sft", model=config)


@pytest.mark.parametrize("recompute", ["none", "full"])
def test_the_balancing_loss_follows_transformers(model_of, recompute, tmp_path):
    ids = ragged_rows([90])[0]["input_ids"]
    onefold.sft(
        model=model_of("qwen3_moe"),
        dataset=write_rows(tmp_path / "row.jsonl", [{"input_ids": ids}]),
        output_dir=tmp_path / "run",
        moe_aux_loss_coeff=30,
        recompute_granularity=recompute,
    )
    reference = load_model(model_of("qwen3_moe"))
    output = reference(torch.tensor([ids[:-1]]), output_router_logits=True)
    loss = torch.nn.functional.cross_entropy(output.logits[0], torch.tensor(ids[1:]))
    (loss + 30 * output.aux_loss).backward()
    norm = torch.nn.utils.clip_grad_norm_(reference.parameters(), 1)
    (step,) = metrics_of(tmp_path / "run")
    assert [step["train/loss"], step["train/moe_aux_loss"], step["train/grad_norm"]] == pytest.approx(
        [loss.item(), output.aux_loss.item(), norm.item()], rel=1e-4
    )


@pytest.mark.parametrize("batch", [1, 8])
def test_identical_routers_tie_alike_in_decode_and_prefill(batch, tmp_path):
    model = make_model(tmp_path / "model", "qwen3_moe", num_experts=7, num_experts_per_tok=1, hidden_size=50)
    weights = weights_of(model)
    for layer in (0, 2):
        router = weights[f"model.layers.{layer}.mlp.gate.weight"]
        router[4:] = router[:3]
    save_file(weights, model / "model.safetensors")
    samples = onefold.generate(
        model=model,
        prompt_data=write_rows(tmp_path / "prompt.jsonl", ragged_rows([5])),
        n_samples_per_prompt=batch,
        rollout_max_response_len=40,
        ignore_eos=True,
    )
    rows = [{"input_ids": sample["prompt_ids"] + sample["response_ids"]} for sample in samples]
    for sample, scores in zip(
        samples, onefold.score(model=model, dataset=write_rows(tmp_path / "rows.jsonl", rows)), strict=True
    ):
        assert sample["logprobs"] == pytest.approx(scores["logprobs"][-40:], abs=1e-4)


def test_a_checkpoint_in_mid_round_keeps_the_routes(grpo_options, model_of, tmp_path):
    options = grpo_options | {
        "model": model_of("qwen3_moe"),
        "global_batch_size": 6,
        "lr": 3e-2,
        "num_rollout": 1,
    }
    onefold.grpo(**options | {"output_dir": tmp_path / "free"})
    options |= {"use_rollout_routing_replay": True, "resume": True}
    onefold.grpo(**options | {"output_dir": tmp_path / "unbroken"})
    onefold.grpo(**options, exit_interval=1)
    onefold.grpo(**options)
    assert (
        final_bytes(options["output_dir"])
        == final_bytes(tmp_path / "unbroken")
        != final_bytes(tmp_path / "free")
    )


def test_the_end_token_of_a_nested_config_stops_an_answer(prompts, tmp_path):
    model = make_model(tmp_path / "model", "qwen3_5_text", multimodal=True)
    (model / "generation_config.json").unlink()
    options = {"model": model, "prompt_data": f"{prompts}#1", "rollout_max_response_len": 5}
    first = onefold.generate(**options)[0]["response_ids"][0]
    config = json.loads((model / "config.json").read_text())
    config["text_config"]["eos_token_id"] = first
    (model / "config.json").write_text(json.dumps(config))
    assert onefold.generate(**options)[0]["response_ids"] == [first]
