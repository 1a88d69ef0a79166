"""Tiny models made by transformers, with nothing left at a convenient value, and ways to run the product."""

import json
import random
import subprocess
import sys
import time
from pathlib import Path

import pytest
import tokenizers
import torch
import transformers
import trl
from safetensors.torch import load_file

TEMPLATES = Path(trl.__file__).parent / "chat_templates"
DATA = Path(__file__).resolve().parents[3] / "shared" / "data"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
COMMAND = [sys.executable, "-m", "onefold"]
VOCABULARY = 320  # more rows than the tokenizer has tokens

SPECIAL_TOKENS = [
    "<|endoftext|>",
    "<|im_start|>",
    "<|im_end|>",
    "<|begin_of_text|>",
    "<|start_header_id|>",
    "<|end_header_id|>",
    "<|eot_id|>",
]
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 5000.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
HYBRID = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "num_attention_heads": 8,
    "head_dim": 16,
    "linear_num_key_heads": 4,
    "linear_num_value_heads": 8,
    "linear_key_head_dim": 6,
    "linear_value_head_dim": 10,
}
EXPERTS = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 20}
# Two of four groups are kept, and the first layer is dense.
SIGMOID = {
    "num_hidden_layers": 3,
    "n_routed_experts": 12,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 20,
}
SIGMOID |= {"n_group": 4, "topk_group": 2, "routed_scaling_factor": 1.7, "first_k_dense_replace": 1}
LATENT = SIGMOID | {
    "num_key_value_heads": 6,
    "kv_lora_rank": 22,
    "qk_rope_head_dim": 8,
    "qk_nope_head_dim": 10,
}
YARN = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 8.0, "original_max_position_embeddings": 256}
FAMILIES = {
    "llama": ("llama3_1", {"attention_bias": True, "mlp_bias": True, "rope_parameters": LLAMA3_ROPE}),
    "qwen2": ("qwen2_5", {"tie_word_embeddings": True}),
    "qwen3": ("qwen3", {"head_dim": 16, "rope_parameters": {"rope_type": "default", "rope_theta": 1e6}}),
    "qwen3_moe": ("qwen3", EXPERTS | {"head_dim": 16, "num_hidden_layers": 3, "mlp_only_layers": [1]}),
    "qwen3_5_text": ("qwen3_5_think", HYBRID | {"tie_word_embeddings": True}),
    "qwen3_5_moe_text": ("qwen3_5_nothink", HYBRID | EXPERTS | {"shared_expert_intermediate_size": 28}),
    "qwen3_next": (
        "qwen3",
        HYBRID
        | EXPERTS
        | {"shared_expert_intermediate_size": 28, "mlp_only_layers": [2], "norm_topk_prob": False},
    ),
    "glm4_moe": (
        "glm4moe",
        SIGMOID | {"head_dim": 16, "attention_bias": True, "use_qk_norm": True, "n_shared_experts": 2},
    ),
    "glm4_moe_lite": (
        "glm4_7",
        LATENT | {"q_lora_rank": None, "v_head_dim": 24, "n_group": 1, "topk_group": 1},
    ),
    "deepseek_v3": (
        "deepseekv3",
        LATENT
        | {
            "q_lora_rank": 14,
            "v_head_dim": 12,
            "attention_bias": True,
            "rope_parameters": YARN | {"mscale": 0.7, "mscale_all_dim": 1.2},
        },
    ),
    "mistral": ("mistral", {"head_dim": 16, "sliding_window": 37}),
}
GLM_ROLES = ["<|user|>", "<|observation|>", "<|assistant|>", "<|system|>"]


def make_tokenizer(template, adds_bos):
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    merges = [
        ("a", "b"),
        ("Ċ", "Ċ"),
        ("t", "h"),
        ("th", "e"),
        ("Ġ", "the"),
        ("i", "n"),
        ("e", "r"),
        ("s", "t"),
    ]
    vocabulary = {piece: index for index, piece in enumerate(alphabet + ["".join(pair) for pair in merges])}
    core = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges))
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    core.add_special_tokens(SPECIAL_TOKENS)
    core.add_tokens(["<think>", "</think>"])
    if template.startswith("glm"):
        core.add_special_tokens(GLM_ROLES)
    bos = "<|begin_of_text|>"
    if adds_bos:
        core.post_processor = tokenizers.processors.TemplateProcessing(
            single=f"{bos} $A", special_tokens=[(bos, core.token_to_id(bos))]
        )
    end = "<|eot_id|>" if template.startswith("llama") else "<|im_end|>"
    if template.startswith("glm"):
        end = "<|endoftext|>"
    if template.startswith("deepseek"):
        end = "<\uff5cend▁of▁sentence\uff5c>"
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core,
        bos_token=bos if adds_bos else None,
        eos_token=end,
        pad_token=end,
        chat_template=(TEMPLATES / f"{template}.jinja").read_text(),
    )


