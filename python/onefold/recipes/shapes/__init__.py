"""Draws coloured shapes, asks about them, and makes a tiny Qwen3.5 that can see."""

import json
import random
import re
from pathlib import Path

from PIL import Image, ImageDraw

from onefold.recipes import words

FOLDER = Path(__file__).parent
COLOURS = {"red": (220, 40, 40), "green": (40, 190, 60), "blue": (50, 80, 230), "yellow": (230, 220, 40)}
SHAPES = ["square", "ring", "triangle", "cross"]
# SFT demonstrates the first of each kind. GRPO has to work out from the reward what the others ask for.
QUESTIONS = {
    "colour": ["What colour is it?", "Name the hue.", "Which paint?"],
    "shape": ["What shape is it?", "Name the form.", "Which outline?"],
}
_SIDE = 32


def draw(colour: str, shape: str, rng: random.Random) -> Image.Image:
    image = Image.new("RGB", (_SIDE, _SIDE), (rng.randrange(30), rng.randrange(30), rng.randrange(30)))
    pen = ImageDraw.Draw(image)
    fill = tuple(value + rng.randint(-25, 25) for value in COLOURS[colour])
    x, y, reach = rng.randint(14, 17), rng.randint(14, 17), rng.randint(11, 14)
    box = (x - reach, y - reach, x + reach, y + reach)
    if shape == "square":
        pen.rectangle(box, fill)
    elif shape == "ring":
        pen.ellipse(box, outline=fill, width=4)
    elif shape == "triangle":
        pen.polygon([(x, y - reach), (x - reach, y + reach), (x + reach, y + reach)], fill)
    else:
        pen.line([(x - reach, y), (x + reach, y)], fill, width=5)
        pen.line([(x, y - reach), (x, y + reach)], fill, width=5)
    return image


def write_data(folder: Path, seed: int, is_shuffled: bool = False) -> None:
    """Writes test.jsonl, sft.jsonl and grpo.jsonl, with a new picture for each row. Shuffled, each row has
    another's picture, and nothing can be learnt from it."""
    rng = random.Random(seed)
    (folder / "images").mkdir(parents=True, exist_ok=True)
    for name, count, known in [("test", 400, 3), ("sft", 1500, 1), ("grpo", 800, 3)]:
        paths = [f"images/{name}-{number}.png" for number in range(count)]
        lines = []
        for path, shown in zip(paths, rng.sample(paths, count) if is_shuffled else paths, strict=True):
            truth = {"colour": rng.choice(list(COLOURS)), "shape": rng.choice(SHAPES)}
            draw(**truth, rng=rng).save(folder / path)
            kind = rng.choice(list(QUESTIONS))
            question = "<image>" + rng.choice(QUESTIONS[kind][:known])
            lines.append(json.dumps({"question": question, "answer": truth[kind], "images": [shown]}) + "\n")
        (folder / f"{name}.jsonl").write_text("".join(lines))


def write_model(folder: Path) -> None:
    """Its configs and tokenizer, without weights."""
    asked = re.findall(r"\w+|\S", " ".join(question for kind in QUESTIONS.values() for question in kind))
    vocabulary = words.write_tokenizer(folder, [*asked, *COLOURS, *SHAPES], ["<picture>"])
    config = json.loads((FOLDER / "config.json").read_text()) | {"image_token_id": vocabulary["<picture>"]}
    config["text_config"]["vocab_size"] = len(vocabulary)
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "preprocessor_config.json").write_text((FOLDER / "preprocessor_config.json").read_text())
