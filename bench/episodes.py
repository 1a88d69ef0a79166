"""C8: a GRPO round of tool calls, against TRL, on a random model that counts the tokens of its turns."""

import ctypes
import json
import tempfile
import time
from pathlib import Path
from typing import Any

import tokenizers
import torch

import onefold
from workloads import SMOLLM2_135M, varied_reward

PROMPTS, ANSWERS, TURNS = 4, 8, 6
PROMPT_TOKENS, TURN_TOKENS, TOOL_TOKENS = 128, 32, 64
RESPONSE_TOKENS = TURNS * TURN_TOKENS + (TURNS - 1) * TOOL_TOKENS
_CALL = '<tool_call>\n{"name": "look", "arguments": {}}\n</tool_call>'
# With the template's own tokens, these make the lengths above.
_RESULT = "r" * 11
_QUESTION_LETTERS = 105
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


def look() -> str:
    """Looks around."""
    return _RESULT


def _write_model(folder: Path) -> None:
    import transformers
    import trl

    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    words = [f"w{index}" for index in range(SMOLLM2_135M["vocab_size"] - len(alphabet) - 4)]  # type: ignore[operator]
    core = tokenizers.Tokenizer(
        tokenizers.models.BPE({word: at for at, word in enumerate(alphabet + words)}, [])
    )
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    core.add_special_tokens(["<|im_start|>", "<|im_end|>"])
    template = (Path(trl.__file__).parent / "chat_templates/qwen2_5.jinja").read_text()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token="<|im_end|>", pad_token="<|im_end|>", chat_template=template
    )
    # The system prompt is one token, since in bytes it would outweigh the episode.
    system = tokenizer.apply_chat_template(_rows()[0]["prompt"], tools=[look], tokenize=False).split("<|im_")[
        1
    ]
    tokenizer.add_tokens([system.removeprefix("start|>"), _CALL])

    config = SMOLLM2_135M | {"tie_word_embeddings": False, "eos_token_id": tokenizer.eos_token_id}
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**config))
    # A token's place in a turn: words up to the last two, which are the call and the end.
    place = torch.zeros(len(tokenizer), dtype=torch.long)
    place[len(alphabet) : -4] = 1 + torch.arange(len(words)) % (TURN_TOKENS - 2)
    place[[tokenizer.convert_tokens_to_ids(_CALL), tokenizer.eos_token_id]] = (
        torch.tensor([-1, 0]) + TURN_TOKENS
    )
    places = torch.nn.functional.one_hot(place).float()
    model.get_input_embeddings().weight.data[:, : TURN_TOKENS + 1] = 100 * places
    model.get_output_embeddings().weight.data[:, :TURN_TOKENS] = 2 * places[:, 1:]
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def _rows() -> list[dict[str, Any]]:
    return [{"prompt": [{"role": "user", "content": str(row) * _QUESTION_LETTERS}]} for row in range(PROMPTS)]


def _ours(folder: Path) -> tuple[float, float, int]:
    """Seconds of sampling and of the round, and the tokens that were prefilled more than once."""
    run = folder / "run"
    step = onefold.grpo(
        model=folder,
        prompt_data=_rows(),
        tools=look,
        reward=varied_reward,
        max_turns=TURNS,
        rollout_batch_size=PROMPTS,
        n_samples_per_prompt=ANSWERS,
        rollout_max_response_len=RESPONSE_TOKENS,
        output_dir=run,
        no_save_optim=True,
    )["metrics"]
    for line in map(json.loads, (run / "rollouts/round-000001.jsonl").read_text().splitlines()):
        lengths = (len(line["prompt_ids"]), len(line["response_ids"]), sum(line["loss_mask"]))
        assert lengths == (PROMPT_TOKENS, RESPONSE_TOKENS, TURNS * TURN_TOKENS), lengths
    contexts = (
        PROMPTS * ANSWERS * sum(PROMPT_TOKENS + turn * (TURN_TOKENS + TOOL_TOKENS) for turn in range(TURNS))
    )
    # A turn's last token is computed with the observation that follows it.
    needed = PROMPTS * (PROMPT_TOKENS + ANSWERS * (TURNS - 1) * (1 + TOOL_TOKENS))
    prefilled = round(contexts * (1 - step["rollout/cached_token_ratio"]))
    return step["perf/rollout_time"], step["perf/step_time"], prefilled - needed


def _trls(folder: Path) -> tuple[float, float]:
    import datasets
    import transformers
    import trl

    config = trl.GRPOConfig(
        output_dir=str(folder / "trl"),
        use_cpu=True,
        bf16=False,
        activation_checkpointing=False,
        # As many as the memory holds.
        per_device_train_batch_size=2,
        gradient_accumulation_steps=PROMPTS * ANSWERS // 2,
        num_generations=ANSWERS,
        max_completion_length=RESPONSE_TOKENS,
        max_tool_calling_iterations=TURNS - 1,
        max_steps=1,
        loss_type="grpo",
        optim="adamw_torch_fused",
        save_strategy="no",
        report_to=[],
    )
    rewarded = []

    def reward(completion_ids: list[list[int]], completions: list[Any], **_: Any) -> list[float]:
        assert {len(ids) for ids in completion_ids} == {RESPONSE_TOKENS}
        rewarded.append(time.perf_counter())
        return varied_reward(completion_ids, completions)

    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    rows = datasets.Dataset.from_list(_rows())
    trainer = trl.GRPOTrainer(model, reward, config, rows, processing_class=tokenizer, tools=[look])
    start = time.perf_counter()
    trainer.train()
    return rewarded[0] - start, time.perf_counter() - start


def against_trl() -> str:
    with tempfile.TemporaryDirectory() as name:
        _write_model(Path(name))
        sampling, whole, repeated = _ours(Path(name))
        # As for the other peers, glibc keeps freed memory.
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, -1)
        their_sampling, their_whole = _trls(Path(name))
    return (
        f"episodes: {sampling:.1f} s and TRL's {their_sampling:.1f} s ({their_sampling / sampling:.2f}x); "
        f"the round: {whole:.1f} s and TRL's {their_whole:.1f} s ({their_whole / whole:.2f}x); "
        f"{repeated} tokens are prefilled twice"
    )
