"""Runs one reward function in worker processes, each call under a time limit."""

import contextlib
import json
import math
import os
import pickle
import random
import signal
import socket
import subprocess
import sys
from collections import Counter
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import cloudpickle

from onefold.errors import RefusedError, printable
from onefold.rewards.forms import Sample
from onefold.rewards.remote import without_secrets_of


class Verdict(NamedTuple):
    """See src/rewards/reward_function.h."""

    reward: float | None
    failure: str = ""
    was_cut_short: bool = False
    traceback: str = ""
    extras: Mapping[str, float] = {}


# Loading may import large libraries, so it has a limit of its own.
_SECONDS_TO_LOAD = 300
_SECONDS_TO_COMPARE = 5
# A prompt is given up after this many time-outs with no success, and a batch after as many such prompts.
_TIMEOUTS_OF_A_PROMPT = 4
_HOPELESS_PROMPTS = 32
# After this many in a row each prompt gets one call, until one succeeds.
_TIMEOUTS_IN_A_ROW = 16

# A file in the working directory must not stand in for a module that the worker needs.
_WORKER_PROGRAM = f"import sys; del sys.path[0]; from {__package__}.worker import main; main()"


class _CallError(Exception):
    def __init__(self, reason: str, traceback: str = "") -> None:
        super().__init__(reason)
        self.traceback = traceback


class _CutShortError(_CallError):
    pass


class _TimeLimitError(_CutShortError):
    pass


@dataclass
class _Attempts:
    """Of one batch, by group."""

    timeouts: Counter[str] = field(default_factory=Counter)
    succeeded: set[str] = field(default_factory=set)


def places_by_group(samples: list[Sample]) -> list[list[int]]:
    places: dict[str, list[int]] = {}
    for place, sample in enumerate(samples):
        places.setdefault(str(sample["group"]), []).append(place)
    return list(places.values())


class _Worker:
    def __init__(self) -> None:
        self._channel, theirs = socket.socketpair()
        with theirs:
            # In a process group of its own, Ctrl-C does not reach it, and its children die with it.
            # What it prints goes to standard error.
            self._process = subprocess.Popen(
                [sys.executable, "-c", _WORKER_PROGRAM, str(theirs.fileno())],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=2,
                start_new_session=True,
                env={"RANK": "0", **os.environ},
            )
        self._replies = self._channel.makefile("rb")
        self.alive = True

    def call(self, request: Any, seconds: float) -> Any:
        try:
            self._channel.settimeout(seconds)
            self._channel.sendall(pickle.dumps(request))
            reply = json.loads(self._replies.readline())
        except TimeoutError:
            self.close()
            raise _TimeLimitError(f"it took more than {seconds:g} s") from None
        except (OSError, ValueError):
            self.close()
            raise _CutShortError("its process died") from None
        if "error" in reply:
            raise _CallError(reply["error"], reply.get("traceback", ""))
        return reply["result"]

    def kill(self) -> None:
        if self.alive:
            self.alive = False
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)

    def close(self) -> None:
        self.kill()
        self._process.wait(timeout=_SECONDS_TO_LOAD)
        self._replies.close()
        self._channel.close()


