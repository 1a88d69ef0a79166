"""How far a DeltaNet state kept in bf16 moves the log-probs of a long answer, beside bf16's other rounding.

It runs transformers' Qwen3.5 token by token, on random weights with heads of the published size.
"""

import copy
import math
from typing import Any
from unittest import mock

import torch
import transformers
from transformers.models.qwen3_5 import modeling_qwen3_5

TOKENS = 8192
CONFIG = {
    "num_hidden_layers": 4,
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "linear_num_key_heads": 4,
    "linear_num_value_heads": 4,
    "vocab_size": 2048,
    "initializer_range": 0.06,
}


def logprobs(model: Any, tokens: torch.Tensor, state_dtype: torch.dtype) -> torch.Tensor:
    def recur(query: Any, key: Any, value: Any, g: Any, beta: Any, **_: Any) -> tuple[Any, None]:
        q, k = (torch.nn.functional.normalize(x[0].float(), dim=2) for x in (query, key))
        state = torch.zeros(value.shape[2], value.shape[3], key.shape[3])
        outputs = []
        for t in range(TOKENS):
            state = state * g[0, t].exp()[:, None, None]
            correction = (value[0, t, :, :, None] - state @ k[t, :, :, None]) * beta[0, t, :, None, None]
            state = state.addcmul(correction, k[t, :, None, :])
            outputs.append(state @ q[t, :, :, None] / math.sqrt(key.shape[3]))
            state = state.to(state_dtype).float()
        return torch.stack(outputs)[None, ..., 0].to(value.dtype), None

    with mock.patch.object(modeling_qwen3_5, "torch_chunk_gated_delta_rule", recur):
        logits = model(tokens[None, :-1], use_cache=False).logits[0].float()
    return logits.log_softmax(1).gather(1, tokens[1:, None])[:, 0]


def main() -> None:
    torch.set_grad_enabled(False)
    print("| A state halves in | Gap with fp32 states | With bf16 states | From those alone |")
    print("|---" * 4 + "|")
    for half_life in (10, 100, 1000, 10000):
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model("qwen3_5_text", **CONFIG)
        exact = transformers.AutoModelForCausalLM.from_config(config)
        for name, parameter in exact.named_parameters():
            if name.endswith("A_log"):
                parameter.fill_(math.log(math.log(2) / half_life))
        rounded = copy.deepcopy(exact).bfloat16()
        exact = copy.deepcopy(rounded).float()
        tokens = torch.randint(config.vocab_size, (TOKENS + 1,))
        truth = logprobs(exact, tokens, torch.float32)
        runs = ((rounded, torch.float32), (rounded, torch.bfloat16), (exact, torch.bfloat16))
        gaps = [(logprobs(model, tokens, dtype) - truth)[-1024:].abs().mean() for model, dtype in runs]
        print(f"| {half_life:,} tokens | " + " | ".join(f"{gap:.4f}" for gap in gaps) + " |", flush=True)


if __name__ == "__main__":
    main()
