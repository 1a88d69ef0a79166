"""A key of a config, an adapter or a tokenizer that could change the result is honoured or refused."""

import dataclasses
import json
import shutil

import peft
import pytest
import tokenizers
import torch
import transformers

import onefold
from helpers import FAMILIES, assert_scores_match, edit_json, load_model, ragged_rows

ROWS = ragged_rows([19])
# They describe the files, or how transformers returns and pads things, or are for training its way.
DESCRIPTIVE = {"architectures", "transformers_version", "return_dict", "use_cache", "chunk_size_feed_forward"}
DESCRIPTIVE |= {"output_attentions", "output_hidden_states", "is_encoder_decoder", "output_router_logits"}
# Keys that transformers reads though its config classes do not list them.
FURTHER = [
    {"is_causal": False},
    {"rope_scaling": {"rope_type": "linear", "factor": 3.0}},
    {"rope_scaling": {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}},
    {"rope_parameters": {"rope_type": "default", "rope_theta": 50.0, "partial_rotary_factor": 0.5}},
    {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 0, "layer_types": None},
    {"sliding_window": 4},
    {"hidden_act": "gelu"},
    {"attention_dropout": 0.1},
]


def other_values(config):
    for key, value in config.items():
        if key not in DESCRIPTIVE and isinstance(value, bool | int | float):
            yield {key: not value if isinstance(value, bool) else 2 * value or 1}


@pytest.mark.parametrize("family", [name for name in FAMILIES if name != "qwen3_5_text"])
def test_each_key_of_a_models_config(model_of, family, tmp_path):
    folder = shutil.copytree(model_of(family), tmp_path / "model")
    original = (folder / "config.json").read_text()
    honoured = 0
    for change in [*other_values(transformers.AutoConfig.from_pretrained(folder).to_dict()), *FURTHER]:
        (folder / "config.json").write_text(json.dumps(json.loads(original) | change))
        try:
            rows = onefold.score(model=folder, dataset=ROWS)
        except onefold.RefusedError:
            continue
        print(change)
        assert_scores_match(rows, load_model(folder))
        honoured += 1
    assert honoured > 3


def test_each_key_of_an_adapters_config(model, tmp_path):
    config = peft.LoraConfig(r=3, lora_alpha=5, target_modules=["q_proj", "up_proj"], init_lora_weights=False)
    peft.get_peft_model(load_model(model), config).save_pretrained(tmp_path / "adapter")
    path = tmp_path / "adapter/adapter_config.json"
    original = json.loads(path.read_text())
    # The tensors say which modules are adapted, and these are read only with a feature that is refused.
    idle = {
        "target_modules",
        "exclude_modules",
        "layers_to_transform",
        "layers_pattern",
        "bias",
        "eva_config",
    }
    idle |= {
        "task_type",
        "auto_mapping",
        "peft_version",
        "base_model_name_or_path",
        "revision",
        "runtime_config",
    }
    idle |= {"inference_mode", "megatron_core", "qalora_group_size", "ensure_weight_tying"}
    honoured = [{"lora_alpha": 9}, {"use_rslora": True}, {"lora_dropout": 0.5}]
    honoured += [{"init_lora_weights": start} for start in (True, "gaussian")]
    known = idle | {key for change in honoured for key in change} | {"r"}
    names = {field.name for field in dataclasses.fields(peft.LoraConfig)} | {"of_a_later_release"}
    refused = [{name: True} for name in names - known]
    refused += [
        {"init_lora_weights": start} for start in ("pissa", "pissa_niter_4", "olora", "corda", "loftq")
    ]
    for change in refused:
        path.write_text(json.dumps(original | change))
        with pytest.raises(onefold.RefusedError, match=next(iter(change))):
            onefold.score(model=model, adapter=path.parent, dataset=ROWS)
    for change in honoured:
        path.write_text(json.dumps(original | change))
        rows = onefold.score(model=model, adapter=path.parent, dataset=ROWS)
        assert_scores_match(rows, peft.PeftModel.from_pretrained(load_model(model), path.parent))


TEXT = "the <new> x<other><image> <|im_start|>a <think> the"


def listed(content, **properties):
    return {"content": content, "normalized": False, "special": False} | properties


def assert_ids_are_those_of_transformers(folder):
    (row,) = onefold.generate(
        model=folder, prompt_data=[{"prompt": TEXT}], apply_chat_template=False, rollout_max_response_len=1
    )
    assert row["prompt_ids"] == transformers.AutoTokenizer.from_pretrained(folder).encode(TEXT)
    return row["prompt_ids"]


