"""Finds the user's code, and makes the player for its contract."""

import hashlib
import inspect
import pickle
from typing import Any

from onefold import other_stacks
from onefold.episodes.agent import AgentPlayer
from onefold.episodes.options import Options
from onefold.episodes.players import GymPlayer, ToolPlayer
from onefold.rewards.fingerprint import fingerprint
from onefold.user_code import load_module


class Loader:
    def __init__(self, pickled: dict[str, bytes]) -> None:
        self._pickled = pickled
        self.digest = hashlib.sha256()

    def load(self, source: str) -> Any:
        """The module itself, if `source` names nothing in it."""
        if source in self._pickled:
            value = pickle.loads(self._pickled[source])
            for one in value.values() if isinstance(value, dict) else [value]:
                parts = (
                    [part for _, part in inspect.getmembers(one, inspect.isfunction)]
                    if inspect.isclass(one)
                    else [one]
                )
                self.digest.update("".join(fingerprint(part, source) for part in parts).encode())
            return value
        location, _, name = source.rpartition(":") if ":" in source else (source, "", "")
        module = load_module(location)
        self.digest.update(fingerprint(None, f"{location}:").encode())
        registered = {given: function for function, (given, _) in other_stacks.FUNCTION_TOOLS.items()}
        if name and not hasattr(module, name) and name not in other_stacks.GYMS | registered:
            raise AttributeError(f"{location} has no {name}")
        return getattr(module, name, None) or (other_stacks.GYMS | registered).get(name, module)

    def tools_of(self, source: str) -> list[Any]:
        value = self.load(source)
        if not inspect.ismodule(value):
            return value if isinstance(value, list) else [value]
        members = [
            one for name, one in vars(value).items() if inspect.isroutine(one) and not name.startswith("_")
        ]
        functions = [one for one in members if one in other_stacks.FUNCTION_TOOLS] or [
            one for one in members if getattr(one, "__module__", None) == value.__name__
        ]
        if not functions:
            raise TypeError(f"{source} defines no public function")
        return functions


def player_of(options: Options, loader: Loader) -> Any:
    if options.agent_command:
        return AgentPlayer(options.agent_command, options.agent_folder, options.agent_variables)
    other_stacks.install()
    source = options.gym or options.environment
    factory = loader.load(source) if source else {}
    if inspect.ismodule(factory) and not (options.gym and other_stacks.GYMS):
        raise TypeError(f"{source} names no class; write FILE.py:CLASS")
    if options.gym:
        return GymPlayer(None if inspect.ismodule(factory) else factory, options.most_tokens)
    functions = [function for source in options.tools for function in loader.tools_of(source)]
    factories = factory if isinstance(factory, dict) else {None: factory}
    return ToolPlayer(functions, factories, options.most_tokens, options.keeps_environments)
