"""Stands in for the few names that a file written for verl or ms-swift imports, so that it runs unchanged."""

import importlib.util
import json
import sys
from collections.abc import Callable
from types import ModuleType, SimpleNamespace
from typing import Any

# By function, the name and the schema that verl's decorator was given.
FUNCTION_TOOLS: dict[Callable[..., Any], tuple[str, Any]] = {}
# ms-swift's environments, by name.
GYMS: dict[str, Any] = {}


class Env:
    def __init__(self, env_config: dict[str, Any]) -> None:
        self.env_config = env_config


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
        _add("swift.infer_engine.protocol", RolloutInferRequest=SimpleNamespace)
        _add("swift.template", Messages=list)
        for name in ("swift.rollout", "swift.plugin"):
            _add(name, Env=Env, envs=GYMS)


def _add(name: str, **members: Any) -> None:
    sys.modules[name] = ModuleType(name)
    vars(sys.modules[name]).update(members)
