"""Writes docs/options.md and the Python API's types from the options' one declaration, in the engine."""

from pathlib import Path
from typing import Any

from onefold.api import CODE_OPTIONS
from onefold.data.given_rows import DATA_OPTIONS
from onefold.host import Host

ROOT = Path(__file__).resolve().parent.parent
COMMANDS = [
    "sft",
    "dpo",
    "rm",
    "distill",
    "grpo",
    "generate",
    "serve",
    "chat",
    "score",
    "inspect",
    "grade",
    "export",
    "doctor",
    "compare",
    "bench",
]
SCALARS = {"N": "int", "X": "float", "[true|false]": "bool", "JSON": "dict[str, Any] | str", "PATH": "Path"}

PAGE = """# Options

`make docs` writes this page from the declarations in `src/commands`. `onefold COMMAND --help` prints a
command's own options, and [runs.md](runs.md#options) says how to give them. `plan` takes
its job's, and [a few more](plan.md). The names of other programs are in [moving.md](moving.md).
"""
MODULE = '''"""The keyword arguments of each command. `make docs` writes this file."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypedDict

Path = str | os.PathLike[str]
Rows = Iterable[Mapping[str, Any]]
Data = Path | Rows | Sequence[Path | Rows]
Code = Path | Callable[..., Any] | Mapping[str, Callable[..., Any]]
'''

Option = dict[str, Any]


def options_of(command: str) -> list[Option]:
    results: list[Any] = []
    Host(results=results).run([*command.split(), "--help"])
    return list(results[0]["options"])


def manual(options: dict[str, list[Option]]) -> str:
    """An option stands once for all the commands in which it is the same."""
    sections: dict[str, dict[str, list[str]]] = {}
    for command, declared in options.items():
        for option in declared:
            usage = ", ".join(f"--{name}" for name in option["names"]) + " " + option["value"]
            cells = [f"`{usage}`", option["help"]]
            row = " | ".join(cell.replace("|", r"\|") for cell in cells)
            sections.setdefault(option["section"], {}).setdefault(row, []).append(command)
    lines = [PAGE.rstrip()]
    for section, rows in sections.items():
        lines += ["", f"## {section}", "", "| Option | Meaning | Commands |", "|---|---|---|"]
        lines += [f"| {row} | {', '.join(commands)} |" for row, commands in rows.items()]
    return "\n".join(lines) + "\n"


def type_of(name: str, value: str) -> str:
    if name in DATA_OPTIONS:
        return "Data"
    one = "Code" if name in CODE_OPTIONS else SCALARS.get(value.removesuffix("..."), "str")
    return f"{one} | Sequence[{one}]" if value.endswith("...") else one


def module(options: dict[str, list[Option]]) -> str:
    classes = []
    for command, declared in options.items():
        lines = [f"class {command.title()}(TypedDict, total=False):", "    config: Path | None"]
        for option in declared:
            names = [name.replace("-", "_") for name in option["names"]]
            lines += [f"    {name}: {type_of(name, option['value'])} | None" for name in names]
        classes.append("\n".join(lines) + "\n")
    return "\n\n".join([MODULE, *classes])


def generated_files() -> dict[Path, str]:
    options = {command: options_of(command) for command in COMMANDS}
    return {
        ROOT / "docs/options.md": manual(options),
        ROOT / "python/onefold/option_types.py": module(options),
    }


if __name__ == "__main__":
    for path, text in generated_files().items():
        path.write_text(text, encoding="utf-8")
