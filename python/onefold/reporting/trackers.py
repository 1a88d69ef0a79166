"""TensorBoard, Weights & Biases, SwanLab and ClearML."""

import importlib.util
import math
import queue
import re
import sys
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from onefold.errors import RefusedError, first_line

_SECONDS_TO_CLOSE = 60
_SECONDS_BETWEEN_FLUSHES = 10
_MOST_STEPS_BEHIND = 10_000


@dataclass(frozen=True)
class TrackedRun:
    folder: Path
    options: dict[str, Any]
    first_step: int
    identity: str  # the same after a resume

    @property
    def name(self) -> str:
        return str(self.options["run_name"] or self.folder.resolve().name)

    @property
    def hides_credentials(self) -> bool:
        return "<hidden>" in self.options.get("rm_url", "")


@dataclass(frozen=True)
class _Client:
    log: Callable[[dict[str, float], int], Any]
    close: Callable[[], Any]


def _tensorboard(run: TrackedRun) -> _Client:
    """Not through SummaryWriter, which blocks for ever once its thread has met a full disk."""
    from tensorboardX import RecordWriter, summary
    from tensorboardX.proto.event_pb2 import Event, SessionLog

    folder = run.folder / "tensorboard"
    folder.mkdir(exist_ok=True)
    seconds, nanoseconds = divmod(time.time_ns(), 10**9)
    records = RecordWriter(str(folder.absolute() / f"events.out.tfevents.{seconds}.{nanoseconds:09}"))
    flushed = -math.inf

    def write(event: Any) -> None:
        event.wall_time = time.time()
        records.write(event.SerializeToString())

    def log(values: dict[str, float], step: int) -> None:
        nonlocal flushed
        scalars = [summary.scalar(name.replace("@", "_at_"), value) for name, value in values.items()]
        write(Event(step=step, summary={"value": [scalar.value[0] for scalar in scalars]}))
        if time.monotonic() - flushed > _SECONDS_BETWEEN_FLUSHES:
            records.flush()
            flushed = time.monotonic()

    write(Event(file_version="brain.Event:2"))
    # This hides the steps that an interrupted run took after its last checkpoint.
    write(Event(step=run.first_step, session_log=SessionLog(status=SessionLog.START)))
    return _Client(log, records.close)


def _wandb(run: TrackedRun) -> _Client:
    import wandb

    client = wandb.init(
        project=run.options["project_name"],
        name=run.name,
        config=run.options,
        dir=str(run.folder),
        id=run.identity,
        resume="allow",
        settings=wandb.Settings(console="off"),
    )
    # Its own count of steps may never go back, as a resumed run's does.
    client.define_metric("*", step_metric="step")
    return _Client(lambda values, step: client.log({"step": step, **values}), client.finish)


def _swanlab(run: TrackedRun) -> _Client:
    import swanlab

    client = swanlab.init(
        project=run.options["project_name"],
        experiment_name=run.name,
        config=run.options,
        logdir=str(run.folder / "swanlog"),
        # That probe reads the command line from /proc.
        **({"settings": swanlab.Settings(probe={"runtime": False})} if run.hides_credentials else {}),
    )
    return _Client(lambda values, step: client.log(values, step=step), client.finish)


def _clearml(run: TrackedRun) -> _Client:
    import clearml

    # Else it forks, and the child hangs if another thread held a lock. It has no argument for this.
    clearml.Task._report_subprocess_enabled = False
    task = clearml.Task.init(
        project_name=run.options["project_name"],
        task_name=run.name,
        reuse_last_task_id=False,
        auto_connect_arg_parser=False,
        auto_connect_frameworks=False,
        auto_connect_streams=False,
    )
    task.set_parameters_as_dict(run.options)

    def log(values: dict[str, float], step: int) -> None:
        for name, value in values.items():
            task.get_logger().report_scalar(name, run.name, value, step)

    return _Client(log, task.close)


_EXTRAS = {"wandb": _wandb, "swanlab": _swanlab, "clearml": _clearml}
_SERVICES = {"tensorboard": _tensorboard} | _EXTRAS


def check_installed(names: list[str]) -> None:
    for name in names:
        if name in _EXTRAS and importlib.util.find_spec(name) is None:
            raise RefusedError(f"--report-to {name} needs its client: pip install 'onefold[{name}]'")


class _Service:
    """On a thread of its own, so that a slow or failing server or disk neither stalls the run nor ends it."""

    def __init__(self, name: str, run: TrackedRun, warn: Callable[[str], None]) -> None:
        self._name = name
        self._warn = warn
        self._steps: queue.SimpleQueue[tuple[dict[str, float], int] | None] = queue.SimpleQueue()
        self._is_given_up = False
        self._thread = threading.Thread(target=self._serve, args=[run], daemon=True)
        self._thread.start()

    def log(self, values: dict[str, float], step: int) -> None:
        if self._steps.qsize() > _MOST_STEPS_BEHIND:
            self._give_up(f"it is {_MOST_STEPS_BEHIND} steps behind")
        if not self._is_given_up:
            self._steps.put((values, step))

    def close(self) -> None:
        self._steps.put(None)
        self._thread.join(_SECONDS_TO_CLOSE)
        if self._thread.is_alive():
            self._give_up(f"it has not finished within {_SECONDS_TO_CLOSE} s")

    def _serve(self, run: TrackedRun) -> None:
        try:
            client = _SERVICES[self._name](run)
            for values, step in iter(self._steps.get, None):
                client.log(values, step)
            client.close()
        except Exception as error:  # Each client has errors of its own.
            self._give_up(first_line(error))

    def _give_up(self, reason: str) -> None:
        if not self._is_given_up:
            self._is_given_up = True
            self._warn(
                f"warning: giving up on --report-to {self._name}: {reason}; metrics.jsonl has every step"
            )


class Trackers:
    def __init__(self, run: TrackedRun, warn: Callable[[str], None]) -> None:
        # Their clients record the command line.
        self._arguments = sys.argv
        if run.hides_credentials:
            sys.argv = [
                re.sub(r"(?is)https?://.*", lambda _: run.options["rm_url"], word) for word in sys.argv
            ]
        names = dict.fromkeys(run.options["report_to"])
        self._clients = [_Service(name, run, warn) for name in names if name in _SERVICES]

    def log(self, metrics: dict[str, Any]) -> None:
        values = {
            name: float(value)
            for name, value in metrics.items()
            if name != "step" and value is not None and not name.startswith("start/")  # logged as step 0
        }
        for client in self._clients:
            client.log(values, metrics["step"])

    def close(self) -> None:
        for client in self._clients:
            client.close()
        sys.argv = self._arguments
