"""Rows that were passed from Python, as a file, so that ranks can read them and a saved config names them."""

import hashlib
import json
import os
import re
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from onefold.data.cache import cache_folder
from onefold.data.tables import as_written, data_url
from onefold.errors import RefusedError

DATA_OPTIONS = ("dataset", "val_dataset", "prompt_data", "eval_prompt_data", "input")
# A path, a hub id, or anything that ends as the name of a data file does.
_LIKE_A_SPEC = re.compile(
    r"[\w.~/:-]*[^\W\d][\w.~:-]*/\S+|/\S+|.*\.(n?d?json\w*|[ct]sv|parquet|arrow|gz|txt)([#@].*)?"
)


def are_prompts(value: Any) -> bool:
    """Whether it is a list of texts, and not of data specs. A file that is missing is never taken for one."""
    if not isinstance(value, list | tuple) or not value or not all(isinstance(item, str) for item in value):
        return False
    return not any(
        os.path.exists(re.split("[#@]", item)[0]) or _LIKE_A_SPEC.fullmatch(item) for item in value
    )


def as_specs(option: str, value: Any) -> Any:
    """`value` is specs, rows, or a list of either."""
    if hasattr(value, "to_dict") and hasattr(value, "itertuples"):  # a pandas table
        value = value.to_dict("records")
    elif hasattr(getattr(value, "features", None), "arrow_schema"):  # a datasets.Dataset
        columns = {column.name: column.type for column in value.features.arrow_schema}
        if "Image(" in repr(value.features):  # Undecoded, a photo is a tenth the size.
            value = (row for table in value.with_format("arrow").iter(64) for row in table.to_pylist())
        value = ({name: as_written(cell, columns[name]) for name, cell in row.items()} for row in value)
    if isinstance(value, str) or not isinstance(value, Iterable):
        return value
    if isinstance(value, Mapping):
        raise RefusedError(f"{option} is one mapping; pass a list of rows")
    if isinstance(value, list | tuple) and not any(isinstance(item, Mapping) for item in value):
        if not value and option in ("dataset", "prompt_data", "input"):
            raise RefusedError(f"{option} is an empty list; pass at least one row")
        return [as_specs(option, item) for item in value]
    items = iter(value)
    first = next(items, None)
    if not isinstance(first, Mapping):
        return as_specs(option, [] if first is None else [first, *items])
    try:
        return _write(option, first, items)
    except OSError as error:
        raise RefusedError(
            f"cannot keep the rows of {option}: {error}; set ONEFOLD_CACHE to another folder"
        ) from None


def _write(option: str, first: Any, rest: Iterable[Any]) -> Path:
    """Under the digest of its contents, so that the same rows resume a run."""
    folder = cache_folder() / "rows"
    folder.mkdir(parents=True, exist_ok=True)
    digest = hashlib.sha256()
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        with Path(scratch, "rows").open("wb") as file:
            for index, row in enumerate(row for rows in ([first], rest) for row in rows):
                try:
                    line = json.dumps(row, default=_as_json).encode() + b"\n"
                except (RecursionError, TypeError, ValueError) as error:
                    raise RefusedError(
                        f"{option}[{index}]: {error}; keep to text, numbers, lists and dicts"
                    ) from None
                digest.update(line)
                file.write(line)
        path = folder / digest.hexdigest()[:16] / f"{option}.jsonl"
        path.parent.mkdir(mode=0o700, exist_ok=True)
        return Path(scratch, "rows").replace(path)


def _as_json(value: Any) -> Any:
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, bytes):
        return data_url(value)
    if isinstance(value, Path):
        return str(value.absolute())
    if hasattr(value, "getbands"):  # Pillow's
        from onefold.data.images import as_data_url

        return as_data_url(value)
    if hasattr(value, "tolist"):  # NumPy's and torch's
        return value.tolist()
    if hasattr(value, "isoformat"):
        return value.isoformat()
    raise TypeError(f"it holds a {type(value).__name__}")
