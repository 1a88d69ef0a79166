"""What the engine asks of Python. src/commands/host.h describes each method; JSON crosses as text."""

import json
import os
from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

import yaml

from onefold import engine
from onefold.console import Console
from onefold.errors import RefusedError
from onefold.hub import download
from onefold.reward_pool import RewardPool
from onefold.tokenizer import Tokenizer
from onefold.tracking import Tracking


class Host(Console, Tracking):
    def __init__(
        self, functions: Mapping[str, Callable[..., Any]] | None = None, results: list[Any] | None = None
    ) -> None:
        """`functions` are rewards, by source. Results go into `results`, or else to standard output."""
        Console.__init__(self)
        Tracking.__init__(self)
        self._functions = functions or {}
        self._results = results
        self._open = ExitStack()

    def run(self, arguments: list[str]) -> None:
        with self._open:
            self._open.callback(self.end_progress)
            self._open.callback(self.end_tracking)
            engine.run([os.fsencode(argument) for argument in arguments], self)

    def download(self, repository: str, with_weights: bool) -> Path:
        return download(repository, with_weights)

    def load_tokenizer(self, folder: Path) -> Tokenizer:
        return Tokenizer(folder)

    def load_reward(self, source: str, options: str) -> RewardPool:
        pool = RewardPool(source, self._functions.get(source), json.loads(options), engine.stop_requested)
        return self._open.enter_context(closing(pool))

    def read_yaml(self, path: Path) -> str:
        try:
            return json.dumps(yaml.safe_load(path.read_bytes()), default=str, allow_nan=False)
        except (OSError, TypeError, ValueError, yaml.YAMLError) as error:
            raise RefusedError(f"cannot read --config {path}: {' '.join(str(error).split())}") from None

    def to_yaml(self, value: str) -> str:
        return yaml.safe_dump(json.loads(value), sort_keys=False, allow_unicode=True)

    def emit(self, result: str, text: str) -> None:
        if self._results is None:
            if text:
                self.print_result(text)
        elif result != "null":
            self._results.append(json.loads(result))
