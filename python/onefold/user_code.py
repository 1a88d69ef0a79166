"""Loads a user's functions and classes, in a worker process."""

import functools
import importlib
import importlib.util
import sys
import traceback
from pathlib import Path
from types import ModuleType

_PACKAGE = Path(__file__).parent


@functools.cache
def load_module(location: str) -> ModuleType:
    """`location` is FILE.py or package.module."""
    spec = importlib.util.spec_from_file_location(f"onefold_user_{Path(location).stem}", location)
    if spec is None or spec.loader is None:
        if not location.startswith(f"{__package__}."):
            sys.path.append(str(Path.cwd()))
        return importlib.import_module(location)
    sys.path.insert(0, str(Path(location).resolve().parent))
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def describe(error: Exception) -> str:
    """With the line of the user's own code from which it came."""
    theirs = [frame for frame in _frames_of(error) if Path(frame.filename).exists()]
    place = f" ({Path(theirs[0].filename).name} line {theirs[0].lineno})" if theirs else ""
    return f"{type(error).__name__}: {error}{place}"


def traceback_of(error: Exception) -> str:
    """As Python prints it, from where the user's code begins. Empty if it never did."""
    if not (frames := _frames_of(error)):
        return ""
    whole = traceback.TracebackException.from_exception(error)
    whole.stack = traceback.StackSummary.from_list(frames)
    return "".join(whole.format())


def _frames_of(error: Exception) -> list[traceback.FrameSummary]:
    return [
        frame
        for frame in traceback.extract_tb(error.__traceback__)
        if not Path(frame.filename).is_relative_to(_PACKAGE) and Path(frame.filename).parent.name != "asyncio"
    ]
