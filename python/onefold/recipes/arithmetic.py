"""Generates arithmetic word problems, and a tokenizer that has just their words."""

import itertools
import json
import random
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from onefold.recipes import words

NAMES = ["Anna", "Ben", "Clara", "David", "Emma", "Frank", "Grace", "Henry"]
THINGS = ["apples", "books", "coins", "eggs", "pens", "shells", "stamps", "toys"]


@dataclass(frozen=True)
class Story:
    operator: str
    text: str


# Only these are demonstrated in SFT. Their key word gives the operator away.
PLAIN_STORIES = [
    Story("+", "{one} has {a} {things} and gets {b} more. How many now?"),
    Story("+", "{one} has {a} {things}. {other} has {b}. How many in all?"),
    Story("-", "{one} has {a} {things} and loses {b}. How many now?"),
    Story("-", "{one} has {a} {things} and gives {other} {b}. How many are left?"),
    Story("*", "{one} has {a} bags with {b} {things} each. How many in all?"),
]
# GRPO has to work these out from the reward alone. In most, the key word misleads.
TRICKY_STORIES = [
    Story("+", "{one} has {a} {things} left after losing {b}. How many at first?"),
    Story("+", "{one} has {a} {things}. {other} gives {one} {b}. How many now?"),
    Story("-", "{one} has {a} {things}, {b} more than {other}. How many has {other}?"),
    Story("-", "{one} needs {a} {things} in all and has {b}. How many more?"),
    Story("*", "{one} gets {a} {things} a day for {b} days. How many now?"),
]


def _answer(a: int, operator: str, b: int) -> str:
    result = {"+": a + b, "-": a - b, "*": a * b}[operator]
    return f"{a} {operator} {b}\nAnswer: {result}"


def problems(story: Story, largest: int, rng: random.Random) -> Iterator[dict[str, str]]:
    """Every telling of the story, once, in random order."""
    numbers = {
        story.text.format(one=one, other=other, things=things, a=a, b=b): (a, b)
        for one, other in itertools.permutations(NAMES, 2)
        for things in THINGS
        for b, a in itertools.combinations(range(2, largest + 1), 2)
    }
    for question, (a, b) in rng.sample(list(numbers.items()), len(numbers)):
        yield {"question": question, "answer": _answer(a, story.operator, b)}


def write_data(
    folder: Path, demonstrations: int, prompts: int, held_out: int, largest: int, seed: int
) -> None:
    """Writes test.jsonl, sft.jsonl and grpo.jsonl, taking the stories in turn. No question stands twice."""
    rng = random.Random(seed)
    sources = {story: problems(story, largest, rng) for story in PLAIN_STORIES + TRICKY_STORIES}
    folder.mkdir(parents=True, exist_ok=True)
    for name, stories, count in [
        ("test", list(sources), held_out),
        ("sft", PLAIN_STORIES, demonstrations),
        ("grpo", list(sources), prompts),
    ]:
        rows = [next(sources[story]) for story in itertools.islice(itertools.cycle(stories), count)]
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def write_pairs(folder: Path, seed: int) -> None:
    """Writes pairs.jsonl from grpo.jsonl. The rejected answer works out the sum with another operator."""
    rng = random.Random(seed)
    lines = []
    for row in map(json.loads, (folder / "grpo.jsonl").read_text().splitlines()):
        a, operator, b = row["answer"].split()[:3]
        wrong = _answer(int(a), rng.choice([other for other in "+-*" if other != operator]), int(b))
        lines.append(
            json.dumps({"prompt": row["question"], "chosen": row["answer"], "rejected": wrong}) + "\n"
        )
    (folder / "pairs.jsonl").write_text("".join(lines))


def write_tokenizer(folder: Path, largest: int) -> int:
    """One token a word, number or sign. Returns the size of the vocabulary."""
    text = " ".join(re.sub(r"\{\w+\}", " ", story.text) for story in PLAIN_STORIES + TRICKY_STORIES)
    known = {*re.findall(r"\w+|\S", text), *NAMES, *THINGS, *"+-*:", "Answer", *map(str, range(largest**2))}
    return len(words.write_tokenizer(folder, known))
