"""A tokenizer with one token a word, for the models that start from random weights."""

import json
from collections.abc import Iterable
from pathlib import Path

import tokenizers

_TEMPLATE = (
    "{% for message in messages %}<{{ message.role }}>"
    "{% if message.content is string %}{{ message.content }}{% else %}"
    "{% for part in message.content %}{{ '<picture>' if part.type == 'image' else part.text }}{% endfor %}"
    "{% endif %}<end>{% endfor %}{% if add_generation_prompt %}<assistant>{% endif %}"
)


def write_tokenizer(folder: Path, words: Iterable[str], more_specials: Iterable[str] = ()) -> dict[str, int]:
    specials = ["<end>", "<user>", "<assistant>", "<unknown>", *more_specials]
    vocabulary = {word: index for index, word in enumerate(specials + sorted(set(words)))}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<unknown>"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.add_special_tokens(specials)
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<end>", "chat_template": _TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return vocabulary
