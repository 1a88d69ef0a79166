"""Images as users save them, in rows and in requests."""

import base64
import functools
import http.server
import io
import json
import random
import struct
import threading
import zlib

import datasets
import openai
import pyarrow
import pyarrow.parquet
import pytest
from PIL import Image
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

import onefold
from helpers import load_model, write_rows
from pictures import Viewer, chat, encoded, noise
from processes import serving

PICTURE = noise(40, 26)
PNG = encoded(PICTURE)
BASE64 = base64.b64encode(PNG).decode()
DATA_URL = f"data:image/png;base64,{BASE64}"
TAGGED = chat("<image>What?", "That")


@pytest.fixture
def folder(seeing):
    return seeing("qwen3_5")


@pytest.fixture
def score(folder, tmp_path):
    (tmp_path / "a.png").write_bytes(PNG)
    return lambda *rows, **options: onefold.score(
        model=folder, dataset=write_rows(tmp_path / "rows.jsonl", rows), **options
    )


def typed(part):
    return chat([part, {"type": "text", "text": "What?"}], "That")


def test_every_form_of_a_row_gives_the_same_scores(score, folder, tmp_path, monkeypatch):
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(tmp_path / "elsewhere")
    noise(40, 26, seed=1).save("a.png")
    PICTURE.save("only here.png")
    (expected,) = score({"messages": TAGGED, "images": ["a.png"]})
    (unexpanded,) = onefold.inspect(
        model=folder, dataset=[{"messages": chat("<|vision_start|><|image_pad|><|vision_end|>What?", "That")}]
    )
    rows = [
        {
            "conversations": [{"from": "human", "value": "<image>What?"}, {"from": "gpt", "value": "That"}],
            "image": "a.png",
        },
        {"instruction": "<image>What?", "output": "That", "images": "a.png"},
        {"query": "<image>What?", "response": "That", "images": [BASE64]},
        {"prompt": chat("What?"), "completion": [TAGGED[1]], "images": [{"bytes": None, "path": "a.png"}]},
        {"messages": chat("What?", "That"), "image": "only here.png"},
        {
            "messages": typed({"type": "image", "text": None, "index": 0}),
            "images": [f"file://{tmp_path}/a.png"],
        },
        {"messages": typed({"type": "image", "image": "a.png"})},
        {"messages": typed({"type": "image_url", "image_url": {"url": DATA_URL}})},
        {"input_ids": expected["input_ids"], "images": ["a.png"]},
        {"input_ids": unexpanded["input_ids"], "images": ["a.png"]},
    ]
    stored = {"messages": TAGGED, "images": [{"bytes": PNG, "path": "gone.png"}]}
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([stored]), tmp_path / "rows.parquet")
    (tmp_path / "rows.csv").write_text("query,response,images\n<image>What?,That,\"['a.png']\"\n")
    in_memory = datasets.Dataset.from_list([{"messages": TAGGED, "images": [PICTURE]}])
    others = [tmp_path / "rows.parquet", tmp_path / "rows.csv", in_memory, [stored]]
    for scored in score(*rows) + onefold.score(model=folder, dataset=others):
        assert scored["input_ids"] == expected["input_ids"]
        assert scored["logprobs"] == pytest.approx(expected["logprobs"], abs=1e-5)


def test_verls_parquet_reaches_rewards_without_its_bytes(folder, tmp_path):
    row = {
        "prompt": TAGGED[:1],
        "images": [{"bytes": PNG, "path": None}],
        "reward_model": {"ground_truth": "7"},
    }
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([row]), tmp_path / "rows.parquet")

    def size_of_row(completions, images, **_):
        return [len(json.dumps(listed)) for listed in images]

    (line,) = onefold.generate(
        model=folder, prompt_data=tmp_path / "rows.parquet", reward=size_of_row, rollout_max_response_len=2
    )
    assert line["reward"] < 100
    assert (line["label"], line["prompt"]) == ("7", TAGGED[:1])


def test_odd_files_are_read_as_transformers_reads_them(score, folder, tmp_path):
    turned = Image.Exif()
    turned[0x0112] = 6
    files = {
        "turned.jpg": encoded(noise(70, 18), "JPEG", exif=turned),
        "turned.png": encoded(noise(70, 18), exif=turned),
        "clear.png": encoded(noise(30, 30, mode="RGBA")),
        "clear-grey.png": encoded(noise(30, 30, mode="LA")),
        "palette.gif": encoded(noise(30, 30).quantize(4), "GIF", transparency=1),
        "grey.jpg": encoded(noise(30, 30, mode="L"), "JPEG"),
        "print.jpg": encoded(noise(30, 30, mode="CMYK"), "JPEG"),
        "misnamed.png": encoded(noise(20, 36), "WEBP"),
    }
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
    viewer, reference = Viewer(folder), load_model(folder).requires_grad_(False)
    for name, scored in zip(
        files, score(*({"messages": TAGGED, "images": [name]} for name in files)), strict=True
    ):
        assert scored["input_ids"] == viewer.ids(TAGGED, [tmp_path / name])
        expected = viewer.logprobs(reference, scored["input_ids"], [tmp_path / name])
        assert scored["logprobs"] == pytest.approx(expected.tolist(), abs=1e-4), name


