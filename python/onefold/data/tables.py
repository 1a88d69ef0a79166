"""The rows of CSV, TSV, Parquet and Arrow files, each as JSON."""

import ast
import base64
import contextlib
import csv
import io
import itertools
import json
import re
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import IO, Any, NamedTuple

from onefold.errors import RefusedError, UnknownColumnsError

_SEPARATORS = ",\t;|"
# Of a table with one column, whose cells may hold any of the others.
_NO_SEPARATOR = "\x1f"
_LINES_SEARCHED_FOR_THE_HEADER = 100
_ROWS_IN_A_BATCH = 64
_COLUMNS_WITH_IMAGES = ("images", "image", "messages", "conversations", "prompt", "chosen", "rejected")
_UNDECODED_BYTE = re.compile("[\udc80-\udcff]")
_FENCE = re.compile(r"```\w*")
# NumPy prints no comma between the items of an array. Unclosed strings match too, to keep the time linear.
_STRING_OR_NUMPYS_GAP = re.compile(r"""('(?:[^'\\]|\\.)*'?|"(?:[^"\\]|\\.)*"?)|(?<=\})\s+(?=\{)""")


@dataclass(frozen=True)
class Hints:
    name: str
    encoding: str
    columns: list[str]
    nested_columns: list[str]
    largest_row: int

    def known_among(self, names: Iterable[str]) -> int:
        known = {_plain(part) for column in self.columns for part in (column, column.partition(".")[0])}
        return len(set(map(_plain, names)) & known - {""})


class TableRow(NamedTuple):
    place: str
    json: str
    problem: str = ""


@dataclass(frozen=True)
class Header:
    line: int
    names: list[str]
    dialect: dict[str, Any]


def find_header(head: str, hints: Hints, is_whole: bool) -> Header | None:
    """The line and the separator that give the most known columns. Whatever is above it is a title."""
    lines = head.replace("\0", "").split("\n", _LINES_SEARCHED_FOR_THE_HEADER)[
        :_LINES_SEARCHED_FOR_THE_HEADER
    ]
    csv.field_size_limit(hints.largest_row)
    candidates = [
        (number, separator, _cells(line, separator))
        for number, line in enumerate(lines, 1)
        for separator in _SEPARATORS
    ]
    # Below a perfect header, a line that only mentions known names is data.
    perfect = [found for found in candidates if found[2] and hints.known_among(found[2]) == len(found[2])]
    if perfect and perfect[0][0] == 1:
        candidates = perfect
    number, separator, names = max(candidates, key=lambda found: hints.known_among(found[2]))
    if not hints.known_among(names):
        return None
    line = lines[number - 1]
    # With a space after each separator, as people type it.
    is_spaced = all(
        len(cells) > 1 and cells[1].startswith(" ")
        for cells in (
            next(csv.reader([text], delimiter=separator), []) for text in lines[number - 1 : number + 1]
        )
    )
    dialect: dict[str, Any] = {
        "delimiter": separator if len(names) > 1 else _NO_SEPARATOR,
        "skipinitialspace": is_spaced,
    }
    body = head.split("\n", number)[-1]
    if separator == "\t" and '"' not in line and not _is_quoted_as_csv(body, dialect, is_whole):
        dialect["quoting"] = csv.QUOTE_NONE
    return Header(number, [name.strip() for name in names], dialect)


