"""Times llama.cpp on a sampling workload of a Llama shape, in fp32. It only decodes, and draws no tokens."""

import json
import re
import resource
import subprocess
from pathlib import Path
from typing import Any

import gguf
import numpy
import torch

from workloads import Measurement, Workload

PROGRAM = "llama-batched-bench"


def version() -> str:
    printed = subprocess.run([PROGRAM, "--version"], capture_output=True, text=True, timeout=60)
    return "llama.cpp " + str(re.findall(r"version: .*\((\w+)\)", printed.stdout + printed.stderr)[0])


def measure(workload: Workload, folder: Path) -> Measurement:
    write_model(workload.config, folder / "model.gguf")
    sequences = workload.rows * workload.answers
    context = sequences * (workload.length + workload.new_tokens)

    def run(*options: object) -> Any:
        common = [
            "-m",
            folder / "model.gguf",
            "-t",
            torch.get_num_threads(),
            "-c",
            context,
            "-npp",
            workload.length,
        ]
        arguments = [PROGRAM, *common, "-ctk", "f32", "-ctv", "f32", "--output-format", "jsonl", *options]
        printed = subprocess.run(
            list(map(str, arguments)), capture_output=True, text=True, timeout=3600, check=True
        )
        return json.loads(re.findall(r"\{.*t_tg.*\}", printed.stdout + printed.stderr)[-1])

    # It can share one prompt among all answers, but not each of several among its own.
    prefill = run("-npl", workload.rows, "-ntg", 1)["t_pp"]
    decoding = min(
        run("-npl", sequences, "-ntg", workload.new_tokens - 1, "-pps", "-fa", flash)["t_tg"]
        for flash in ("on", "off")
    )
    return Measurement(prefill + decoding, peak=resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024)


def write_model(config: dict[str, Any], path: Path) -> None:
    hidden, inner, heads = config["hidden_size"], config["intermediate_size"], config["num_attention_heads"]
    keys = hidden // heads * config["num_key_value_heads"]
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(8192)
    writer.add_embedding_length(hidden)
    writer.add_feed_forward_length(inner)
    writer.add_head_count(heads)
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_vocab_size(config["vocab_size"])
    # Its server needs a text for each token.
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    writer.add_tokenizer_model("llama")
    writer.add_token_list(pieces + [f"w{index}" for index in range(len(pieces), config["vocab_size"])])
    layer = {
        "attn_norm": [hidden],
        "attn_q": [hidden, hidden],
        "attn_k": [keys, hidden],
        "attn_v": [keys, hidden],
        "attn_output": [hidden, hidden],
        "ffn_norm": [hidden],
        "ffn_gate": [inner, hidden],
        "ffn_up": [inner, hidden],
        "ffn_down": [hidden, inner],
    }
    shapes = {"token_embd": [config["vocab_size"], hidden], "output_norm": [hidden]}
    for index in range(config["num_hidden_layers"]):
        shapes |= {f"blk.{index}.{name}": shape for name, shape in layer.items()}
    random = numpy.random.default_rng(0)
    for name, shape in shapes.items():
        values = random.standard_normal(shape, numpy.float32) * 0.02 + (len(shape) == 1)
        writer.add_tensor(f"{name}.weight", values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
