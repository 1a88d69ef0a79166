"""The commands as functions."""

import functools
import json
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from typing_extensions import Unpack

from onefold import option_types as types
from onefold.data.given_rows import DATA_OPTIONS, are_prompts, as_specs
from onefold.errors import RefusedError

Row = dict[str, Any]
Reward = str | Callable[..., Any]
Rewards = Reward | Sequence[Reward] | None
PathLike = str | os.PathLike[str]
# These take functions and classes, as well as the names of files.
CODE_OPTIONS = {"tools", "function_tool_path", "environment", "gym_env", "reward_funcs"}


def sft(**options: Unpack[types.Sft]) -> Row:
    """Fine-tunes a model. Returns `output_dir`, `step`, `report`, the last `metrics` and any `final`."""
    return _run("sft", options)[-1]


def dpo(**options: Unpack[types.Dpo]) -> Row:
    """Trains a model on preference pairs. Returns what `sft` does."""
    return _run("dpo", options)[-1]


def rm(**options: Unpack[types.Rm]) -> Row:
    """Trains a reward model on preference pairs. Returns what `sft` does."""
    return _run("rm", options)[-1]


def distill(*, reward: Rewards = None, **options: Unpack[types.Distill]) -> Row:
    """Trains a model towards a teacher; any rewards only measure it. Returns what `sft` does."""
    return _run("distill", options, reward)[-1]


def grpo(*, reward: Rewards = None, **options: Unpack[types.Grpo]) -> Row:
    """Trains a model on rewards, each a built-in one's name or a function. Returns what `sft` does."""
    return _run("grpo", options, reward)[-1]


def generate(
    prompts: str | Iterable[str] | None = None, *, reward: Rewards = None, **options: Unpack[types.Generate]
) -> list[Row]:
    """Samples answers to `prompts`, which are texts, or to `prompt_data`. Returns one row per sample."""
    data = options.get("prompt_data")
    if prompts is not None and data is not None:
        raise RefusedError("prompts and prompt_data are alternatives; drop one")
    if prompts is None and not are_prompts(data):
        return _run("generate", options, reward)
    texts: Any = data if prompts is None else prompts
    rows = [{"prompt": text} for text in ([texts] if isinstance(texts, str) else texts)]
    return _run("generate", {**options, "prompt_data": rows}, reward)


def serve(**options: Unpack[types.Serve]) -> None:
    """Prints its base URL, and answers requests of OpenAI's API until SIGINT or SIGTERM."""
    _run("serve", options)


def chat(**options: Unpack[types.Chat]) -> None:
    """Answers each line of standard input, until that ends."""
    _run("chat", options)


def score(**options: Unpack[types.Score]) -> list[Row]:
    """Returns each row's `input_ids`, and the `logprobs` of every token after the first."""
    return _run("score", options)


def inspect(**options: Unpack[types.Inspect]) -> list[Row]:
    """Returns each row's `input_ids` and `labels`, as they will be trained; a pair's for both its sides."""
    return _run("inspect", options)


def grade(*, reward: Rewards = None, **options: Unpack[types.Grade]) -> list[Row]:
    """Returns each row's `reward`, and the `answer` that was found."""
    return _run("grade", options, reward)


def export(**options: Unpack[types.Export]) -> Row:
    """Writes a checkpoint, or a model merged with an adapter, as Hugging Face files."""
    return _run("export", options)[-1]


def plan(job: str, /, *, reward: Rewards = None, **options: Any) -> Row:
    """Checks a training job, such as "sft", with these options. Returns its layout and its memory."""
    return _run(f"plan {job}", options, reward)[-1]


def doctor(**options: Unpack[types.Doctor]) -> Row:
    """Returns the `versions`, `devices`, `checks` and `problems`, and whether all is `ok`."""
    return _run("doctor", options)[-1]


def compare(first: PathLike, second: PathLike, /, **options: Unpack[types.Compare]) -> Row:
    """Returns whether two runs `agree`, and their errors in `loss`, `grad_norm` and any `reward`."""
    return _run("compare", options, operands=[os.fsdecode(first), os.fsdecode(second)])[-1]


def bench(**options: Unpack[types.Bench]) -> Row:
    """Returns the `ceilings` of this machine, and the speed of `training` and `sampling` on it."""
    return _run("bench", options)[-1]


def report(run: PathLike, /) -> Row:
    """Rewrites a run's report.html. Returns its path as `report`."""
    return _run("report", {}, operands=[os.fsdecode(run)])[-1]


def _run(
    command: str, options: Mapping[str, Any], reward: Rewards = None, operands: Sequence[str] = ()
) -> list[Row]:
    # Reward workers import this package, and must not pay for the engine.
    from onefold.host import Host

    arguments = [*command.split(), *operands]
    functions: dict[str, Any] = {}
    rewards = []

    def as_source(code: Any, number: int) -> Any:
        if not callable(code) and not isinstance(code, dict):
            return code
        named = code.func if isinstance(code, functools.partial) else code
        source = f"<python {number}>:{getattr(named, '__name__', type(named).__name__).strip('<>')}"
        functions[source] = code
        return source

    for index, item in enumerate(_as_list(reward)):
        is_custom = callable(item) or set(str(item)) & {":", "."}
        rewards.append(f"--custom-rm-path={as_source(item, index)}" if is_custom else f"--rm-type={item}")
    for name, value in options.items():
        if name == "max_length" and value is None and "model_name_or_path" in options:
            value = "None"  # To TRL that is no limit, and not the default.
        if name in DATA_OPTIONS:
            value = as_specs(name, value)
        if name in CODE_OPTIONS:
            value = [as_source(item, len(rewards) + len(functions)) for item in _as_list(value)]
        arguments += [f"--{name}={_as_text(item)}" for item in _as_list(value)]
    results: list[Row] = []
    Host(functions, results).run(arguments + rewards)
    return results


def _as_list(value: Any) -> list[Any]:
    if value is None:
        return []
    return list(value) if isinstance(value, list | tuple) else [value]


def _as_text(value: Any) -> str:
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    return json.dumps(value) if isinstance(value, bool | dict) else str(value)
