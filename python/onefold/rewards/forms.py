"""Calls a reward function in the form that its parameter names show: TRL's, verl's or slime's."""

import asyncio
import inspect
import math
import numbers
import traceback
from types import SimpleNamespace
from typing import Any

from onefold.episodes.copies import Environments

Sample = dict[str, Any]
# A reward, or None where the function does not apply; and its result's other numbers.
Score = tuple[float | None, dict[str, float]]

_MOST_EXTRAS = 32


class MissingColumnError(KeyError):
    """A function has a parameter that no column fills."""


def missing_column(error: Exception, samples: list[Sample]) -> str:
    """If the error may come of one: its name, beside the columns that there are."""
    name = error.args[0] if isinstance(error, KeyError) and error.args else None
    columns: dict[str, None] = {}
    for sample in samples:
        for key, value in sample["row"].items():
            columns |= dict.fromkeys(
                [f"{key}.{inner}" for inner in value] if isinstance(value, dict) else [key]
            )
    if isinstance(error, MissingColumnError) and any(name in sample["row"] for sample in samples):
        return f'only the form (completions, **columns) is given columns such as "{name}"; use that form'
    # Any other key, such as an answer that is looked up in a table, is not meant as a column.
    codes = [frame.f_code for frame, _ in traceback.walk_tb(error.__traceback__)]
    is_named = isinstance(error, MissingColumnError) or any(name in code.co_consts for code in codes)
    if not isinstance(name, str) or name in columns or not is_named:
        return ""
    return f'the row has no column "{name}", only {", ".join(list(columns)[:40])}'


class RewardCaller:
    def __init__(self, function: Any, options: dict[str, Any]) -> None:
        self._options = SimpleNamespace(**options)
        self._function = _instance_of(function, self._options) if isinstance(function, type) else function
        self._parameters = inspect.signature(self._function).parameters
        # ms-swift takes classes, which descend from its ORM and read plain text. TRL takes their instances.
        self._reads_text = "prompts" not in self._parameters and (
            isinstance(function, type)
            or any(base.__name__.endswith("ORM") for base in type(function).__mro__)
        )
        # One loop for every call, since a function may keep a connection on it.
        self._loop = asyncio.new_event_loop()
        self.takes_a_batch = bool(self._parameters.keys() & {"completions", "completion_ids", "environments"})
        self.takes_labels = bool(self._parameters.keys() & {"label", "ground_truth"})
        if not self.takes_a_batch and not self._parameters.keys() & {"solution_str", "sample"}:
            raise TypeError(
                f"it takes ({', '.join(self._parameters)}); write (prompts, completions, **columns), "
                "(data_source, solution_str, ground_truth, extra_info) or (args, sample)"
            )

    def __call__(self, samples: list[Sample]) -> list[Score]:
        if not self.takes_a_batch:
            return [_as_score(self._call(self._single_arguments(sample))) for sample in samples]
        rewards = self._call(self._batch_arguments(samples))
        if isinstance(rewards, str | dict) or not hasattr(rewards, "__len__") or len(rewards) != len(samples):
            raise TypeError(f"it returned {rewards!r:.80}, not a list with one reward for each completion")
        return [(None, {}) if reward is None else _as_score(reward) for reward in rewards]

    def _call(self, arguments: dict[str, Any]) -> Any:
        if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in self._parameters.values()):
            arguments = {name: value for name, value in arguments.items() if name in self._parameters}
        for name, parameter in self._parameters.items():
            is_named = parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
            if is_named and parameter.default is parameter.empty and name not in arguments:
                raise MissingColumnError(name)
        result = self._function(**arguments)
        return self._loop.run_until_complete(result) if inspect.isawaitable(result) else result

    def _batch_arguments(self, samples: list[Sample]) -> dict[str, Any]:
        columns = {name for sample in samples for name in sample["row"]}
        arguments: dict[str, Any] = {
            "label": [sample["label"] for sample in samples],
            **{name: [sample["row"].get(name) for sample in samples] for name in columns},
            "prompts": [sample["prompt"] for sample in samples],
            "completions": [self._completion_of(sample) for sample in samples],
            "completion_ids": [sample["response_ids"] for sample in samples],
        }
        # ms-swift's --columns renames the label's column to this.
        if self._reads_text and vars(self._options).get("label_key"):
            arguments.setdefault("solution", arguments["label"])
        if all("prompt_messages" in sample for sample in samples):
            arguments["messages"] = [sample["messages"] for sample in samples]
        if any("pickled_environment" in sample for sample in samples):
            arguments["environments"] = Environments([sample["pickled_environment"] for sample in samples])
        return arguments

    def _completion_of(self, sample: Sample) -> Any:
        if self._reads_text:
            return sample["response"]
        if "prompt_messages" in sample:
            return sample["messages"][sample["prompt_messages"] :]
        is_text = isinstance(sample["prompt"], str)
        return sample["response"] if is_text else [{"role": "assistant", "content": sample["response"]}]

    def _single_arguments(self, sample: Sample) -> dict[str, Any]:
        row = sample["row"]
        # verl and slime give a reward the whole episode as text.
        sample = sample | {"response": sample["transcript" if "prompt_messages" in sample else "response"]}
        if "solution_str" in self._parameters:
            return {
                "data_source": row.get("data_source"),
                "solution_str": sample["response"],
                "ground_truth": sample["label"],
                "extra_info": row.get("extra_info") or {},
            }
        view = SimpleNamespace(**sample)
        vars(view).update(
            index=sample["prompt_index"],
            tokens=sample["prompt_ids"] + sample["response_ids"],
            response_length=len(sample["response_ids"]),
            metadata=row.get("metadata") or {},
        )
        return {"args": self._options, "sample": view}


def _instance_of(reward_class: type, options: SimpleNamespace) -> Any:
    return reward_class(args=options) if "args" in _named_parameters(reward_class) else reward_class()


def _named_parameters(function: Any) -> list[str]:
    parameters = inspect.signature(function).parameters.values()
    return [one.name for one in parameters if one.kind not in (one.VAR_POSITIONAL, one.VAR_KEYWORD)]


def _as_score(result: Any) -> Score:
    extras: dict[str, float] = {}
    if isinstance(result, dict):
        for key, value in result.items():
            number = value.item() if getattr(value, "shape", None) == () else value
            if isinstance(number, numbers.Real) and math.isfinite(number) and len(extras) <= _MOST_EXTRAS:
                extras[str(key)] = float(number)
        extras.pop("score" if "score" in result else "reward", None)
    return as_number(result), extras


def as_number(reward: Any) -> float:
    value: Any = reward.get("score", reward.get("reward")) if isinstance(reward, dict) else reward
    # item() unwraps NumPy's and torch's scalars.
    value = value.item() if hasattr(value, "item") else value
    if not isinstance(value, numbers.Real):
        raise TypeError(f"it returned {reward!r:.80}, not a number")
    return float(value)
