"""A model's tokenizer and chat template. src/data/tokenizer.h describes each method."""

import hashlib
import json
import re
from collections.abc import Callable
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.nodes
import jinja2.parser
import jinja2.sandbox
import tokenizers

from onefold.data import tokenizer_files
from onefold.data.token_texts import token_texts
from onefold.errors import BadRowError, RefusedError


class Tokenizer:
    def __init__(self, folder: Path, applies_config: bool, warn: Callable[[str], None]) -> None:
        self._folder = folder
        self._breaking: Any = None
        try:
            config = tokenizer_files.read_config(folder)
            self._tokenizer = tokenizer_files.build(folder, config if applies_config else None)
            self._class_name = tokenizer_files.class_name(folder, config)
            self._sources = _template_sources(folder, config)
        except Exception as error:  # tokenizers raises plain Exception.
            raise RefusedError(
                f"cannot read the tokenizer in {folder}: {error}; copy its files again, or load and save it "
                "with transformers"
            ) from None
        self._named_tokens = tokenizer_files.named_tokens(config)
        self._check_added_ends(config, warn)

    def _check_added_ends(self, config: dict[str, Any], warn: Callable[[str], None]) -> None:
        ids = self._tokenizer.encode("a").ids
        for end, place in (("bos", 0), ("eos", -1)):
            token = self._tokenizer.token_to_id(self._named_tokens.get(f"{end}_token", ""))
            stated = config.get(f"add_{end}_token")
            if stated is not None and token is not None and stated != (ids[place] == token):
                warn(
                    f'warning: "add_{end}_token" in {self._folder / "tokenizer_config.json"} contradicts '
                    "tokenizer.json, which decides, as in transformers 5; it matters only without a chat "
                    "template"
                )

    def encode(self, text: str, add_special_tokens: bool) -> tuple[list[int], list[tuple[int, int]]]:
        encoding = self._tokenizer.encode(text, add_special_tokens=add_special_tokens)
        return encoding.ids, encoding.offsets

    def encode_with_breaks(self, text: str, mark: str) -> tuple[list[int], list[tuple[int, int]]]:
        if self._breaking is None:
            # Added tokens are then matched in the raw text, before the normalizer drops the marks.
            parts = json.loads(self._tokenizer.to_str())
            for token in parts["added_tokens"]:
                token["normalized"] = False
            steps = [{"type": "Replace", "pattern": {"String": mark}, "content": ""}, parts["normalizer"]]
            parts["normalizer"] = {"type": "Sequence", "normalizers": list(filter(None, steps))}
            self._breaking = tokenizers.Tokenizer.from_str(json.dumps(parts))
        encoding = self._breaking.encode(text, add_special_tokens=False)
        return encoding.ids, encoding.offsets

    def token_texts(self) -> list[bytes]:
        return token_texts(self._tokenizer)

    def control_tokens(self) -> dict[str, int]:
        added = self._tokenizer.get_added_tokens_decoder()
        templates = "".join(self._sources.values())
        return {
            token.content: index
            for index, token in added.items()
            if token.special or (token.content.strip() and token.content in templates)
        }

    def decode(self, ids: list[int], keep_special_tokens: bool) -> str:
        return str(self._tokenizer.decode(ids, skip_special_tokens=not keep_special_tokens))

    def special_tokens(self) -> dict[str, int]:
        added = self._tokenizer.get_added_tokens_decoder()
        return {token.content: index for index, token in added.items() if token.special}

    def vocabulary(self) -> dict[str, int]:
        return dict(self._tokenizer.get_vocab())

    def end_token(self) -> int | None:
        return self._id_of("eos_token")

    def padding_token(self) -> int | None:
        return self._id_of("pad_token")

    def _id_of(self, role: str) -> int | None:
        index: int | None = self._tokenizer.token_to_id(self._named_tokens.get(role, ""))
        return index

    def fingerprint(self) -> str:
        patterns = re.findall(r"strftime_now\(\s*[\"'](.*?)[\"']", "".join(self._sources.values()))
        facts = [self._sources, self._class_name, tokenizers.__version__, jinja2.__version__]
        paths = [self._folder / name for name in tokenizer_files.FILES]
        digest = hashlib.sha256(b"\0".join(path.read_bytes() if path.exists() else b"" for path in paths))
        digest.update(json.dumps([*facts, *map(datetime.now().strftime, patterns)]).encode())
        return digest.hexdigest()

    def has_chat_template(self) -> bool:
        return "default" in self._sources

    def render(self, variables: str) -> str:
        values = {"tools": None, "documents": None} | self._named_tokens | json.loads(variables)
        name = "tool_use" if values["tools"] and "tool_use" in self._sources else "default"
        try:
            return self._templates[name].render(values)
        except Exception as error:  # A template is a program, and can fail in any way.
            raise BadRowError(f"the chat template of {self._folder} objects: {error}") from None

    @cached_property
    def _templates(self) -> dict[str, jinja2.Template]:
        """In the dialect that transformers defines."""
        sandbox = jinja2.sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[jinja2.ext.loopcontrols, _GenerationBlock]
        )
        sandbox.filters["tojson"] = _to_json
        sandbox.globals["raise_exception"] = _raise_exception
        sandbox.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
        return {name: sandbox.from_string(source) for name, source in self._sources.items()}


class _GenerationBlock(jinja2.ext.Extension):
    """Prints the body of {% generation %}. The engine finds the assistant's turns without it."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> jinja2.nodes.Node:
        next(parser.stream)
        return jinja2.nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _template_sources(folder: Path, config: dict[str, Any]) -> dict[str, str]:
    files = {path.stem: path for path in folder.glob("additional_chat_templates/*.jinja")}
    if (folder / "chat_template.jinja").exists():
        files["default"] = folder / "chat_template.jinja"
        return {name: path.read_text(encoding="utf-8") for name, path in files.items()}
    given = (
        config.get("chat_template")
        or tokenizer_files.read_json(folder / "chat_template.json").get("chat_template")
        or []
    )
    return (
        {"default": given}
        if isinstance(given, str)
        else {entry["name"]: entry["template"] for entry in given}
    )
