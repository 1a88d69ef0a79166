"""The host's side of the workers. It runs on the event loop."""

import asyncio
import contextlib
import itertools
import json
import os
import pickle
import signal
import socket
import subprocess
import sys
from dataclasses import dataclass

from onefold.episodes.options import Options
from onefold.mailbox import Message, as_json

# Loading may import large libraries, so it has a limit of its own.
SECONDS_TO_LOAD = 300
_SECONDS_TO_END = 10
_LONGEST_REPLY = 1 << 31
# A file in the working directory must not stand in for a module that the worker needs.
_PROGRAM = f"import sys; del sys.path[0]; from {__package__}.worker import main; main()"
_LIMITS = {"loading": "", "the agent": " (--agent-timeout)"}


class EpisodeError(Exception):
    pass


@dataclass
class Worker:
    number: int
    replies: asyncio.StreamReader
    requests: asyncio.StreamWriter

    async def ask(self, request: Message | bytes, seconds: float, what: str) -> Message:
        self.requests.write(request if isinstance(request, bytes) else as_json(request) + b"\n")
        try:
            reply: Message = json.loads(await asyncio.wait_for(self.replies.readline(), seconds))
        except asyncio.TimeoutError:
            raise EpisodeError(
                f"{what} took more than {seconds:g} s{_LIMITS.get(what, ' (--tool-timeout)')}"
            ) from None
        except (OSError, ValueError):
            raise EpisodeError(f"the process died in {what}") from None
        if list(reply) == ["failure"]:
            raise EpisodeError(f"{what} raised {reply['failure']}")
        return reply


class WorkerPool:
    def __init__(self, loads_in_each: bool = False) -> None:
        self.loads_in_each = loads_in_each
        self._numbers = itertools.count()
        self._idle: list[Worker] = []
        self._setup, their_setup = socket.socketpair()
        self._control, their_control = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._control.settimeout(SECONDS_TO_LOAD)
        with their_setup, their_control:
            descriptors = [their_setup.fileno(), their_control.fileno()]
            # In a session of its own, Ctrl-C does not reach it. What it prints goes to standard error.
            self._parent = subprocess.Popen(
                [sys.executable, "-c", _PROGRAM, *map(str, descriptors)],
                pass_fds=descriptors,
                stdin=subprocess.DEVNULL,
                stdout=2,
                start_new_session=True,
            )

    async def load(self, options: Options, pickled: dict[str, bytes]) -> Message:
        setup = pickle.dumps((sys.path, options, pickled, self.loads_in_each))
        parent = await _connected(-1, self._setup)
        with contextlib.closing(parent.requests):
            return await parent.ask(setup, SECONDS_TO_LOAD, "loading")

    async def take(self) -> Worker:
        while self._idle and self._idle[-1].replies.at_eof():
            self.end(self._idle.pop())
        if self._idle:
            return self._idle.pop()
        number = next(self._numbers)
        ours, theirs = socket.socketpair()
        with theirs:
            socket.send_fds(self._control, [str(number).encode()], [theirs.fileno()])
        worker = await _connected(number, ours)
        try:
            # So that a call's deadline does not count the loading.
            if self.loads_in_each:
                await worker.ask({"do": "describe"}, SECONDS_TO_LOAD, "loading")
        except BaseException:
            self.end(worker)
            raise
        return worker

    def give_back(self, worker: Worker) -> None:
        self._idle.append(worker)

    def end(self, worker: Worker) -> None:
        worker.requests.close()
        with contextlib.suppress(OSError):
            self._control.send(str(worker.number).encode())

    def close(self, has_loaded: bool) -> None:
        for worker in self._idle:
            worker.requests.close()
        self._control.close()
        try:
            self._parent.wait(_SECONDS_TO_END if has_loaded else 0)
        except subprocess.TimeoutExpired:
            os.killpg(self._parent.pid, signal.SIGKILL)
            self._parent.wait(_SECONDS_TO_END)


async def _connected(number: int, channel: socket.socket) -> Worker:
    return Worker(number, *await asyncio.open_unix_connection(sock=channel, limit=_LONGEST_REPLY))