@pytest.mark.parametrize(("least", "most"), [(200, 2600), (1, 70), (5000, 9000)])
def test_sizes_are_those_of_smart_resize(folder, least, most):
    rng = random.Random(least)
    sizes = [(4, 12), (20, 28), (1, 200), *((rng.randint(1, 150), rng.randint(1, 150)) for _ in range(60))]
    rows = [{"messages": TAGGED, "images": [Image.new("L", size)]} for size in sizes]
    pad = Viewer(folder).pad
    for (width, height), row in zip(
        sizes, onefold.inspect(model=folder, dataset=rows, min_pixels=least, max_pixels=most), strict=True
    ):
        down, across = smart_resize(height, width, 8, least, most)
        assert row["input_ids"].count(pad) == down * across // 64


def bomb():
    header = b"IHDR" + struct.pack(">IIBBBBB", 10_000, 9_500, 8, 2, 0, 0, 0)
    return PNG[:12] + header + struct.pack(">I", zlib.crc32(header)) + PNG[33:]


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"images": ["gone.png"]}, r"images\[0\] is no file \(.*gone.png\)"),
        ({"images": ["cut.png"]}, r"cut.png\) is a broken image"),
        ({"images": ["cut.jpg"]}, r"cut.jpg\) is a broken image"),
        ({"images": ["rows.jsonl"]}, "is no image in any of JPEG"),
        ({"images": ["bomb.png"]}, "more than 89,478,485 pixels"),
        ({"images": ["line.png"]}, "at most 200 times"),
        ({"images": ["a.png", "a.png"]}, "2 images and 1 placeholder"),
        ({"images": []}, "0 images and 1 placeholder"),
        ({}, "0 images and 1 placeholder"),
        ({"messages": chat("What?", "That"), "images": ["a.png"]}, "1 image and 0 placeholders"),
        ({"messages": chat("<image><|image_pad|>", "That"), "images": ["a.png"]}, "2 image tokens"),
        ({"messages": chat("Draw", [{"type": "image", "image": "a.png"}])}, "is an assistant's turn"),
        ({"images": [{"image": "a.png", "max_pixels": 9}]}, 'its own "max_pixels"'),
        ({"images": ["http://127.0.0.1:9/a.png"]}, "pass --allow-image-urls"),
        ({"images": ["a.png"], "videos": ["a.mp4"]}, '"videos"'),
        ({"image_path": "a.png"}, 'rename the key to "image"'),
        ({"messages": chat("<img>a.png</img>What?", "That")}, "<img>PATH</img> is not read"),
        (
            {"messages": chat("<image>Where?", "<bbox>"), "images": ["a.png"], "objects": {"bbox": [[1, 2]]}},
            '"objects" are not read',
        ),
    ],
)
def test_a_bad_row_is_named_or_skipped(score, row, message, tmp_path):
    files = {"cut.png": PNG[:-200], "cut.jpg": encoded(noise(90, 90), "JPEG")[:-900], "bomb.png": bomb()}
    for name, content in (files | {"line.png": encoded(noise(201, 1))}).items():
        (tmp_path / name).write_bytes(content)
    rows = [{"messages": TAGGED, "images": ["a.png"]}, {"messages": TAGGED} | row]
    with pytest.raises(onefold.RefusedError, match=f"rows.jsonl line 2: .*{message}"):
        score(*rows)
    assert len(score(*rows, skip_bad_rows=True)) == 1


def test_no_image_is_lost_or_mixed_up_in_silence(score, folder, tmp_path):
    row = {"messages": TAGGED, "images": ["a.png"]}
    (seen,) = score(row)
    assert score({"input_ids": seen["input_ids"], "images": ["a.png"]}) == [seen]
    with pytest.raises(onefold.RefusedError, match='"images" has none for it'):
        score({"input_ids": seen["input_ids"]})
    with pytest.raises(onefold.RefusedError, match="--system has <image>"):
        score(row, system="Pictures come as <image> tags.")

    def answer(picture, text):
        return chat([{"type": "image", "image": picture}], text)

    pair = {"chosen": answer(PICTURE, "Yes"), "rejected": answer(noise(40, 26, seed=1), "No")}
    with pytest.raises(onefold.RefusedError, match="different images"):
        onefold.inspect(model=folder, dataset=[pair])

    class Blind:
        def __init__(self, env_config):
            pass

        async def reset(self, request):
            return "My own question", {}, ""

        async def step(self, messages):
            return "", 1.0, True, {}

        async def close(self):
            pass

    with pytest.raises(onefold.FailedError, match="0 tags for 1 image"):
        onefold.generate(model=folder, prompt_data=[{"prompt": "<image>What?", "image": PNG}], gym_env=Blind)


