"""Starts this host's ranks through torch elastic, and stays until they have all ended."""

import contextlib
import json
import os
import pickle
import signal
import socket
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any

import cloudpickle
import torch
import torch.distributed as dist
from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs, start_processes

from onefold.board import TICK_SECONDS, Board, Countdown, Ending, Poller
from onefold.errors import FailedError, Interrupted, OnefoldError, RefusedError
from onefold.groups import is_loopback
from onefold.place import EXCHANGE_VARIABLE, FUNCTIONS_FILE, RESULTS_FILE
from onefold.rank import SHORTEST_SECONDS_TO_JOIN, job_store

# A file in the working directory must not stand in for a module that the rank needs.
_RANK_PROGRAM = "import sys; del sys.path[0]; from onefold.__main__ import main; sys.exit(main())"
# After the job has ended: for the ranks to leave by themselves, and for the other hosts to hear of it.
_GRACE_SECONDS = 5


@dataclass(frozen=True)
class Cluster:
    ranks_per_host: int
    hosts: int
    seconds: float
    host_index: int = 0
    address: str = "127.0.0.1"
    port: int = 0  # any


def launch(
    cluster: Cluster, arguments: list[str], functions: Mapping[str, Callable[..., Any]] | None
) -> list[Any]:
    """With `functions`, the call comes from Python, and the results are returned instead of printed."""
    store = _serve(cluster) if cluster.host_index == 0 else _reach(cluster)
    with tempfile.TemporaryDirectory(prefix="onefold-") as folder:
        exchange = Path(folder)
        if functions is not None:
            _pass_on(functions, exchange / FUNCTIONS_FILE)
        _Supervisor(cluster, Board(job_store(store))).run(
            arguments, _environments(cluster, store.port, exchange)
        )
        return [] if functions is None else list(json.loads((exchange / RESULTS_FILE).read_bytes()))


def _pass_on(functions: Mapping[str, Callable[..., Any]], path: Path) -> None:
    try:
        path.write_bytes(pickle.dumps((sys.path, cloudpickle.dumps(functions))))
    except (TypeError, pickle.PicklingError) as error:
        raise RefusedError(
            f"cannot send the reward to the ranks: {error}; put it in a file, and pass FILE.py:FUNCTION"
        ) from None


def _serve(cluster: Cluster) -> Any:
    try:
        if is_loopback(cluster.address):
            listener = socket.create_server(
                (cluster.address, cluster.port),
                family=socket.AF_INET6 if ":" in cluster.address else socket.AF_INET,
            )
        elif socket.has_dualstack_ipv6():
            listener = socket.create_server(("", cluster.port), family=socket.AF_INET6, dualstack_ipv6=True)
        else:
            listener = socket.create_server(("", cluster.port))
        port = listener.getsockname()[1]
        return dist.TCPStore(
            cluster.address,
            port,
            is_master=True,
            timeout=timedelta(seconds=SHORTEST_SECONDS_TO_JOIN),
            wait_for_workers=False,
            master_listen_fd=listener.detach(),
        )
    except (OSError, RuntimeError) as error:
        reason = str(error).partition("\n")[0]
        raise RefusedError(
            f"cannot listen at {cluster.address}:{cluster.port} ({reason}); "
            "check --master-addr, or choose another --master-port"
        ) from None


def _reach(cluster: Cluster) -> Any:
    seconds = max(cluster.seconds, SHORTEST_SECONDS_TO_JOIN)
    deadline = time.monotonic() + seconds
    while True:
        try:
            socket.create_connection((cluster.address, cluster.port), timeout=_GRACE_SECONDS).close()
            return dist.TCPStore(cluster.address, cluster.port, timeout=timedelta(seconds=seconds))
        except (OSError, RuntimeError) as error:
            if time.monotonic() > deadline:
                raise RefusedError(
                    f"host 0 has not answered at {cluster.address}:{cluster.port} within {seconds:g} s "
                    f"({error}); start the job there, and check --master-addr"
                ) from None
        time.sleep(TICK_SECONDS)


