"""What the engine asks of Python. The headers in src/host describe each method; JSON crosses as text."""

import os
from collections.abc import Callable, Mapping
from contextlib import closing
from pathlib import Path
from typing import Any

from onefold import engine
from onefold.console import Console
from onefold.data.files import Files
from onefold.devices.graphs import GraphPool
from onefold.errors import FailedError, Interrupted, as_text
from onefold.launch.cluster import Cluster
from onefold.launch.waits import Waits
from onefold.reporting.observer import RunObserver


class Host:
    def __init__(
        self, functions: Mapping[str, Callable[..., Any]] | None = None, results: list[Any] | None = None
    ) -> None:
        """`functions` are the user's, by source. Results go into `results`, or else to standard output."""
        waits = Waits()
        self._functions = functions or {}
        self.console = Console(results)
        self.files = Files(self._functions, self.console.message, waits)
        self.cluster = Cluster(self.console, waits)
        self.observer = RunObserver(self.console.message, waits)
        self.ascend = engine.ascend.Runtime()

    def graph_pool(self, device: str) -> GraphPool:
        return GraphPool(device)

    def run(self, arguments: list[str]) -> int:
        """Returns the exit status."""
        try:
            with closing(self.files), closing(self.console):
                engine.core.run([os.fsencode(argument) for argument in arguments], self)
            if self.cluster.launch_request:
                self._launch(arguments, **self.cluster.launch_request)
            self.cluster.finish()
        except BaseException as error:
            first = self.cluster.fail(error)
            if self.observer.folder:
                # Our launcher is about to end the rank, and writes that report itself.
                self._record_ending(self.observer.folder, first, with_report=not self.cluster.is_launched)
                self.observer.close()
            raise first from first.__cause__
        return self.console.exit_status

    def _launch(self, arguments: list[str], ranks: dict[str, Any], run_folder: str | None) -> None:
        from onefold.launch import launcher

        request = launcher.Request.completed(**ranks)
        folder = Path(run_folder or os.devnull)
        before = engine.core.read_status(os.fsencode(folder))
        functions = None if self.console.results is None else self._functions
        try:
            results, self.console.exit_status = launcher.launch(request, arguments, functions)
        except (FailedError, Interrupted) as error:
            if request.host_index == 0 and engine.core.read_status(os.fsencode(folder)) != before:
                self._record_ending(folder, error, with_report=True)
            raise
        if self.console.results is not None:
            self.console.results += results

    def _record_ending(self, folder: Path, error: BaseException, with_report: bool) -> None:
        state, text = ("stopped", "") if isinstance(error, KeyboardInterrupt) else ("failed", as_text(error))
        engine.core.record_ending(
            os.fsencode(folder), state, text.encode(errors="replace"), with_report, self
        )
