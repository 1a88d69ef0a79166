"""The models and layouts of the ledger, and the bytes that a step of each has to move."""

from dataclasses import dataclass

from shapes import SHAPES

SEQUENCES = 256  # of an engine
LENGTH = 2048
_BF16, _FP32 = 2, 4
# The family's defaults.
_HYBRID = {
    "head_dim": 256,
    "full_attention_interval": 4,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_conv_kernel_dim": 4,
}


def _channels(config):
    keys = config["linear_num_key_heads"] * config["linear_key_head_dim"]
    return 2 * keys + config["linear_num_value_heads"] * config["linear_value_head_dim"]


@dataclass(frozen=True)
class Case:
    model: str
    tensor: int = 1
    experts: int = 1

    def __str__(self):
        axes = [f"{name} {size}" for name, size in (("TP", self.tensor), ("EP", self.experts)) if size > 1]
        return ", ".join([self.model, *axes])

    @property
    def ranks(self):
        return max(self.tensor, self.experts)

    @property
    def rows(self):
        """The sequences of one tensor group."""
        return SEQUENCES * self.tensor // self.ranks

    @property
    def is_hybrid(self):
        return "num_experts" in SHAPES[self.model]

    @property
    def branches(self):
        """Of the few layers that run. The model repeats them."""
        if self.is_hybrid:
            return ["delta", "experts"] * 3 + ["attention", "experts"]
        return ["attention", "feed_forward"] * 2

    @property
    def repeats(self):
        return SHAPES[self.model]["num_hidden_layers"] * 2 // len(self.branches)

    @property
    def config(self):
        layers = {"num_hidden_layers": len(self.branches) // 2}
        return SHAPES[self.model] | (_HYBRID if self.is_hybrid else {}) | layers

    def floor(self):
        """Of one rank and all layers: weights and KV read, and recurrent state read and written, once."""
        head = _BF16 * self.config["vocab_size"] * self.config["hidden_size"] / self.tensor
        return head + self.repeats * sum(getattr(self, f"_{branch}")(self.config) for branch in self.branches)

    def window_bytes(self):
        """Of the convolution of one layer, on one rank."""
        taps = self.config["linear_conv_kernel_dim"] - 1
        return _BF16 * self.rows * taps * _channels(self.config) // self.tensor

    def least_cache_bytes(self):
        """Of one layer's keys, or of its recurrent states even in bf16, on one rank."""
        return self.rows * (1 << 20) // self.tensor

    def _attention(self, config):
        queries = config["num_attention_heads"] * config["head_dim"]
        keys_and_values = 2 * config["num_key_value_heads"] * config["head_dim"]
        weights = config["hidden_size"] * (queries * (3 if self.is_hybrid else 2) + keys_and_values)
        return _BF16 * (weights + self.rows * LENGTH * keys_and_values) / self.tensor

    def _feed_forward(self, config):
        return _BF16 * 3 * config["hidden_size"] * config["intermediate_size"] / self.tensor

    def _delta(self, config):
        heads = config["linear_num_value_heads"]
        values = heads * config["linear_value_head_dim"]
        weights = config["hidden_size"] * (_channels(config) + 2 * values + 2 * heads)
        state = _FP32 * values * config["linear_key_head_dim"]
        return (_BF16 * weights + 2 * self.rows * state) / self.tensor + 2 * self.window_bytes()

    def _experts(self, config):
        """At this many sequences all but one expert in 3,000 are chosen."""
        routed = 3 * config["num_experts"] * config["moe_intermediate_size"] / self.experts
        shared = 3 * config["shared_expert_intermediate_size"] / self.tensor
        return _BF16 * config["hidden_size"] * (routed + shared + config["num_experts"])


CASES = [
    Case("Qwen3-0.6B"),
    Case("Qwen3-0.6B", tensor=2),
    Case("Qwen3.5-35B-A3B"),
    Case("Qwen3.5-35B-A3B", tensor=2, experts=2),
    Case("Qwen3.5-35B-A3B", tensor=2, experts=4),
]