@pytest.mark.parametrize(
    "files",
    [
        {"tokenizer_config": {"added_tokens_decoder": {"274": listed("<other>"), "273": listed("<new>")}}},
        {"tokenizer_config": {"added_tokens_decoder": {"273": listed("<new>", lstrip=True, special=True)}}},
        {"tokenizer_config": {"added_tokens_decoder": {"271": listed("<think>", rstrip=True)}}},
        {"tokenizer_config": {"additional_special_tokens": ["<other>"], "unk_token": "<new>"}},
        {"tokenizer_config": {"extra_special_tokens": {"image_token": "<image>"}, "sep_token": "<new>"}},
        {"tokenizer_config": {"extra_special_tokens": ["<new>", "<image>"]}},
        {"tokenizer_config": {"split_special_tokens": True}},
        {"special_tokens_map": {"unk_token": {"content": "<new>", "rstrip": True}}},
        {"added_tokens": {"<other>": 274, "<new>": 273}},
    ],
    ids=str,
)
def test_tokens_that_stand_outside_tokenizer_json(own_model, model, files):
    for name, keys in files.items():
        path = own_model / f"{name}.json"
        path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | keys))
    assert assert_ids_are_those_of_transformers(own_model) != assert_ids_are_those_of_transformers(model)


@pytest.mark.parametrize(("family", "stated"), [("llama", False), ("qwen3", True)])
def test_add_bos_token_yields_to_tokenizer_json_and_says_so(model_of, family, stated, tmp_path, capfd):
    folder = shutil.copytree(model_of(family), tmp_path / "model")
    edit_json(folder / "tokenizer_config.json", add_bos_token=stated, bos_token="<|begin_of_text|>")
    assert_ids_are_those_of_transformers(folder)
    assert '"add_bos_token"' in capfd.readouterr().err


@pytest.mark.parametrize("keys", [{"legacy": True}, {"legacy": False}, {"add_prefix_space": False}], ids=str)
@pytest.mark.parametrize("family", ["llama", "mistral"])
def test_the_spaces_of_a_sentencepiece_tokenizer(model_of, family, keys, tmp_path):
    folder = shutil.copytree(model_of(family), tmp_path / "model")
    pieces = ["<unk>", "<s>", "</s>", *sorted(set(TEXT + "▁")), "▁a"]
    core = tokenizers.Tokenizer(
        tokenizers.models.BPE({piece: i for i, piece in enumerate(pieces)}, [("▁", "a")])
    )
    normalizers = tokenizers.normalizers
    core.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    core.add_special_tokens(["<unk>", "<s>", "</s>", "<|im_start|>"])
    core.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "LlamaTokenizer"} | keys))
    assert_ids_are_those_of_transformers(folder)


@pytest.mark.parametrize("key", ["add_prefix_space", "fix_mistral_regex"])
def test_a_key_that_would_rebuild_the_tokenizer_is_refused(own_model, key):
    edit_json(own_model / "tokenizer_config.json", **{key: True})
    with pytest.raises(onefold.RefusedError, match=key):
        onefold.inspect(model=own_model, dataset=[{"text": "a"}])


@pytest.mark.parametrize("has_generation_config", [True, False])
def test_a_base_model_that_is_tuned_on_chat_stops_in_transformers(
    own_model, tmp_path, has_generation_config, capfd
):
    edit_json(own_model / "tokenizer_config.json", eos_token="<|endoftext|>")
    if not has_generation_config:
        (own_model / "generation_config.json").unlink()
    job = {
        "model": own_model,
        "dataset": [{"prompt": "ping", "completion": "pong"}],
        "enable_thinking": False,
    }
    onefold.sft(**job, train_iters=25, lr=1e-2, output_dir=tmp_path / "full")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "full/final")
    prompt = tokenizer.apply_chat_template(
        [{"role": "user", "content": "ping"}], add_generation_prompt=True, enable_thinking=False
    )["input_ids"]
    answer = load_model(tmp_path / "full/final").generate(torch.tensor([prompt]), max_new_tokens=20)
    assert tokenizer.decode(answer[0, len(prompt) :]) == "pong<|im_end|>"

    onefold.sft(**job, train_type="lora", output_dir=tmp_path / "lora")
    assert "the base model does not stop" in capfd.readouterr().err
    onefold.export(load=tmp_path / "full", output_dir=tmp_path / "a")
    onefold.export(load=tmp_path / "lora", merge_lora=True, output_dir=tmp_path / "b")
    onefold.export(model=own_model, adapter=tmp_path / "lora/final", output_dir=tmp_path / "c")
    for name in ("a", "b", "c", "lora/final"):
        ends = transformers.GenerationConfig.from_pretrained(tmp_path / name).eos_token_id
        assert tokenizer.convert_ids_to_tokens(ends) == ["<|endoftext|>", "<|im_end|>"]
