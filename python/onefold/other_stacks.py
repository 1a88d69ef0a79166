"""Stands in for the few names that a file written for verl or ms-swift imports, so that it runs unchanged."""

import importlib.util
import json
import logging
import sys
from collections.abc import Callable
from types import ModuleType, SimpleNamespace
from typing import Any

from onefold.rewards import swift

# By function, the name and the schema that verl's decorator was given.
FUNCTION_TOOLS: dict[Callable[..., Any], tuple[str, Any]] = {}
# ms-swift's environments, by name.
GYMS: dict[str, Any] = {}
# And its rewards.
REWARDS: dict[str, Any] = {}


class Env:
    def __init__(self, env_config: dict[str, Any]) -> None:
        self.env_config = env_config


class ORM:
    def __init__(self, args: Any = None, **_: Any) -> None:
        self.args = args


def registered_reward(name: str) -> Any:
    """That a plugin has given to ms-swift, or that it has itself."""
    known = {"accuracy": swift.accuracy, "format": swift.format}
    for module in ("swift.plugin", "swift.rewards"):
        known |= vars(sys.modules[module]).get("orms", {}) if module in sys.modules else {}
    if name not in known:
        raise AttributeError(f"it has no attribute {name!r}")
    return known[name]


def function_tool(name: Any = None, *, schema: Any = None) -> Any:
    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        FUNCTION_TOOLS[function] = (name if isinstance(name, str) else function.__name__, schema)
        return function

    return register(name) if callable(name) else register


def text_of_result(result: Any) -> str:
    """verl's tools may return a ToolResponse, and add a reward and metrics, which verl does not train on."""
    result = result[0] if isinstance(result, tuple) and result else result
    if isinstance(result, dict):
        return json.dumps(result, ensure_ascii=False, default=str)
    return str(getattr(result, "text", result))


def install() -> None:
    # The registries are ours even where the stack is installed.
    _add("verl.tools.function_tool", function_tool=function_tool)
    _add("swift.rollout.gym_env", Env=Env, envs=GYMS)
    if importlib.util.find_spec("verl") is None:
        _add("verl.tools.schemas", ToolResponse=SimpleNamespace)
    if importlib.util.find_spec("swift") is None:
        rewards = {"ORM": ORM, "AsyncORM": ORM, "orms": REWARDS, "rm_plugins": {}}
        modules: dict[str, dict[str, Any]] = {
            "swift.rewards": rewards,
            "swift.rewards.rm_plugin": {},
            "swift.plugin": rewards | {"Env": Env, "envs": GYMS},
            "swift.rollout": {"Env": Env, "envs": GYMS},
            "swift.rollout.multi_turn": {"multi_turns": {}},
            "swift.infer_engine": {},
            "swift.infer_engine.protocol": {"RolloutInferRequest": SimpleNamespace},
            "swift.template": {"Messages": list},
            "swift.utils": {"get_logger": logging.getLogger},
        }
        for name, members in modules.items():
            _add(name, __getattr__=_absent, **members)


def _absent(name: str) -> type:
    """A plugin file often holds more than what is used. That may be defined, but not run."""
    if name.startswith("_"):
        raise AttributeError(name)

    def refuse(*_: Any, **__: Any) -> None:
        raise NotImplementedError(f"ms-swift's {name} does not exist in Onefold")

    return type(name, (), {"__init__": refuse})


def _add(name: str, **members: Any) -> None:
    sys.modules[name] = ModuleType(name)
    vars(sys.modules[name]).update(members)
