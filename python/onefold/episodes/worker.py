"""The process that loads the user's code, and the workers that it forks, one for each open episode."""

import contextlib
import ctypes
import fcntl
import functools
import json
import os
import pickle
import select
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

from onefold.episodes.loading import Loader, player_of
from onefold.episodes.players import seed_generators
from onefold.mailbox import as_json
from onefold.user_code import describe

_PR_SET_PDEATHSIG = 1
_SECONDS_TO_TIDY_UP = 2
_TICK_SECONDS = 0.02


def _play(load_player: Callable[[], Any], channel: socket.socket) -> None:
    """Answers each line of JSON with another."""
    for line in channel.makefile("rb"):
        request = json.loads(line)
        try:
            player = load_player()
            if "seed" in request:
                seed_generators(request.pop("seed"))
            reply = as_json(getattr(player, request.pop("do"))(**request))
        except Exception as error:
            reply = as_json({"failure": describe(error)})
        sys.stdout.flush()
        channel.sendall(reply + b"\n")


def _play_a_gym(load_player: Callable[[], Any], channel: socket.socket) -> None:
    """It is closed however the worker ends, since it may hold a container or a session."""
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    with contextlib.suppress(SystemExit, OSError):
        _play(load_player, channel)
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
    load_player().close()


class _Workers:
    """Each has a process group, so that its own children end with it."""

    def __init__(self, play: Callable[[socket.socket], None], control: socket.socket) -> None:
        self._play = play
        self._control = control
        self._living: dict[bytes, int] = {}
        self._dying: dict[int, float] = {}  # and when each is killed

    def serve(self) -> None:
        """A worker's number starts it if a socket comes with it, and else ends it. All end with the host."""
        try:
            while True:
                if select.select([self._control], [], [], _TICK_SECONDS if self._dying else None)[0]:
                    number, descriptors, *_ = socket.recv_fds(self._control, 32, 1)
                    if not number:
                        return
                    if descriptors:
                        self._living[number] = self._fork(descriptors[0])
                    else:
                        self._end(number)
                self._sweep()
        finally:
            for number in list(self._living):
                self._end(number)
            while self._dying:
                time.sleep(_TICK_SECONDS)
                self._sweep()

    def _fork(self, descriptor: int) -> int:
        sys.stdout.flush()
        with socket.socket(fileno=descriptor) as channel:
            channel.set_inheritable(False)
            if child := os.fork():
                os.setpgid(child, child)
                return child
            try:
                os.setpgid(0, 0)
                self._control.close()
                # OpenMP's threads are not forked, and it would wait for them.
                if torch := sys.modules.get("torch"):
                    torch.set_num_threads(1)
                self._play(channel)
            finally:
                os._exit(0)

    def _end(self, number: bytes) -> None:
        group = self._living.pop(number)
        self._dying[group] = time.monotonic() + _SECONDS_TO_TIDY_UP
        os.killpg(group, signal.SIGTERM)

    def _sweep(self) -> None:
        for group, deadline in list(self._dying.items()):
            with contextlib.suppress(ChildProcessError):
                os.waitpid(group, os.WNOHANG)
            try:
                os.killpg(group, signal.SIGKILL if time.monotonic() > deadline else 0)
                is_gone = time.monotonic() > deadline + 1
            except ProcessLookupError:
                is_gone = True
            if is_gone:
                del self._dying[group]


def _readable_descriptors() -> set[int]:
    found = set()
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError):
            if fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE != os.O_WRONLY:
                found.add(descriptor)
    return found


def main() -> None:
    set_death_signal = functools.partial(ctypes.CDLL(None).prctl, _PR_SET_PDEATHSIG)
    # Only while it loads. After that it must outlive a host that is killed, to end the workers.
    set_death_signal(signal.SIGKILL)
    setup, control = (socket.socket(fileno=int(argument)) for argument in sys.argv[1:])
    for channel in (setup, control):
        channel.set_inheritable(False)
    try:
        with setup, setup.makefile("rb") as request:
            sys.path[:], options, pickled, loads_in_each = pickle.load(request)
            loader = Loader(pickled)
            load_player = functools.cache(lambda: player_of(options, loader))
            before = _readable_descriptors()
            try:
                if not loads_in_each:
                    load_player()
            except Exception as error:
                setup.sendall(as_json({"failure": describe(error)}) + b"\n")
                return
            # Workers would share a connection, and lack a thread.
            can_fork = _readable_descriptors() <= before and threading.active_count() == 1
            set_death_signal(0)
            setup.sendall(
                as_json({"fingerprint": loader.digest.hexdigest()[:16], "can_fork": can_fork}) + b"\n"
            )
        _Workers(functools.partial(_play_a_gym if options.gym else _play, load_player), control).serve()
    finally:
        os.killpg(0, signal.SIGKILL)
