"""Tiny models with a vision tower, rows with images, and what transformers makes of both."""

import io

import numpy as np
import torch
import transformers
from PIL import Image, ImageOps

from helpers import EXPERTS, HYBRID, VOCABULARY, load_tokenizer, make_tokenizer, randomize

PAD = "<|image_pad|>"
_TOWER = {"depth": 3, "hidden_size": 24, "intermediate_size": 28, "num_heads": 2, "out_hidden_size": 48}
_TOWER |= {"num_position_embeddings": 25, "patch_size": 4}
# The row and the column run out of pairs before the time does.
_ROPE = {"rope_type": "default", "rope_theta": 50.0, "mrope_section": [5, 2, 1], "mrope_interleaved": True}
_PARTIAL = {"rope_parameters": _ROPE | {"partial_rotary_factor": 0.75}}
_DEEP = {"head_dim": 16, "num_hidden_layers": 3, "rope_parameters": _ROPE}
SEEING = {
    "qwen3_5": ("qwen3_5_nothink", HYBRID | _PARTIAL),
    "qwen3_5_moe": ("qwen3_5_think", HYBRID | EXPERTS | _PARTIAL | {"shared_expert_intermediate_size": 28}),
    "qwen3_vl": ("qwen3_vl", _DEEP),
    "qwen3_vl_moe": ("qwen3_vl", _DEEP | EXPERTS),
}


def make_seeing_model(folder, family, seed=0, tower=None, template=None, **changes):
    usual_template, settings = SEEING[family]
    tokenizer = make_tokenizer(template or usual_template, adds_bos=False)
    tokenizer.add_tokens(["<|vision_start|>", "<|vision_end|>", PAD], special_tokens=True)
    text = {"vocab_size": VOCABULARY, "hidden_size": 48, "intermediate_size": 88, "num_attention_heads": 8}
    text |= {"num_key_value_heads": 2, "max_position_embeddings": 2048, "tie_word_embeddings": False}
    deepstack = {"deepstack_visual_indexes": [0, 1, 2]} if "vl" in family else {}
    config = transformers.AutoConfig.for_model(
        family,
        text_config=text | settings | changes,
        vision_config=_TOWER | deepstack | (tower or {}),
        image_token_id=tokenizer.convert_tokens_to_ids(PAD),
        tie_word_embeddings=False,
    )
    randomize(transformers.AutoModelForImageTextToText.from_config(config), seed).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    transformers.Qwen2VLImageProcessorPil(
        patch_size=4,
        size={"shortest_edge": 200, "longest_edge": 2600},
        image_mean=[0.3, 0.5, 0.6],
        image_std=[0.5, 0.2, 0.4],
    ).save_pretrained(folder)
    return folder


def noise(width, height, seed=0, mode="RGB"):
    values = np.random.default_rng([width, height, seed]).integers(0, 256, (height, width, 4), dtype=np.uint8)
    return Image.frombytes(mode, (width, height), values[..., : Image.getmodebands(mode)].tobytes())


def encoded(image, kind="PNG", **settings):
    buffer = io.BytesIO()
    image.save(buffer, kind, **settings)
    return buffer.getvalue()


def chat(*texts):
    return [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(texts)]


def pictured_rows(folder):
    """Images that are enlarged, shrunk, repeated, of one size but not alike, and missing."""
    sizes = {"wide": (90, 20), "twin": (90, 20), "tall": (12, 44), "tiny": (5, 7), "large": (130, 101)}
    for seed, (name, size) in enumerate(sizes.items()):
        noise(*size, seed).save(folder / f"{name}.png")
    rows = [
        (["wide"], "<image>What is it?", "A wide one"),
        (["twin"], "<image>What is it?", "Its twin"),
        ([], "And without any?", "Nothing"),
        (["tall", "tiny", "wide"], "See <image><image> then", "Two", "the last: <image>", "Three"),
        (["large"], "Now <image>?", "Large"),
    ]
    return [
        {"messages": chat(*texts), "images": [str(folder / f"{n}.png") for n in names]}
        for names, *texts in rows
    ]


class Viewer:
    """transformers' processor, which itself would need torchvision for videos."""

    def __init__(self, folder, **settings):
        self.tokenizer = load_tokenizer(folder)
        self.processor = transformers.Qwen2VLImageProcessorPil.from_pretrained(folder, **settings)
        self.pad = self.tokenizer.convert_tokens_to_ids(PAD)

    def pixels(self, images):
        opened = [ImageOps.exif_transpose(Image.open(image)) for image in images]
        return dict(self.processor(opened, return_tensors="pt")) if images else {}

    def ids(self, messages, images, **settings):
        def parts(text):
            pieces = [
                part
                for piece in text.split("<image>")
                for part in ({"type": "image"}, {"type": "text", "text": piece})
            ]
            return pieces[1:]

        typed = [
            turn | {"content": parts(turn["content"])} if turn["role"] == "user" else turn
            for turn in messages
        ]
        first, *rest = self.tokenizer.apply_chat_template(typed, tokenize=False, **settings).split(PAD)
        grids = self.pixels(images).get("image_grid_thw", [])
        text = first + "".join(
            PAD * (int(grid.prod()) // 4) + piece for grid, piece in zip(grids, rest, strict=True)
        )
        return self.tokenizer.encode(text)

    def all_logprobs(self, model, ids, images, temperature=1.0):
        pixels = self.pixels(images)
        tokens = torch.tensor([ids])
        is_image = (tokens == self.pad) & (
            (tokens == self.pad).cumsum(1) <= len(pixels.get("pixel_values", [])) // 4
        )
        # transformers would take a sampled placeholder for an image's, so those get an id that is free.
        model.config.image_token_id = min(set(range(VOCABULARY)) - set(ids))
        inputs = {
            "input_ids": tokens.masked_fill(is_image, model.config.image_token_id),
            "mm_token_type_ids": is_image.int(),
        }
        positions = {} if images else {"position_ids": torch.arange(len(ids))[None]}
        return (
            model(**inputs, **pixels, **positions, use_cache=False).logits[0, :-1] / temperature
        ).log_softmax(-1)

    def logprobs(self, model, ids, images, temperature=1.0):
        return self.all_logprobs(model, ids, images, temperature).gather(1, torch.tensor(ids[1:])[:, None])[
            :, 0
        ]

    def of_answer(self, model, line, temperature=1.0):
        ids = line["prompt_ids"] + line["response_ids"]
        return self.logprobs(model, ids, line.get("images", []), temperature)[len(line["prompt_ids"]) - 1 :]
