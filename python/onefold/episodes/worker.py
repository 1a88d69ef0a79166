"""The process that loads the user's code once, and the workers that it forks, one for each open episode."""

import contextlib
import ctypes
import functools
import hashlib
import inspect
import json
import os
import pickle
import random
import signal
import socket
import sys
from typing import Any

from onefold.episodes import other_stacks
from onefold.episodes.agent import AgentPlayer
from onefold.episodes.options import Options
from onefold.episodes.players import GymPlayer, ToolPlayer
from onefold.mailbox import as_json
from onefold.rewards.fingerprint import fingerprint
from onefold.user_code import describe, load_module

_PR_SET_PDEATHSIG = 1


class _Loader:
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


def _player_of(options: Options, loader: _Loader) -> Any:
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


def _play(player: Any, channel: socket.socket) -> None:
    """Answers each line of JSON with another."""
    for line in channel.makefile("rb"):
        request = json.loads(line)
        # Forked workers would all draw the same numbers, and a resumed run others.
        if (seed := request.pop("seed", None)) is not None:
            random.seed(seed)
            if numpy_random := sys.modules.get("numpy.random"):
                numpy_random.seed(seed)
            if torch := sys.modules.get("torch"):
                torch.default_generator.manual_seed(seed)
        action = request.pop("do")
        try:
            reply = as_json(getattr(player, action)(**request))
        except Exception as error:
            reply = as_json({"failure": describe(error)})
        sys.stdout.flush()
        channel.sendall(reply + b"\n")


def _fork(player: Any, descriptor: int, control: socket.socket) -> int:
    """Each worker has a process group, so that its own children end with it."""
    sys.stdout.flush()
    with socket.socket(fileno=descriptor) as channel:
        channel.set_inheritable(False)
        if child := os.fork():
            os.setpgid(child, child)
            return child
        try:
            os.setpgid(0, 0)
            control.close()
            _play(player, channel)
        finally:
            os._exit(0)


def _serve_forks(player: Any, control: socket.socket) -> None:
    """A worker's number starts it if a socket comes with it, and else ends it. All end with the host."""
    workers: dict[bytes, int] = {}
    dying: list[int] = []
    try:
        while (order := socket.recv_fds(control, 32, 1))[0]:
            number, descriptors = order[:2]
            if descriptors:
                workers[number] = _fork(player, descriptors[0], control)
            else:
                dying.append(workers.pop(number))
                _kill(dying[-1])
            dying = [worker for worker in dying if os.waitpid(worker, os.WNOHANG)[0] == 0]
    finally:
        for group in [*workers.values(), os.getpid()]:
            _kill(group)


def _kill(group: int) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.killpg(group, signal.SIGKILL)


def main() -> None:
    set_death_signal = functools.partial(ctypes.CDLL(None).prctl, _PR_SET_PDEATHSIG)
    # Only while it loads. After that it must outlive a host that is killed, to end the workers.
    set_death_signal(signal.SIGKILL)
    setup, control = (socket.socket(fileno=int(argument)) for argument in sys.argv[1:])
    control.set_inheritable(False)
    with setup, setup.makefile("rb") as request:
        sys.path[:], options, pickled = pickle.load(request)
        loader = _Loader(pickled)
        try:
            player = _player_of(options, loader)
        except Exception as error:
            setup.sendall(as_json({"failure": describe(error)}) + b"\n")
            return
        set_death_signal(0)
        setup.sendall(as_json({"fingerprint": loader.digest.hexdigest()[:16]}) + b"\n")
    _serve_forks(player, control)
