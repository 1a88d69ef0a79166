"""Results, messages and progress. Progress is plain lines, and on a terminal a bar below them."""

import json
import sys
import time
from typing import Any

from tqdm import tqdm

from onefold.errors import printable

_SECONDS_BETWEEN_LINES = 5
# So many have a line each, however quick they are.
_FIRST_STEPS = 5
_BAR = "{desc} {n_fmt}/{total_fmt} |{bar}| {remaining} left{postfix}"


class Console:
    def __init__(self, results: list[Any] | None) -> None:
        """Results go into `results`, or else to standard output."""
        self.results = results
        self.exit_status = 0
        self.is_muted = False
        self._bar: tqdm[Any] | None = None
        self._starts: dict[str, tuple[float, int]] = {}
        self._last_line = float("-inf")

    def message(self, line: str) -> None:
        if not self.is_muted:
            tqdm.write(printable(line), file=sys.stderr)

    def emit(self, result: str, text: str) -> None:
        if self.results is not None:
            self.results += [json.loads(result)] if result != "null" else []
        elif text and not self.is_muted:
            tqdm.write(printable(text), file=sys.stdout)

    def set_exit_status(self, status: int) -> None:
        self.exit_status = status

    def progress(self, unit: str, done: int, total: int, status: str) -> None:
        has_bar = sys.stderr.isatty() and not self.is_muted
        if status or not has_bar or unit not in self._starts:
            self._print_line(unit, done, total, status)
        if has_bar:
            self._draw_bar(unit, done, total)

    def activity(self, text: str) -> None:
        if self._bar is not None:
            self._bar.set_postfix_str(text)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
        self._bar = None

    def _draw_bar(self, unit: str, done: int, total: int) -> None:
        if self._bar is None:
            self._bar = tqdm(desc=unit, initial=done, total=total, bar_format=_BAR, dynamic_ncols=True)
        self._bar.update(done - self._bar.n)
        if done == total:
            self.close()

    def _print_line(self, unit: str, done: int, total: int, status: str) -> None:
        now = time.monotonic()
        started, first = self._starts.setdefault(unit, (now, done))
        is_due = done == total or now - self._last_line >= _SECONDS_BETWEEN_LINES
        if done == first or not (is_due or (status and done <= first + _FIRST_STEPS)):
            return
        self._last_line = now
        left = tqdm.format_interval((now - started) * (total - done) / (done - first))
        self.message(", ".join(filter(None, [f"{unit} {done}/{total}", status, f"{left} left"])))