def separated_rows(text: IO[str], header: Header, hints: Hints) -> Iterator[TableRow]:
    for name in header.names:
        if header.names.count(name) > 1 and hints.known_among([name]):
            raise RefusedError(f'{hints.name} line {header.line}: two columns are named "{name}"; rename one')
    nested = _NestedColumns(header.names, hints)
    known = [name for name in header.names if hints.known_among([name])]
    reader = csv.reader(
        itertools.islice(_lines(text, hints), header.line, None), strict=True, **header.dialect
    )
    while True:
        place = f"line {header.line + reader.line_num + 1}"
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            # Where a cell ends is not known, so neither is where the next row starts.
            raise RefusedError(
                f"{hints.name} {place}: a quoted cell does not end as it should ({error}); "
                'put such a cell in quotes, and write a quote within it as ""'
            ) from None
        stripped = [cell.strip().lstrip("\ufeff") for cell in cells]
        if not any(stripped) or stripped == header.names or (len(cells) == 1 and _FENCE.fullmatch(cells[0])):
            continue
        if any(stripped[len(header.names) :]):
            yield TableRow(place, "", f"the row has {len(cells)} cells, and the header {len(header.names)}")
        elif any(map(_UNDECODED_BYTE.search, cells)):
            remedy = "--data-encoding reads other encodings, such as gbk or cp1252"
            yield TableRow(place, "", f"the row is not {hints.encoding or 'UTF-8'} ({remedy})")
        else:
            row = {name: _unpadded(cell) for name, cell in zip(header.names, cells, strict=False) if name}
            # That is how tables write a missing value.
            missing = {name: None for name in known if row.get(name) == ""}
            yield nested.table_row(place, row | missing)


def parquet_rows(stream: IO[bytes], hints: Hints) -> Iterator[TableRow]:
    import pyarrow.parquet

    file = pyarrow.parquet.ParquetFile(stream, buffer_size=2**20, pre_buffer=False)
    # A group at a time: a batch of nested columns cannot span two.
    batches = (
        batch
        for group in range(file.num_row_groups)
        for batch in file.iter_batches(_ROWS_IN_A_BATCH, row_groups=[group], use_threads=False)
    )
    return _rows_of_batches(_checked(file.schema_arrow, hints), batches, hints)


def arrow_rows(stream: IO[bytes], hints: Hints, is_stream: bool) -> Iterator[TableRow]:
    import pyarrow.ipc

    reader = (pyarrow.ipc.open_stream if is_stream else pyarrow.ipc.open_file)(stream)
    batches = reader if is_stream else map(reader.get_batch, range(reader.num_record_batches))
    return _rows_of_batches(_checked(reader.schema, hints), batches, hints)


def _checked(schema: Any, hints: Hints) -> Any:
    if not hints.known_among(schema.names):
        raise UnknownColumnsError(
            f"{hints.name} has no known column, only {', '.join(schema.names[:20])}; name them "
            "as in a row format, such as prompt and completion, or for prompts pass --input-key"
        )
    return schema


def _rows_of_batches(schema: Any, batches: Iterable[Any], hints: Hints) -> Iterator[TableRow]:
    nested = _NestedColumns(schema.names, hints)
    columns = [(column.name, column.type) for column in schema]
    numbers = itertools.count(1)
    for batch in batches:
        for start in range(0, batch.num_rows, _ROWS_IN_A_BATCH):
            for row in batch.slice(start, _ROWS_IN_A_BATCH).to_pylist():
                values = {name: as_written(row[name], kind) for name, kind in columns}
                yield nested.table_row(f"row {next(numbers)}", values)


def as_written(value: Any, kind: Any) -> Any:
    """Arrow gives every struct of a column the fields of all the others, as nulls. A field that has no other
    value anywhere is there because somebody wrote it."""
    from pyarrow import types

    if isinstance(value, dict) and types.is_struct(kind):
        return {
            field.name: as_written(value[field.name], field.type)
            for field in kind
            if value[field.name] is not None or types.is_null(field.type)
        }
    if isinstance(value, list) and types.is_map(kind):
        return {str(key): as_written(item, kind.item_type) for key, item in value}
    if isinstance(value, list) and hasattr(kind, "value_type"):
        return [as_written(item, kind.value_type) for item in value]
    if isinstance(value, str) and getattr(kind, "extension_name", "") == "arrow.json":
        return json.loads(value)
    return value


