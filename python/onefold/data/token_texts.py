"""The bytes of each token, with which the engine finds stop strings and streams text."""

import re
from typing import Any

# A byte-level vocabulary writes these bytes as themselves, and the others as the characters from U+0100 on.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + place): byte for place, byte in enumerate(sorted(set(range(0x100)) - set(_PRINTABLE)))
}


def token_texts(tokenizer: Any) -> list[bytes]:
    """By id. Each is decoded after another token, since a decoder may treat the first differently."""
    ids = range(max(tokenizer.get_vocab().values()) + 1)
    lead = next(index for index in ids if tokenizer.decode([index]).isalnum())
    skipped = len(tokenizer.decode([lead]))
    texts = tokenizer.decode_batch([[lead, index] for index in ids])
    return [
        _part_of_a_character(tokenizer.id_to_token(index)) if "\ufffd" in text else text[skipped:].encode()
        for index, text in enumerate(texts)
    ]


def _part_of_a_character(token: str) -> bytes:
    if byte := re.fullmatch(r"<0x(\w\w)>", token):
        return bytes.fromhex(byte[1])
    if all(letter in _BYTE_OF for letter in token):
        return bytes(_BYTE_OF[letter] for letter in token)
    return token.replace("\u2581", " ").encode()
