"""What `make bench` measures. Weights are random, since speed depends on the shapes alone."""

import random
from dataclasses import dataclass
from typing import Any, Literal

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

# Each side runs this many steps or rounds. The first is a warm-up, and the median of the rest counts.
REPEATS = {"sft": 4, "lora": 4, "generate": 2, "grpo": 2}


@dataclass(frozen=True)
class Workload:
    title: str
    job: Literal["sft", "lora", "generate", "grpo"]
    device: Literal["cpu", "cuda"]
    config: dict[str, Any]
    rows: int
    length: int
    answers: int = 1
    new_tokens: int = 0

    @property
    def tokens(self) -> int:
        """Of one step or round: those trained in SFT, else those sampled."""
        return self.rows * self.answers * (self.new_tokens or self.length)

    def token_rows(self) -> list[list[int]]:
        """Enough for every repeat."""
        rng = random.Random(0)
        words = range(1, self.config["vocab_size"])
        return [rng.choices(words, k=self.length) for _ in range(self.rows * REPEATS[self.job])]


WORKLOADS = {
    "C1": Workload("Full SFT, 2 x 512", "sft", "cpu", SMOLLM2_135M, 2, 512),
    "C2": Workload("LoRA SFT, 2 x 512", "lora", "cpu", SMOLLM2_135M, 2, 512),
    "C3": Workload("Sampling, 4 x 128, 8 x 64 new", "generate", "cpu", SMOLLM2_135M, 4, 128, 8, 64),
    "C4": Workload("GRPO round of that shape", "grpo", "cpu", SMOLLM2_135M, 4, 128, 8, 64),
    "G1": Workload("Full SFT, 8 x 2,048", "sft", "cuda", QWEN3_600M, 8, 2048),
    "G5": Workload("Sampling, 32 x 256, 8 x 1,024 new", "generate", "cuda", QWEN3_600M, 32, 256, 8, 1024),
}


def varied_reward(completion_ids: list[list[int]], completions: list[Any], **_: Any) -> list[float]:
    """Differs within every group, so that neither side has an answer it could skip."""
    return [sum(ids) % 101 / 100 for ids in completion_ids]