def test_a_data_sets_images_stay_encoded_and_a_broken_one_is_a_bad_row(score, folder):
    rows = [{"messages": TAGGED, "image": {"bytes": image, "path": None}} for image in (PNG[:-200], PNG)]
    table = datasets.Dataset.from_list(rows).cast_column("image", datasets.Image())
    expected = score({"messages": TAGGED, "image": "a.png", "image_path": "coco/1.png"})
    assert onefold.score(model=folder, dataset=table, skip_bad_rows=True) == expected
    lazy = [row | {"image": Image.open(io.BytesIO(row["image"]["bytes"]))} for row in rows]
    assert onefold.score(model=folder, dataset=lazy, skip_bad_rows=True) == expected


def test_a_tag_within_the_text_of_a_row_without_images_is_text(score, folder):
    messages = chat("What does <image> do in SVG?", "<image>")
    assert score({"messages": messages})[0]["input_ids"] == Viewer(folder).tokenizer.apply_chat_template(
        messages, return_dict=False
    )


def test_the_token_cache_and_a_resumed_run_notice_another_image(score, folder, tmp_path):
    rows = [{"messages": TAGGED, "images": [name]} for name in ("a.png", "late.png")]
    (before,) = score(*rows, skip_bad_rows=True)
    PICTURE.save(tmp_path / "late.png")
    assert len(score(*rows, skip_bad_rows=True)) == 2
    options = {
        "model": folder,
        "dataset": tmp_path / "rows.jsonl",
        "output_dir": tmp_path / "run",
        "train_iters": 2,
    }
    onefold.sft(**options, exit_interval=1)

    noise(40, 26, seed=1).save(tmp_path / "a.png")
    assert score(*rows, skip_bad_rows=True)[0]["logprobs"] != pytest.approx(before["logprobs"], abs=1e-3)
    with pytest.raises(onefold.RefusedError, match="the data gives other tokens"):
        onefold.sft(**options, resume=True)


def test_a_url_is_fetched_when_that_is_allowed(score, tmp_path):
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        rows = [
            {"messages": TAGGED, "images": [f"http://127.0.0.1:{server.server_port}/{name}"]}
            for name in ("a.png", "b.png")
        ]
        assert score(rows[0], allow_image_urls=True) == score({"messages": TAGGED, "images": ["a.png"]})
        with pytest.raises(onefold.RefusedError, match="404"):
            score(rows[1], allow_image_urls=True)
        server.shutdown()


@pytest.mark.parametrize("family", ["qwen3_vl", "qwen3_5"])
def test_a_server_caches_by_content_and_reads_no_file(seeing, family, tmp_path):
    folder = seeing(family)
    viewer, reference = Viewer(folder), load_model(folder).requires_grad_(False)
    paths = [tmp_path / f"{seed}.png" for seed in range(2)]
    for seed, path in enumerate(paths):
        noise(40, 26, seed).save(path)

    def ask(client, url):
        content = [
            {"type": "image_url", "image_url": {"url": url}},
            {"type": "text", "text": "Is <image> a tag?"},
        ]
        settings = {"max_tokens": 6, "logprobs": True, "extra_body": {"return_token_ids": True}}
        return client.chat.completions.create(model="any", messages=chat(content), **settings)

    with serving(folder) as client:
        cached = []
        for path in (*paths, paths[0]):
            reply = ask(client, "data:image/png;base64," + base64.b64encode(path.read_bytes()).decode())
            assert "Is <image> a tag?" in viewer.tokenizer.decode(reply.prompt_token_ids)
            line = {
                "prompt_ids": reply.prompt_token_ids,
                "response_ids": reply.choices[0].token_ids,
                "images": [path],
            }
            logprobs = [token.logprob for token in reply.choices[0].logprobs.content]
            assert logprobs == pytest.approx(
                viewer.of_answer(reference, line).tolist()[: len(logprobs)], abs=1e-4
            )
            cached.append(reply.usage.prompt_tokens_details.cached_tokens)
        assert cached[1] <= reply.prompt_token_ids.index(viewer.pad) < 30 < cached[2]
        for url, message in [
            (str(paths[0]), "reads no file"),
            (f"file://{paths[0]}", "reads no file"),
            ("http://127.0.0.1:9/a.png", "--allow-image-urls"),
            (DATA_URL[:-300], "image|URL"),
        ]:
            with pytest.raises(openai.BadRequestError, match=message):
                ask(client, url)
