"""What `make bench` measures. Weights are random, since speed depends on the shapes alone."""

import random
import shutil
from dataclasses import dataclass, replace
from typing import Any, Literal

OURS = "Onefold"

SMOLLM2_135M = {
    "model_type": "llama",
    "num_hidden_layers": 30,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "vocab_size": 49152,
    "tie_word_embeddings": True,
}
QWEN3_600M = {
    "model_type": "qwen3",
    "num_hidden_layers": 28,
    "hidden_size": 1024,
    "intermediate_size": 3072,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "vocab_size": 151936,
    "tie_word_embeddings": True,
}

QWEN3_4B = QWEN3_600M | {
    "num_hidden_layers": 36,
    "hidden_size": 2560,
    "intermediate_size": 9728,
    "num_attention_heads": 32,
}
QWEN25_7B = {
    "model_type": "qwen2",
    "num_hidden_layers": 28,
    "hidden_size": 3584,
    "intermediate_size": 18944,
    "num_attention_heads": 28,
    "num_key_value_heads": 4,
    "vocab_size": 152064,
}
QWEN35_800M = {
    "model_type": "qwen3_5_text",
    "num_hidden_layers": 24,
    "full_attention_interval": 4,
    "hidden_size": 1024,
    "intermediate_size": 3584,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 16,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "vocab_size": 248320,
    "tie_word_embeddings": True,
}
FOUR_LAYERS_OF_QWEN35_35B = QWEN35_800M | {
    "model_type": "qwen3_5_moe_text",
    "num_hidden_layers": 4,
    "hidden_size": 2048,
    "num_attention_heads": 16,
    "linear_num_value_heads": 32,
    "num_experts": 256,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
    "tie_word_embeddings": False,
}

# Heads keep their sizes, which choose the kernels.
_MINIATURE = {
    "num_hidden_layers": 2,
    "full_attention_interval": 2,
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
    "num_experts": 16,
    "moe_intermediate_size": 64,
    "shared_expert_intermediate_size": 64,
    "vocab_size": 512,
}
SMALL_HYBRID = FOUR_LAYERS_OF_QWEN35_35B | {
    "hidden_size": 1024,
    "num_attention_heads": 8,
    "linear_num_value_heads": 16,
    "num_experts": 64,
    "vocab_size": 32000,
}

# Each side runs this many steps or rounds. The first is a warm-up, and the median of the rest counts.
REPEATS = {"sft": 4, "lora": 4, "generate": 2, "grpo": 2, "dpo": 3}


@dataclass(frozen=True)
class Workload:
    title: str
    job: Literal["sft", "lora", "generate", "grpo", "dpo"]
    device: Literal["cpu", "cuda"]
    config: dict[str, Any]
    rows: int
    length: int
    answers: int = 1
    new_tokens: int = 0
    # Of one forward pass, where the peer cannot hold a whole step.
    peer_rows: int | None = None

    @property
    def tokens(self) -> int:
        """Of one step or round: those trained in SFT, else the answers'."""
        return self.rows * self.answers * (self.new_tokens or self.length)

    def miniature(self) -> "Workload":
        """The same job, small enough for a device that is only emulated."""
        config = {name: _MINIATURE.get(name, value) for name, value in self.config.items()}
        answers, new_tokens = min(self.answers, 2), min(self.new_tokens, 4)
        return replace(self, config=config, rows=2, length=16, answers=answers, new_tokens=new_tokens)

    def token_rows(self) -> list[list[int]]:
        """Enough for every repeat."""
        rng = random.Random(0)
        vocabulary = range(1, self.config["vocab_size"])
        return [rng.choices(vocabulary, k=self.length) for _ in range(self.rows * REPEATS[self.job])]

    def pairs(self) -> list[dict[str, list[int]]]:
        rng = random.Random(1)
        vocabulary = range(1, self.config["vocab_size"])
        return [
            {"prompt": prompt}
            | {side: rng.choices(vocabulary, k=self.new_tokens) for side in ("chosen", "rejected")}
            for prompt in self.token_rows()
        ]


@dataclass
class Measurement:
    seconds: float  # of one step or round
    least_seconds: float = 0  # that the machine's ceilings allow; from our side only
    peak: int = 0  # in bytes; if 0, that of the measuring process


WORKLOADS = {
    "C1": Workload("Full SFT, 2 x 512", "sft", "cpu", SMOLLM2_135M, 2, 512),
    "C2": Workload("LoRA SFT, 2 x 512", "lora", "cpu", SMOLLM2_135M, 2, 512),
    "C3": Workload("Sampling, 4 x 128, 8 x 64 new", "generate", "cpu", SMOLLM2_135M, 4, 128, 8, 64),
    "C4": Workload("GRPO round of that shape", "grpo", "cpu", SMOLLM2_135M, 4, 128, 8, 64),
    "C6": Workload("Hybrid, full SFT, 1 x 2,048", "sft", "cpu", SMALL_HYBRID, 1, 2048),
    "C7": Workload("Hybrid, sampling as in C3", "generate", "cpu", SMALL_HYBRID, 4, 128, 8, 64),
    "C10": Workload("DPO, 8 pairs of 256 + 128", "dpo", "cpu", SMOLLM2_135M, 8, 256, 2, 128, peer_rows=2),
    "G1": Workload("Full SFT, Qwen3-0.6B, 8 x 2,048", "sft", "cuda", QWEN3_600M, 8, 2048),
    "G2": Workload("Full SFT, Qwen3-4B, 8 x 2,048", "sft", "cuda", QWEN3_4B, 8, 2048, peer_rows=2),
    "G3": Workload("LoRA SFT, Qwen2.5-7B, 8 x 2,048", "lora", "cuda", QWEN25_7B, 8, 2048, peer_rows=2),
    "G4": Workload("Full SFT, Qwen3.5-0.8B, 8 x 2,048", "sft", "cuda", QWEN35_800M, 8, 2048, peer_rows=2),
    "G4-MoE": Workload(
        "Full SFT, four layers of Qwen3.5-35B-A3B, 8 x 2,048",
        "sft",
        "cuda",
        FOUR_LAYERS_OF_QWEN35_35B,
        8,
        2048,
        peer_rows=2,
    ),
    "G5": Workload("Sampling, 32 x 256, 8 x 1,024 new", "generate", "cuda", QWEN3_600M, 32, 256, 8, 1024),
    "G6": Workload("GRPO round of that shape", "grpo", "cuda", QWEN3_600M, 32, 256, 8, 1024),
}


def peers_of(workload: Workload) -> list[str]:
    if workload.job == "dpo":
        return ["TRL `DPOTrainer`"]
    if workload.job != "generate":
        return [{"sft": "transformers", "lora": "transformers + PEFT", "grpo": "TRL"}[workload.job]]
    # generate_batch takes no DeltaNet layers, and our GGUF files are Llama's.
    if "full_attention_interval" in workload.config:
        return ["transformers `generate`"]
    peers = ["transformers `generate`", "transformers `generate_batch`"]
    if workload.device == "cpu" and shutil.which("llama-batched-bench"):
        peers.append("llama.cpp")
    return peers


def varied_reward(completion_ids: list[list[int]], completions: list[Any], **_: Any) -> list[float]:
    """Differs within every group, so that neither side has an answer it could skip."""
    return [sum(ids) % 101 / 100 for ids in completion_ids]
