"""Tiny random models that call tools. A turn is some noise, one token that spells a move, and the end."""

import json
import statistics
from collections import Counter, defaultdict

import pytest
import torch

import onefold
from helpers import load_model, load_tokenizer, make_model, metrics_of, rollouts_of, token_logprobs

CALLS = [
    [("add", {"a": 3, "b": 39})],
    [("add", {"a": 1, "b": 2}), ("shout", {"text": "é two\nlines"})],
    [("add", {"a": 1})],
    [("missing", {"x": "1"})],
]
ANSWER = "Answer: 42"
TOOLS = '''
def add(a: int, b: int) -> int:
    """Adds two numbers.

    Args:
        a: The first.
        b: The second,
            on two lines.

    Returns:
        Their sum.
    """
    return a + b


def shout(text: str, times: int | None = None):
    """Repeats a text loudly.

    Args:
        text: What to repeat.
        times: How often.
    """
    return {"loud": text.upper() * (times or 1)}


def _helper():
    pass
'''


def _spelled(calls, family):
    if family == "llama":
        return json.dumps({"name": calls[0][0], "parameters": calls[0][1]})

    def body(name, arguments):
        if family.startswith("glm"):
            return name + "".join(
                f"\n<arg_key>{key}</arg_key>\n<arg_value>{value}</arg_value>"
                for key, value in arguments.items()
            )
        if not family.startswith("qwen3_5"):
            return json.dumps({"name": name, "arguments": arguments})
        values = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in arguments.items())
        return f"<function={name}>\n{values}</function>"

    start = "<tool_call>" if family.startswith("glm") else "<tool_call>\n"
    return "\n".join(f"{start}{body(*call)}\n</tool_call>" for call in calls)


def make_caller(folder, family):
    """The first three features of the hidden state say what kind of token came last."""
    make_model(folder, family, tie_word_embeddings=False, max_position_embeddings=8192)
    tokenizer, model = load_tokenizer(folder), load_model(folder)
    moves = [_spelled(calls, family) for calls in CALLS] + [ANSWER, ANSWER + "."]
    tokenizer.add_tokens(moves)
    ids = tokenizer.convert_tokens_to_ids
    # The last is no UTF-8, and the first two would be one token if they were encoded again.
    noise = [] if family == "llama" else ids(["a", "b", "ÿ"])
    thinks = family == "qwen3_5_text"
    following = [noise + ids(["</think>"] if thinks else moves), ids(moves), [tokenizer.eos_token_id]]
    if family.startswith("glm"):
        following[2] = [ids("<|observation|>")]
    embedding, head = model.get_input_embeddings().weight, model.get_output_embeddings().weight
    with torch.no_grad():
        embedding[:, :3] = torch.tensor([12.0, 0, 0])
        embedding[ids("</think>"), :3] = torch.tensor([0, 12.0, 0])
        embedding[ids(moves), :3] = torch.tensor([0, 0, 12.0])
        head[:, :3] = 0
        for feature, tokens in enumerate(following):
            head[tokens, feature] = 4
    for path in folder.glob("model*.safetensors*"):
        path.unlink()
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def sampled_turns(line):
    """The runs of trained tokens."""
    turns, was_sampled = [], 0
    for token, is_sampled in zip(line["response_ids"], line["loss_mask"], strict=True):
        if is_sampled:
            turns += [[]] * (not was_sampled)
            turns[-1].append(token)
        was_sampled = is_sampled
    return turns


def assert_first_step_is_right(job):
    """With these settings AdamW's first step is the gradient itself."""
    step = {"lr": 1e6, "adam_eps": 1e6, "weight_decay": 0, "clip_grad": 1e9, "num_rollout": 1}
    onefold.grpo(**job | step)
    lines, model = rollouts_of(job["output_dir"], 1), load_model(job["model"])
    trained, rewards = Counter(), defaultdict(dict)
    for line in lines:
        trained[line["episode"]] += sum(line["loss_mask"])
        rewards[line["group"]][line["episode"]] = line["reward"]
    for line in lines:
        mask = torch.tensor(line["loss_mask"], dtype=torch.bool)
        ids, temperature = line["prompt_ids"] + line["response_ids"], job.get("rollout_temperature", 1)
        logprobs = token_logprobs(model, ids, temperature)[-len(mask) :][mask]
        assert torch.tensor(line["logprobs"])[mask].tolist() == pytest.approx(logprobs.tolist(), abs=1e-4)
        assert len(line["versions"]) == len(mask)
        group = list(rewards[line["group"]].values())
        advantage = (line["reward"] - statistics.fmean(group)) / (statistics.stdev(group) + 1e-6)
        per_token = job.get("calculate_per_token_loss")
        divisor = trained.total() if per_token else len(trained) * trained[line["episode"]]
        (-advantage * logprobs.sum() / divisor).backward()

    expected = {
        name: parameter.grad for name, parameter in model.named_parameters() if parameter.grad is not None
    }
    before, after = (
        dict(model.named_parameters()),
        dict(load_model(job["output_dir"] / "final").named_parameters()),
    )
    norm = torch.cat([gradient.flatten() for gradient in expected.values()]).norm().item()
    assert metrics_of(job["output_dir"])[0]["train/grad_norm"] == pytest.approx(norm, rel=1e-4)
    error = torch.cat(
        [(before[name] - after[name] - gradient).flatten() for name, gradient in expected.items()]
    )
    assert error.norm().item() < 1e-4 * norm
    return lines
