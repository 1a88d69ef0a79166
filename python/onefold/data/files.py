"""Opens what the user names: see src/host/files.h."""

import json
from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

import yaml

from onefold import engine
from onefold.data import hub, hub_data
from onefold.data.cache import cache_folder
from onefold.data.config_files import read_config
from onefold.data.data_files import DataFile
from onefold.data.tables import Hints
from onefold.data.tokenizer import Tokenizer
from onefold.errors import RefusedError
from onefold.launch.waits import Waits
from onefold.rewards.debugging import DebuggedReward
from onefold.rewards.pool import RewardPool


class Files:
    download_model = staticmethod(hub.download_model)
    cache_folder = staticmethod(cache_folder)
    build = staticmethod(engine.build)

    def __init__(
        self, functions: Mapping[str, Callable[..., Any]], warn: Callable[[str], None], waits: Waits
    ) -> None:
        self._functions = functions
        self._warn = warn
        self._waiting = waits.excused
        self._open = ExitStack()

    def close(self) -> None:
        self._open.close()

    def download_data(self, name_of_hub: str, repository: str) -> list[Path]:
        with self._waiting():
            return hub_data.download_data(name_of_hub, repository)

    def open_data(self, path: Path, hints: str) -> DataFile:
        return DataFile(path, Hints(**json.loads(hints)))

    def load_tokenizer(self, folder: Path, applies_config: bool) -> Tokenizer:
        return Tokenizer(folder, applies_config, self._warn)

    def image_codec(self) -> Any:
        from onefold.data import images

        return images

    def load_reward(self, source: str, options: str) -> RewardPool | DebuggedReward:
        function, settings = self._functions.get(source), json.loads(options)
        if function is None and source.startswith("<python"):
            raise RefusedError(f"the reward {source} was a Python function; pass it again, as reward=")
        # Only the user's have a colon.
        if settings["debug_rewards"] and ":" in source:
            return DebuggedReward(source, function, settings, self._warn)
        with self._waiting():
            pool = RewardPool(
                source, function, settings, engine.core.requested_stop, self._waiting, self._warn
            )
        return self._open.enter_context(closing(pool))

    def load_environment(self, options: str) -> Any:
        from onefold.episodes.environment import Environment
        from onefold.episodes.options import Options

        with self._waiting():
            environment = Environment(Options(**json.loads(options)), self._functions)
        return self._open.enter_context(closing(environment))

    def open_endpoint(self, options: str) -> Any:
        from onefold.serving.server import Server
        from onefold.serving.terminal import Terminal

        settings = json.loads(options)
        if "host" not in settings:
            return Terminal(settings["request"])
        return self._open.enter_context(closing(Server(**settings)))

    def read_yaml(self, path: Path) -> str:
        try:
            return json.dumps(read_config(path), default=str, allow_nan=False)
        except (TypeError, ValueError) as error:
            raise RefusedError(f"cannot read --config {path}: {error}") from None

    def to_yaml(self, value: str) -> str:
        return yaml.safe_dump(json.loads(value), sort_keys=False, allow_unicode=True)

    def read_events(self, path: Path) -> str:
        from onefold.reporting.events import read_scalars

        return json.dumps(read_scalars(path, self._warn))
