"""Builds a model's tokenizer from its files, as transformers' AutoTokenizer does."""

import json
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import AddedToken

FILES = ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json")
_USUAL_NAMES = [f"{name}_token" for name in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")]
_PROPERTIES = ("single_word", "lstrip", "rstrip", "normalized", "special")


def read_json(path: Path) -> dict[str, Any]:
    return dict(json.loads(path.read_bytes())) if path.exists() else {}


def read_config(folder: Path) -> dict[str, Any]:
    """The older files count only where the config does not list the added tokens itself."""
    config = read_json(folder / "tokenizer_config.json")
    if "added_tokens_decoder" in config:
        return config
    added = read_json(folder / "added_tokens.json")
    config |= read_json(folder / "special_tokens_map.json")
    special = {_content(token) for token in _special_tokens(config)}
    return config | {
        "added_tokens_decoder": {
            index: {"content": text, "special": text in special, "normalized": text not in special}
            for text, index in added.items()
        },
        "lists_its_tokens": False,
    }


def named_tokens(config: dict[str, Any]) -> dict[str, str]:
    return {name: _content(token) for name, token in _named_tokens(config).items()}


def class_name(folder: Path, config: dict[str, Any]) -> str:
    if read_json(folder / "config.json").get("model_type") == "mistral":
        return "TokenizersBackend"
    return str(config.get("tokenizer_class")).removesuffix("Fast")


def build(folder: Path, config: dict[str, Any] | None) -> Any:
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.no_truncation()
    tokenizer.no_padding()
    if config is None:
        return tokenizer
    _follow_its_class(tokenizer, config, class_name(folder, config))
    known = {token.content for token in tokenizer.get_added_tokens_decoder().values()}
    for _, token in sorted(config["added_tokens_decoder"].items(), key=lambda entry: int(entry[0])):
        if config.get("lists_its_tokens", True) or token["content"] not in known:
            tokenizer.add_tokens([_added_token(token)])
            known.add(token["content"])
    for token in _special_tokens(config):
        if _content(token) not in known:
            tokenizer.add_special_tokens([_added_token(token) if isinstance(token, dict) else token])
    tokenizer.encode_special_tokens = bool(config.get("split_special_tokens"))
    return tokenizer


def _follow_its_class(tokenizer: Any, config: dict[str, Any], name: str) -> None:
    adds_a_space = config.get("add_prefix_space")
    is_byte_level = isinstance(tokenizer.decoder, tokenizers.decoders.ByteLevel)
    if name == "LlamaTokenizer" and not is_byte_level:
        scheme = "never" if adds_a_space is False else "always" if config.get("legacy") else "first"
        tokenizer.normalizer = None
        tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
    elif adds_a_space and is_byte_level and tokenizer.decode(tokenizer.encode("a").ids) == "a":
        raise ValueError('its config has "add_prefix_space", and tokenizer.json adds none')
    if config.get("fix_mistral_regex"):
        raise ValueError('its config has "fix_mistral_regex", which would change tokenizer.json')


def _named_tokens(config: dict[str, Any]) -> dict[str, Any]:
    extra = config.get("extra_special_tokens")
    named = {name: config.get(name) for name in [*_USUAL_NAMES, *config] if name.endswith("_token")}
    named |= extra if isinstance(extra, dict) else {}
    return {name: token for name, token in named.items() if token and isinstance(token, str | dict)}


def _special_tokens(config: dict[str, Any]) -> list[Any]:
    extra = config.get("extra_special_tokens") or config.get("additional_special_tokens") or []
    return [*_named_tokens(config).values(), *(extra if isinstance(extra, list) else [])]


def _content(token: Any) -> str:
    return str(token["content"] if isinstance(token, dict) else token)


def _added_token(token: dict[str, Any]) -> Any:
    return AddedToken(token["content"], **{name: token[name] for name in _PROPERTIES if name in token})
