"""Products of three-digit numbers, which a small model gets right only with a calculator."""

import json
import random
from pathlib import Path
from typing import Any

import tokenizers

from onefold.episodes.schemas import schema_of
from onefold.recipes.calculator.tool import calculator

FOLDER = Path(__file__).parent
QUESTIONS = ["What is {} times {}?", "Multiply {} by {}.", "Find the product of {} and {}."]
_CALL = '<tool_call>{{"name": "calculator", "arguments": {{"expression": "{} * {}"}}}}</tool_call>'


def write_data(folder: Path, demonstrations: int, prompts: int, held_out: int, seed: int) -> None:
    """Writes test.jsonl, sft.jsonl and grpo.jsonl. No pair of numbers stands twice, in either order."""
    rng = random.Random(seed)
    pairs = [(a, b) for a in range(317, 1000) for b in range(317, a)]
    chosen = [rng.sample(pair, 2) for pair in rng.sample(pairs, demonstrations + prompts + held_out)]
    problems = [{"question": rng.choice(QUESTIONS).format(a, b), "answer": str(a * b)} for a, b in chosen]
    # SFT shows how a call is written, in one row of three. That calls pay is for GRPO to find out.
    shown = [_demonstration(problems[row], chosen[row], calls=row % 3 == 0) for row in range(demonstrations)]
    folder.mkdir(parents=True, exist_ok=True)
    for name, rows in [
        ("sft", shown),
        ("grpo", problems[demonstrations:-held_out]),
        ("test", problems[-held_out:]),
    ]:
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def _demonstration(problem: dict[str, str], factors: list[int], calls: bool) -> dict[str, Any]:
    a, b = factors
    call = {"name": "calculator", "arguments": {"expression": f"{a} * {b}"}}
    use = [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": problem["answer"]}]
    return {
        "tools": [schema_of(calculator, "calculator")],
        "messages": [
            {"role": "user", "content": problem["question"]},
            *(use if calls else []),
            {"role": "assistant", "content": f"Answer: {problem['answer']}"},
        ],
    }


def write_model(folder: Path, pretrained: Path) -> None:
    """Links to a model's files, beside a chat template that has tool calls."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "chat_template.jinja").write_bytes((FOLDER / "chat_template.jinja").read_bytes())
    for path in pretrained.iterdir():
        if path.is_file() and not (folder / path.name).exists():
            (folder / path.name).symlink_to(path.resolve())


def write_tiny_model(folder: Path) -> None:
    """Its config and tokenizer, without weights. A token is a byte, or a phrase between two numbers."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.BPE({byte: at for at, byte in enumerate(alphabet)}, [])
    )
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|im_start|>", "<|im_end|>"])
    forms = [*QUESTIONS, _CALL, "Answer: {}assistant\n{}user\n{}tool\n"]
    phrases = [phrase for form in forms for phrase in form.format("|", "|", "|").split("|")]
    tokenizer.add_tokens([*phrases, json.dumps(schema_of(calculator, "calculator")["function"])])

    folder.mkdir(parents=True, exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": "<|im_end|>"}))
    (folder / "chat_template.jinja").write_bytes((FOLDER / "chat_template.jinja").read_bytes())
    config = json.loads((FOLDER.parent / "tiny/config.json").read_text()) | {
        "vocab_size": tokenizer.get_vocab_size(),
        "eos_token_id": tokenizer.token_to_id("<|im_end|>"),
        "max_position_embeddings": 256,
    }
    (folder / "config.json").write_text(json.dumps(config))