class _NestedColumns:
    """Those in which a list or an object may be written as text, in JSON or as pandas prints it."""

    def __init__(self, names: list[str], hints: Hints) -> None:
        nested = set(map(_plain, hints.nested_columns))
        self._always = [name for name in names if _plain(name) in nested]
        self._if_messages = [
            name for key in ("prompt", "completion") for name in names if _plain(name) == key
        ]
        self._with_images = [name for name in names if _plain(name) in _COLUMNS_WITH_IMAGES]
        self._answers = [name for name in names if _plain(name) in ("chosen", "rejected")]

    def table_row(self, place: str, row: dict[str, Any]) -> TableRow:
        for name in self._always:
            if isinstance(row.get(name), str):
                row[name] = _literal(row[name]) if row[name].strip() else None
        # A text prompt may well ask for messages as its answer.
        for name in self._if_messages:
            if not _is_messages(value := _literal(row.get(name))):
                break
            row[name] = value
        # An answer may be JSON itself.
        for name in self._answers:
            value = _literal(row.get(name))
            if _is_turn(value[0] if isinstance(value, list) and value else value):
                row[name] = value
        for name in row.keys() & self._with_images:
            row[name] = _with_data_urls(row[name])
        return TableRow(place, json.dumps(row, default=_as_text, skipkeys=True))


def _literal(cell: Any) -> Any:
    if isinstance(cell, str) and cell.lstrip().startswith(("[", "{")):
        for parse in (json.loads, _python_literal):
            try:
                with warnings.catch_warnings():
                    warnings.simplefilter("ignore")
                    return parse(cell.strip())
            except (MemoryError, RecursionError, SyntaxError, TypeError, ValueError):
                continue
    return cell


def _python_literal(text: str) -> Any:
    return ast.literal_eval(_STRING_OR_NUMPYS_GAP.sub(lambda found: found[1] or ", ", text))


def _is_turn(value: Any) -> bool:
    return isinstance(value, dict) and (
        value.keys() >= {"role", "content"} or value.keys() >= {"from", "value"}
    )


def _is_messages(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], dict) and "role" in value[0]


def data_url(image: bytes) -> str:
    return "data:image/*;base64," + base64.b64encode(image).decode()


def _with_data_urls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _with_data_urls(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_with_data_urls, value))
    is_binary = isinstance(value, bytes) and (b"\0" in value or _as_text(value) is None)
    return data_url(value) if is_binary else value


def _as_text(value: Any) -> str | None:
    """Dates and decimals, and bytes where they are text rather than, say, an image."""
    try:
        return value.decode() if isinstance(value, bytes) else str(value)
    except UnicodeError:
        return None


def _plain(name: str) -> str:
    return re.sub(r"[\s_-]", "", name).lower()


def _cells(line: str, separator: str) -> list[str]:
    return next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])


def _unpadded(cell: str) -> str:
    """Spaces on both sides are padding. On one side they may be meant, as before a completion."""
    return cell.strip(" ") if cell.startswith(" ") and cell.endswith(" ") and "\n" not in cell else cell


def _is_quoted_as_csv(body: str, dialect: dict[str, Any], is_whole: bool) -> bool:
    """Spreadsheets quote cells between tabs. Programs often do not, and then a quote is only text."""
    # The head of a file may end within a quoted cell.
    for text in [body] if is_whole else [body, body + '"']:
        with contextlib.suppress(csv.Error):
            list(csv.reader(io.StringIO(text), strict=True, **dialect))
            return True
    return False


def _lines(text: IO[str], hints: Hints) -> Iterator[str]:
    for number in itertools.count(1):
        line = text.readline(hints.largest_row + 1)
        if len(line) > hints.largest_row:
            limit = f"{hints.largest_row // 2**20} MiB"
            raise RefusedError(f"{hints.name} line {number}: the row is larger than {limit}; split it")
        if not line:
            return
        yield line