def _environments(cluster: Cluster, port: int, exchange: Path) -> dict[int, dict[str, str]]:
    defaults = {
        "OMP_NUM_THREADS": max(1, torch.get_num_threads() // cluster.ranks_per_host),
        "TORCH_CPP_LOG_LEVEL": "ERROR",
    }
    shared = {name: value for name, value in defaults.items() if name not in os.environ} | {
        "WORLD_SIZE": cluster.hosts * cluster.ranks_per_host,
        "LOCAL_WORLD_SIZE": cluster.ranks_per_host,
        "GROUP_WORLD_SIZE": cluster.hosts,
        "GROUP_RANK": cluster.host_index,
        "MASTER_ADDR": cluster.address,
        "MASTER_PORT": port,
        "TORCHELASTIC_USE_AGENT_STORE": True,
        "TORCHELASTIC_RESTART_COUNT": 0,
        EXCHANGE_VARIABLE: exchange,
    }
    first = cluster.host_index * cluster.ranks_per_host
    return {
        index: {
            name: str(value)
            for name, value in (shared | {"RANK": first + index, "LOCAL_RANK": index}).items()
        }
        for index in range(cluster.ranks_per_host)
    }


class _Supervisor:
    def __init__(self, cluster: Cluster, board: Board) -> None:
        self._cluster = cluster
        self._board = board
        self._processes: dict[int, Any] = {}  # by rank
        self._signals: list[int] = []
        self._all_have_finished = False

    def run(self, arguments: list[str], environments: dict[int, dict[str, str]]) -> None:
        with self._keeping_handlers() as take_signals:
            context = start_processes(
                "onefold",
                sys.executable,
                dict.fromkeys(environments, ("-c", _RANK_PROGRAM, *arguments)),
                environments,
                DefaultLogsSpecs(os.devnull),
            )
            self._processes = {
                int(environments[index]["RANK"]): handler.proc
                for index, handler in context.subprocess_handlers.items()
            }
            try:
                take_signals()
                ending = self._await_ending()
            finally:
                for process in self._processes.values():
                    process.kill()
                    process.wait(timeout=self._cluster.seconds + _GRACE_SECONDS)
                context.close()
        self._await_other_hosts()
        if isinstance(ending, OnefoldError):
            ending.is_shown_elsewhere = False
        if ending is not None:
            raise ending

    @contextlib.contextmanager
    def _keeping_handlers(self) -> Iterator[Callable[[], None]]:
        """torch elastic installs handlers for good, which would kill a rank that takes over 30 s to save."""
        numbers = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
        is_main = threading.current_thread() is threading.main_thread()
        outer = {number: signal.getsignal(number) for number in numbers if is_main}

        def install(ours: tuple[int, ...]) -> None:
            for number, handler in outer.items():
                signal.signal(number, self._on_signal if number in ours else handler or signal.SIG_DFL)

        try:
            yield lambda: install(numbers[:2])
        finally:
            install(())

    def _on_signal(self, number: int, _frame: object) -> None:
        if number == signal.SIGINT:
            if number in self._signals:
                raise Interrupted(number)
            os.write(2, b"\nstopping; press Ctrl-C again to quit at once, without saving\n")
        self._signals.append(number)

    def _await_ending(self) -> Ending | None:
        poller = Poller(self._poll, self._cluster.seconds)
        grace = Countdown(_GRACE_SECONDS)
        try:
            while any(process.poll() != 0 for process in self._processes.values()):
                ending = poller.ending()
                if ending is None:
                    grace.restart()
                elif grace.expired() or all(
                    process.poll() is not None for process in self._processes.values()
                ):
                    # Once every rank has done its work, host 0 may leave before our ranks have.
                    return None if self._all_have_finished else ending
                time.sleep(TICK_SECONDS / 10)
            return None
        finally:
            poller.close()

    def _poll(self) -> Ending | None:
        if self._signals:
            self._board.request_stop(self._signals[0])
        self._all_have_finished = (
            self._board.store.add("finished", 0) == self._cluster.hosts * self._cluster.ranks_per_host
        )
        # A rank that reports an error does so before it exits, and then this claim comes second.
        for rank, process in self._processes.items():
            if status := process.poll():
                return self._board.claim(self._ending_of(rank, status))
        return self._board.first_error()

    def _ending_of(self, rank: int, status: int) -> Ending:
        if self._signals and status > 128:
            return Interrupted(self._signals[0])
        if status == RefusedError.exit_status:
            return RefusedError(
                f"rank {rank} refused the job before it joined the others; its reason is above"
            )
        if status > 0:
            return FailedError(f"rank {rank} exited with status {status}")
        hint = "; if nobody did that, its host ran out of memory" if status == -signal.SIGKILL else ""
        return FailedError(f"rank {rank} was killed by {signal.Signals(-status).name}{hint}")

    def _await_other_hosts(self) -> None:
        """Host 0 serves the store, from which the others learn how the job ended."""
        if self._cluster.host_index == 0 and self._cluster.hosts > 1:
            time.sleep(5 * TICK_SECONDS)
