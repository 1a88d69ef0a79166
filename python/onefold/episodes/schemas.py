"""A tool's JSON schema, from its type hints and Google-style docstring. It is the one that TRL would show."""

import contextlib
import enum
import inspect
import json
import re
import textwrap
import types
import typing
from collections.abc import Callable
from typing import Any

Schema = dict[str, Any]

_TYPE_NAMES = {
    str: "string",
    int: "integer",
    float: "number",
    bool: "boolean",
    type(None): "null",
    list: "array",
    tuple: "array",
    dict: "object",
}


def schema_of(function: Callable[..., Any], name: str) -> Schema:
    """What the docstring or the hints leave out, the schema leaves out too."""
    summary, sections = _sections(inspect.getdoc(function) or "")
    explanations = _explanations(sections.get("Args", ""))
    hints = typing.get_type_hints(function)
    parameters = [
        one
        for one in inspect.signature(function).parameters.values()
        if one.kind not in (one.VAR_POSITIONAL, one.VAR_KEYWORD)
    ]
    try:
        properties = {
            one.name: _type_of(hints.get(one.name, Any)) | explanations.get(one.name, {})
            for one in parameters
        }
    except TypeError as error:
        raise TypeError(f"{name} takes {error}; use str, int, float, bool, Literal, list or dict") from None
    arguments: Schema = {"type": "object", "properties": properties}
    if required := [one.name for one in parameters if one.default is one.empty]:
        arguments["required"] = required
    described = {"name": name, "description": summary, "parameters": arguments}
    with contextlib.suppress(KeyError, TypeError):
        described["return"] = _type_of(hints["return"]) | (
            {"description": sections["Returns"].strip()} if "Returns" in sections else {}
        )
    return {"type": "function", "function": described}


def _sections(docstring: str) -> tuple[str, dict[str, str]]:
    summary, *rest = re.split(r"\b(Args|Returns|Raises):", docstring)
    return summary.strip(), dict(zip(rest[::2], rest[1::2], strict=True))


def _explanations(section: str) -> dict[str, Schema]:
    """An argument's lines are indented further than its name, and may end with "(choices: [...])"."""
    _, *entries = re.split(r"^(\w+) *(?:\([^()\n]*\))?:", textwrap.dedent(section), flags=re.MULTILINE)
    explanations = {}
    for name, lines in zip(entries[::2], entries[1::2], strict=True):
        text = " ".join(filter(None, map(str.strip, lines.splitlines())))
        explanations[name] = {"description": text}
        if listed := re.fullmatch(r"(.*?)\s*\(choices:(.*)\)", text, re.IGNORECASE):
            explanations[name] = {"enum": json.loads(listed[2]), "description": listed[1]}
    return explanations


def _type_of(hint: Any) -> Schema:
    origin, parts = typing.get_origin(hint) or hint, typing.get_args(hint)
    if hint is Any:
        return {}
    if origin is typing.Literal:
        return _one_of(list(parts))
    if isinstance(origin, enum.EnumMeta):
        members: list[enum.Enum] = list(origin.__members__.values())
        return _one_of([member.value for member in members])
    if origin in (typing.Union, types.UnionType):
        choices = [_type_of(part) for part in parts if part is not type(None)]
        return _any_of(choices) | ({"nullable": True} if len(choices) < len(parts) else {})
    if origin not in _TYPE_NAMES:
        raise TypeError(f"a {hint}, which JSON cannot hold")
    schema: Schema = {"type": _TYPE_NAMES[origin]}
    if parts and (origin is list or ... in parts):
        schema["items"] = _type_of(parts[0])
    elif parts and origin is tuple:
        schema["prefixItems"] = list(map(_type_of, parts))
    elif parts:
        schema["additionalProperties"] = _type_of(parts[-1])
    return schema


def _one_of(values: list[Any]) -> Schema:
    names = list(dict.fromkeys(_type_of(type(value))["type"] for value in values))
    return {"type": names if len(names) > 1 else names[0], "enum": values}


def _any_of(choices: list[Schema]) -> Schema:
    if len(choices) == 1:
        return choices[0]
    if any(list(choice) != ["type"] for choice in choices):
        return {"anyOf": choices}
    names = sorted({choice["type"] for choice in choices})
    return {"type": names if len(names) > 1 else names[0]}
