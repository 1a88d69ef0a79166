"""What a worker does for its episode, by the contract of the user's code. Each public method is an action."""

import asyncio
import functools
import inspect
import json
import math
import random
import sys
from collections.abc import Callable
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

from onefold import other_stacks
from onefold.episodes.copies import packed
from onefold.episodes.schemas import Schema, schema_of
from onefold.mailbox import Message
from onefold.rewards.forms import as_number

# No token has so many, so a longer text is cut by the engine in any case.
_CHARACTERS_PER_TOKEN = 64


@dataclass
class Tool:
    function: Callable[..., Any]
    schema: Schema
    as_text: Callable[[Any], str] = str

    @staticmethod
    def of(function: Callable[..., Any]) -> "Tool":
        if function not in other_stacks.FUNCTION_TOOLS:
            return Tool(function, schema_of(function, function.__name__))
        name, schema = other_stacks.FUNCTION_TOOLS[function]
        if schema is None:
            schema = schema_of(function, name)
            schema["function"].pop("return", None)
        return Tool(function, schema, other_stacks.text_of_result)


def _by_name(tools: list[Tool]) -> dict[str, Tool]:
    by_name: dict[str, Tool] = {}
    for tool in tools:
        if by_name.setdefault(name := tool.schema["function"]["name"], tool).function != tool.function:
            raise TypeError(f"two tools are named {name}; rename one")
    return by_name


@functools.cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """One for every call, since a tool may keep a connection on it."""
    return asyncio.new_event_loop()


def _called(function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
    result = function(*arguments, **keywords)
    return _event_loop().run_until_complete(result) if inspect.isawaitable(result) else result


def finite_reward(reward: Any) -> float | None:
    number = None if reward is None else as_number(reward)
    if number is not None and not math.isfinite(number):
        raise ValueError(f"the reward is {number}")
    return number


def _bounded(text: str, most_tokens: int) -> str:
    half = most_tokens * _CHARACTERS_PER_TOKEN
    return text if len(text) <= 2 * half else f"{text[:half]}[...cut...]{text[-half:]}"


def seed_generators(seed: int) -> None:
    """Forked workers would all draw the same numbers, and a resumed run others."""
    random.seed(seed)
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed(seed)
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(seed)


class ToolPlayer:
    """TRL's tools and environments. `factories` are by the row's "environment", or one under None."""

    def __init__(
        self, functions: list[Any], factories: dict[Any, Any], most_tokens: int, keeps_environments: bool
    ) -> None:
        self._own_tools = list(map(Tool.of, functions))
        self._tools = _by_name(self._own_tools)
        self._factories = factories
        self._most_tokens = most_tokens
        self._keeps_environments = keeps_environments
        self._instances: dict[Any, Any] = {}
        self._environment: Any = None

    def describe(self) -> Message:
        names, rewarding = set(self._tools), []
        for name in self._factories:
            self._choose(name)
            names |= self._tools.keys()
            rewarding += (
                [type(self._environment).__name__] if hasattr(self._environment, "get_reward") else []
            )
        return {
            "tools": self._schemas() if len(self._factories) <= 1 else [],
            "tool_names": sorted(names),
            "reward": ("environment" if len(self._factories) > 1 else rewarding[0]) if rewarding else None,
        }

    def reset(self, row: dict[str, Any], messages: list[Message]) -> Message:
        name = None if None in self._factories else row.pop("environment", None)
        if name not in self._factories:
            raise ValueError(f'the row\'s "environment" is {name!r}, and not one of {list(self._factories)}')
        # Whether this worker has to make the instance must not change what the episode draws.
        seed = random.getrandbits(32)
        self._choose(name)
        seed_generators(seed)
        parameters = inspect.signature(self._environment.reset).parameters
        if not any(one.kind is one.VAR_KEYWORD for one in parameters.values()):
            row = {key: value for key, value in row.items() if key in parameters}
        observation = _called(self._environment.reset, **row)
        if observation is not None:
            messages[-1]["content"] += _as_text(observation, "reset()")
        return {"messages": messages, "tools": self._schemas()}

    def call(self, name: str, arguments: str) -> Message:
        is_error = False
        try:
            if name not in self._tools:
                raise ValueError(f"Tool {name} not found.")
            tool = self._tools[name]
            text = tool.as_text(_called(tool.function, **json.loads(arguments)))
        except Exception as error:
            text, is_error = str({"error": str(error)}), True
        content = _bounded(text, self._most_tokens)
        return {"message": {"role": "tool", "name": name, "content": content}, "is_error": is_error}

    def close(self) -> Message:
        get_reward = getattr(self._environment, "get_reward", lambda: None)
        return {
            "reward": finite_reward(_called(get_reward)),
            "environment": packed(self._environment) if self._keeps_environments else None,
        }

    def _choose(self, name: Any) -> None:
        if name not in self._instances:
            self._instances[name] = self._factories[name]()
        environment = self._environment = self._instances[name]
        if not hasattr(environment, "reset"):
            raise TypeError(f"{type(environment).__name__} has no reset(); add one")
        methods = [
            Tool.of(getattr(environment, method))
            for method, _ in inspect.getmembers(type(environment), inspect.isfunction)
            if not method.startswith("_") and method not in ("reset", "get_reward")
        ]
        self._tools = _by_name(self._own_tools + methods)

    def _schemas(self) -> list[Schema]:
        return [tool.schema for tool in self._tools.values()]


class GymPlayer:
    """ms-swift's environments. A row's "env_config" may name a registered one in place of `default`."""

    def __init__(self, default: Any, most_tokens: int) -> None:
        for gym in [default] if default else other_stacks.GYMS.values():
            if not hasattr(gym, "reset") or not hasattr(gym, "step"):
                raise TypeError(
                    f"{gym.__name__} needs reset() and step(); a class of tools is for --environment"
                )
        self._default = default
        self._most_tokens = most_tokens
        self._gym: Any = None
        self._reward = 0.0

    def describe(self) -> Message:
        return {"tools": [], "tool_names": [], "reward": getattr(self._default, "__name__", "environment")}

    def reset(self, row: dict[str, Any], messages: list[Message]) -> Message:
        config = row.get("env_config") or {}
        config = json.loads(config) if isinstance(config, str) else config
        name = config.get("name")
        gym = other_stacks.GYMS.get(name) if name and other_stacks.GYMS else self._default
        if gym is None:
            raise ValueError(f'"env_config" names {name!r}, and not one of {list(other_stacks.GYMS)}')
        self._gym, self._reward = gym(config), 0.0
        observation, _, system = _called(self._gym.reset, SimpleNamespace(messages=messages, data_dict=row))
        opening = [{"role": "system", "content": _as_text(system, "reset()")}] if system else []
        return {"messages": [*opening, {"role": "user", "content": _as_text(observation, "reset()")}]}

    def step(self, messages: list[Message]) -> Message:
        observation, reward, is_done, _ = _called(self._gym.step, messages)
        self._reward += finite_reward(reward) or 0
        if is_done:
            return {"is_done": True}
        content = _bounded(_as_text(observation, "step()"), self._most_tokens)
        return {"is_done": False, "messages": [{"role": "user", "content": content}]}

    def close(self) -> Message:
        gym, self._gym = self._gym, None
        _called(getattr(gym, "close", lambda: None))
        return {"reward": finite_reward(self._reward)}


def _as_text(observation: Any, origin: str) -> str:
    if not isinstance(observation, str):
        raise TypeError(f"{origin} gave {observation!r:.80}, where text is needed")
    return observation
