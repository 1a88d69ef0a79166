"""Takes an environment, as its episode left it, to the processes of the rewards."""

import base64
import contextlib
import functools
import pickle
import sys
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

# Every episode of a round has a copy.
_MOST_BYTES = 1 << 20


def packed(environment: Any) -> str:
    """Whole if it can be, and else the attributes that can: no connection, and no large table."""
    import cloudpickle

    def pickled(value: Any) -> bytes | None:
        with contextlib.suppress(Exception):
            data: bytes = cloudpickle.dumps(value)
            return data if len(data) <= _MOST_BYTES else None
        return None

    module = sys.modules.get(type(environment).__module__)
    if module is not None and module.__name__.startswith("onefold_user_"):
        cloudpickle.register_pickle_by_value(module)
    data = pickled(environment)
    if data is None:
        attributes = {}
        for name in dir(environment):
            # A property may raise.
            with contextlib.suppress(Exception):
                if not name.startswith("__") and pickled(value := getattr(environment, name)):
                    attributes[name] = value
        data = cloudpickle.dumps(SimpleNamespace(**attributes))
    return base64.b64encode(pickle.dumps((sys.path, data))).decode()


class Environments(Sequence[Any]):
    """They are unpacked only for a reward that looks at them."""

    def __init__(self, texts: list[str]) -> None:
        self._texts = texts

    def __len__(self) -> int:
        return len(self._texts)

    def __getitem__(self, index: Any) -> Any:
        return self._unpacked[index]

    @functools.cached_property
    def _unpacked(self) -> list[Any]:
        environments = []
        for text in self._texts:
            folders, data = pickle.loads(base64.b64decode(text))
            sys.path += [folder for folder in folders if folder not in sys.path]
            environments.append(pickle.loads(data))
        return environments