def make_model(folder, family, multimodal=False, seed=0, **changes):
    template, settings = FAMILIES[family]
    tokenizer = make_tokenizer(template, adds_bos=family in ("llama", "mistral", "deepseek_v3"))
    shape = {
        "vocab_size": VOCABULARY,
        "hidden_size": 48,
        "intermediate_size": 88,
        "num_hidden_layers": 2,
        "num_attention_heads": 6,
        "num_key_value_heads": 2,
        "max_position_embeddings": 2048,
        "rms_norm_eps": 1e-3,
        "bos_token_id": None,
        "eos_token_id": tokenizer.convert_tokens_to_ids("<|endoftext|>"),
    }
    config = transformers.AutoConfig.for_model(family, **shape | settings | changes)
    if multimodal:
        vision = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 2, "out_hidden_size": 48}
        config = transformers.AutoConfig.for_model(
            family.removesuffix("_text"),
            text_config=config.to_dict(),
            vision_config=vision | {"num_position_embeddings": 4, "patch_size": 2},
            tie_word_embeddings=config.tie_word_embeddings,
        )
    model = randomize(model_class(config).from_config(config), seed)
    model.save_pretrained(folder, max_shard_size="100KB" if family == "llama" else "1GB")
    tokenizer.save_pretrained(folder)
    return folder


def randomize(model, seed):
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in model.named_parameters():
        # Decays from slow to fast, so that a state outlives a chunk.
        mean, deviation = (-3.0, 2.0) if "A_log" in name else (float(parameter.data.eq(1).all()), 0.15)
        parameter.data.normal_(mean, deviation, generator=generator)
    for name, buffer in model.named_buffers():
        if name.endswith("e_score_correction_bias"):
            buffer.normal_(0, 0.2, generator=generator)
    return model


def model_class(config):
    is_multimodal = hasattr(config, "vision_config")
    return transformers.AutoModelForImageTextToText if is_multimodal else transformers.AutoModelForCausalLM


def load_model(folder, dtype=torch.float32):
    return model_class(transformers.AutoConfig.from_pretrained(folder)).from_pretrained(folder, dtype=dtype)


def load_tokenizer(folder):
    return transformers.PreTrainedTokenizerFast.from_pretrained(folder)


def all_logprobs(model, ids, temperature=1.0):
    """[len(ids) - 1, vocabulary]"""
    return (model(torch.tensor([ids], device=model.device)).logits[0, :-1].float() / temperature).log_softmax(
        -1
    )


def token_logprobs(model, ids, temperature=1.0):
    return all_logprobs(model, ids, temperature).cpu().gather(1, torch.tensor(ids[1:])[:, None])[:, 0]


def assert_scores_match(rows, model):
    assert rows
    with torch.no_grad():
        for row in rows:
            assert row["logprobs"] == pytest.approx(
                token_logprobs(model, row["input_ids"]).tolist(), abs=1e-4
            )


def ragged_rows(lengths, seed=0):
    """Ready token ids, of which a random part is trained."""
    rng = random.Random(seed)
    rows = []
    for length in lengths:
        ids = [rng.randrange(VOCABULARY) for _ in range(length)]
        share = rng.choice([0.1, 0.9])
        labels = [token if rng.random() < share else -100 for token in ids[:-1]] + ids[-1:]
        rows.append({"input_ids": ids, "labels": labels})
    return rows


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def read_rows(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def metrics_of(run):
    """Without timings, which differ from run to run."""
    rows = read_rows(run / "metrics.jsonl")
    return [{name: value for name, value in row.items() if not name.startswith("perf/")} for row in rows]


def rollouts_of(run, number):
    return read_rows(run / "rollouts" / f"round-{number:06}.jsonl")


def weights_of(folder):
    return {name: tensor for path in folder.glob("*.safetensors") for name, tensor in load_file(path).items()}


def final_bytes(run):
    (path,) = (run / "final").glob("*.safetensors")
    return path.read_bytes()


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def as_arguments(command, **options):
    return [*COMMAND, command, *(f"--{name}={value}" for name, value in options.items())]


def run_cli(*arguments, **settings):
    return subprocess.run(
        [*COMMAND, *map(str, arguments)], capture_output=True, text=True, timeout=300, **settings
    )


def wait_until(condition, interval=0.0005):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(interval)


def steps_recorded(run):
    path = run / "metrics.jsonl"
    return path.read_bytes().count(b"\n") if path.exists() else 0


def assert_same_training(run, expected):
    """Within rounding, in every metric that is not a timing."""
    for ours, theirs in zip(metrics_of(run), metrics_of(expected), strict=True):
        assert {name: ours[name] for name in theirs} == pytest.approx(theirs, rel=1e-4, abs=1e-5)


def layout(ranks, tensor=1, pipeline=1, expert=1, context=1):
    return {
        "nproc_per_node": ranks,
        "tensor_model_parallel_size": tensor,
        "pipeline_model_parallel_size": pipeline,
        "expert_model_parallel_size": expert,
        "context_parallel_size": context,
        "sequence_parallel": tensor > 1,
    }


def assert_resumes_exactly(train, options, stop):
    """Against the whole run that is in the options' folder."""
    whole = options["output_dir"]
    broken = options | {"output_dir": whole.with_name(f"{whole.name}-resumed")}
    assert train(**broken, exit_interval=stop)["step"] == stop
    train(**broken, resume=True)
    assert metrics_of(broken["output_dir"]) == metrics_of(whole)
    assert final_bytes(broken["output_dir"]) == final_bytes(whole)


def assert_same_samples(run, expected, rounds):
    for number in range(1, rounds + 1):
        for ours, theirs in zip(rollouts_of(run, number), rollouts_of(expected, number), strict=True):
            assert ours.pop("logprobs") == pytest.approx(theirs.pop("logprobs"), abs=1e-4)
            assert ours.pop("cutoffs", []) == pytest.approx(theirs.pop("cutoffs", []), abs=1e-4)
            assert ours == theirs