class RewardPool:
    def __init__(
        self,
        source: str,
        function: Callable[..., Any] | None,
        options: dict[str, Any],
        stop_requested: Callable[[], int],
        waiting: Callable[[], contextlib.AbstractContextManager[None]],
        say: Callable[[str], None],
    ) -> None:
        self._waiting = waiting
        self._say = say
        self._name = source.rpartition(":")[2]
        self._has_checked_labels = ":" not in source
        # Most jobs never need the library, so it is loaded on the first call.
        is_library = source == "math_verify"
        self._seconds = min(options["reward_timeout"], _SECONDS_TO_COMPARE if is_library else math.inf)
        self._url = options["rm_url"]
        self._stop_requested = stop_requested
        self._threads = ThreadPoolExecutor(options["reward_workers"])
        self._workers: set[_Worker] = set()
        self._idle: list[_Worker] = []
        self._timeouts_in_a_row = 0
        self._takes_a_batch, self._takes_labels, self._fingerprint = False, False, ""
        try:
            self._setup = (
                sys.path,
                source,
                None if function is None else cloudpickle.dumps(function),
                options,
            )
            if not is_library:
                self._idle.append(self._start_worker())
        except (_CallError, TypeError, pickle.PicklingError) as error:
            self.close()
            raise RefusedError(f"cannot load the reward {source}: {self._shown(error)}") from None

    def fingerprint(self) -> str:
        return self._fingerprint

    def score(self, samples: str) -> list[Verdict]:
        rows = json.loads(samples)
        self._check_labels(rows)
        groups = places_by_group(rows)
        # So that those on which a batch is given up stand for all of it.
        if len(groups) > _HOPELESS_PROMPTS:
            random.Random(0).shuffle(groups)
        batches = groups if self._takes_a_batch else [[place] for group in groups for place in group]
        attempts = _Attempts()
        futures = [
            self._threads.submit(self._score_batch, [rows[place] for place in batch], attempts)
            for batch in batches
        ]
        with self._waiting():
            while wait(futures, timeout=0.1).not_done:
                if self._stop_requested():
                    for worker in self._workers.copy():
                        worker.kill()
        verdicts = {
            place: verdict
            for batch, future in zip(batches, futures, strict=True)
            for place, verdict in zip(batch, future.result(), strict=True)
        }
        return [verdicts[place] for place in range(len(rows))]

    def close(self) -> None:
        for worker in self._workers.copy():
            worker.close()
        self._threads.shutdown(cancel_futures=True)

    def _check_labels(self, samples: list[Sample]) -> None:
        is_first, self._has_checked_labels = not self._has_checked_labels, True
        if is_first and self._takes_labels and samples and all(sample["label"] is None for sample in samples):
            self._say(
                f"warning: the reward {self._name} takes a label, and gets None; if one of the columns "
                f"{', '.join(samples[0]['row'])} has the labels, name it with --label-key"
            )

    def _start_worker(self) -> _Worker:
        worker = _Worker()
        self._workers.add(worker)
        try:
            self._takes_a_batch, self._takes_labels, fingerprint = worker.call(
                self._setup, max(self._seconds, _SECONDS_TO_LOAD)
            )
        except _CallError as error:
            worker.close()
            raise _CallError(str(error)) from None
        self._fingerprint = self._fingerprint or fingerprint
        return worker

    def _call(self, batch: list[Sample]) -> Any:
        try:
            worker = self._idle.pop()
        except IndexError:
            worker = self._start_worker()
        try:
            return worker.call(batch, self._seconds)
        finally:
            if worker.alive:
                self._idle.append(worker)
            else:
                self._workers.discard(worker)

    def _score_batch(self, batch: list[Sample], attempts: _Attempts) -> list[Verdict]:
        group = str(batch[0]["group"])
        if excuse := self._why_not_to_call(group, attempts):
            return [Verdict(None, f"it was not called, {excuse}")] * len(batch)
        try:
            rewards = self._call(batch)
        except _CallError as error:
            if isinstance(error, _TimeLimitError):
                attempts.timeouts[group] += 1
                self._timeouts_in_a_row += 1
            is_cut_short = isinstance(error, _CutShortError)
            failed = [Verdict(None, self._shown(error), is_cut_short, self._shown(error.traceback))] * len(
                batch
            )
            if len(batch) == 1 or self._why_not_to_call(group, attempts):
                return failed
            # One at a time, so that a sample does not take its group down with it.
            verdicts = [verdict for sample in batch for verdict in self._score_batch([sample], attempts)]
            return verdicts if any(verdict.failure for verdict in verdicts) else failed
        attempts.succeeded.add(group)
        self._timeouts_in_a_row = 0
        return [Verdict(reward, extras=extras) for reward, extras in rewards]

    def _why_not_to_call(self, group: str, attempts: _Attempts) -> str:
        if self._stop_requested():
            return "since the job is stopping"
        if not attempts.succeeded and len(attempts.timeouts) >= _HOPELESS_PROMPTS:
            return f"after time-outs on {len(attempts.timeouts)} prompts and no success"
        patience = 1 if self._timeouts_in_a_row >= _TIMEOUTS_IN_A_ROW else _TIMEOUTS_OF_A_PROMPT
        if group not in attempts.succeeded and attempts.timeouts[group] >= patience:
            return f"after it took more than {self._seconds:g} s on other answers to this prompt"
        return ""

    def _shown(self, error: Exception | str) -> str:
        return printable(without_secrets_of(self._url, str(error)))
