"""A key of a row that could change what is trained is honoured or refused."""

import json
import subprocess

import numpy
import pytest

import onefold
from helpers import COMMAND, DATA, edit_json, load_tokenizer, write_rows

CASES = DATA.parent / "cases"


def user(content="Q", **keys):
    return {"role": "user", "content": content, **keys}


def assistant(content="RIGHT", **keys):
    return {"role": "assistant", "content": content, **keys}


def call(name, **keys):
    return {"role": "tool_call", "content": json.dumps({"name": name, "arguments": {"x": 1}}), **keys}


def part(kind, value):
    return {"type": kind, "value": value}


def chat(**keys):
    return {"messages": [user(), assistant()], **keys}


def masked(**keys):
    return {"messages": [user(), assistant("WRONG", **keys), user(), assistant()]}


IDS = {"input_ids": [40, 41, 42, 43]}
LABELLED = IDS | {"labels": [-100, -100, 42, 43]}
CALLS = [{"type": "function", "function": {"name": name, "arguments": {"x": 1}}} for name in "fg"]
TURN_MASKS = [
    "loss_mask",
    "step_loss_mask",
    "train",
    "training",
    "weight",
    "loss_weight",
    "loss_scale",
    "Loss",
]
SAME_MEANING = [
    ({"messages": [user(), assistant(constraints=["a"], glossary="b")], "image_id": 7}, chat()),
    *((masked(**{key: off}), masked(loss=False)) for key in TURN_MASKS for off in (False, 0.0, "False", "0")),
    *((masked(**{key: on}), masked()) for key in TURN_MASKS for on in (True, 1, "1.0", None)),
    (masked(masked=True), masked(loss=False)),
    *((IDS | {key: [0, 0, 1, 1]}, LABELLED) for key in ("completion_mask", "assistant_masks", "loss_mask")),
    (IDS | {"labels": [-100, 41, 42, 43], "loss_weights": "[1.0, 0.0, 1.0, 1.0]"}, LABELLED),
    (
        {
            "input_ids": [0, 40, 41, 42, 43, 0],
            "attention_mask": [0, 1, 1, 1, 1, 0],
            "position_ids": [0, 0, 1, 2, 3, 0],
            "completion_mask": [0, 0, 0, 1, 1, 1],
        },
        LABELLED,
    ),
    ({"instruction": "Q", "context": "P", "response": "A"}, {"prompt": "Q\nP", "completion": "A"}),
    ({"instruction": "Q", "context": "", "response": "A"}, {"prompt": "Q", "completion": "A"}),
    ({"question": "Q", "context": ["P", "R"], "answer": "A"}, {"prompt": "Q\nP\nR", "completion": "A"}),
    ({"system_prompt": "S", "question": "Q", "response": "RIGHT"}, chat(system="S")),
    (chat(enable_thinking=False), chat(chat_template_kwargs='{"enable_thinking": false}')),
    (chat(images=[], audios=None, videos="", weight=1, label=0, kto_tag=True, id=7), chat()),
    (chat(chosen=[user(), assistant()], rejected=[user(), assistant("WRONG")]), chat()),
    (
        {"messages": [user(), assistant("So"), call("f"), call("g")]},
        {"messages": [user(), assistant("So", tool_calls=CALLS)]},
    ),
    (
        {
            "messages": [
                user([part("text", "Q")], loss_weight=1.0),
                assistant(
                    [part("reasoning", "R"), *(part("tool_call", call(name)["content"]) for name in "fg")]
                ),
            ]
        },
        {"messages": [user(), assistant("", reasoning_content="R", tool_calls=CALLS)]},
    ),
    (
        {"messages": [user(), assistant(reasoning="R")]},
        {"messages": [user(), assistant(reasoning_content="R")]},
    ),
]
REFUSED = [
    *(
        (chat(**{key: ["a.png"]}), key)
        for key in ("images", "videos", "audios", "image", "image_1", "videoPaths")
    ),
    ({"messages": [user(images=["a.png"]), assistant()]}, "images"),
    ({"messages": [user([part("image_url", "a.png")]), assistant()]}, "is an image"),
    *((masked(**{key: 0.5}), key) for key in TURN_MASKS),
    (masked(train_detail=[{"begin_offset": 0}]), "train_detail"),
    (masked(mask=1), "mask"),
    ({"messages": [user(train=True), assistant()]}, "train"),
    ({"messages": [user(), assistant([part("text", "A") | {"weight": 0}])]}, "weight"),
    ({"messages": [user(), assistant("So", loss=False), call("f")]}, "masked"),
    *((chat(**{key: 2}), key) for key in ("weight", "sample_weight", "loss_scale", "importance_weight")),
    (chat(loss_mask=[0, 1]), "loss_mask"),
    (chat(turn_weights=[0, 1]), "turn_weights"),
    ({"question": "Q", "answer": "A", "context": {"title": ["T"]}}, "join it into text"),
    (chat(labels=[-100, 5]), "labels"),
    (IDS | {"prompt_mask": [1, 1, 0, 0]}, "prompt_mask"),
    (IDS | {"loss_mask": [1, 1]}, "loss_mask"),
    (IDS | {"weights": [1, 1, 0.5, 1]}, "weights"),
    (IDS | {"attention_mask": [1, 0, 1, 1]}, "attention_mask"),
    (IDS | {"attention_mask": [1, 1, 2, 2]}, "attention_mask"),
    (IDS | {"position_ids": [0, 1, 0, 1]}, "position_ids"),
    (IDS | {"seq_lengths": [2, 2]}, "seq_lengths"),
    (chat(label=False), "label"),
    ({"prompt": "Q", "completion": "A", "kto_tag": "False"}, "kto_tag"),
    (chat(rejected_response="WRONG"), "rejected_response"),
    ({"prompt": "Q", "chosen": "A", "rejected": "B"}, "chosen"),
    ({"instruction": "Q", "chosen": "A", "rejected": "B"}, "chosen"),
    ({"chosen_messages": [user(), assistant()]}, "chosen_messages"),
    ({"messages": [user(), assistant(), user()], "chosen": assistant("A")}, "chosen"),
    ({"prompt": "Q", "completion": None}, '"completion" is empty'),
    ({"instruction": "Q", "output": None}, '"output" is empty'),
]


def test_each_spelling_trains_what_the_plain_one_does(model):
    spelt, plain = (onefold.inspect(model=model, dataset=rows) for rows in zip(*SAME_MEANING, strict=True))
    for (row, _), ours, expected in zip(SAME_MEANING, spelt, plain, strict=True):
        assert ours == expected, row


def test_what_cannot_be_honoured_is_refused_by_name(model):
    for row, name in REFUSED:
        with pytest.raises(onefold.RefusedError, match=f"line 1: .*{name}"):
            onefold.inspect(model=model, dataset=[row], pairs=False)


@pytest.mark.skipif(not CASES.exists(), reason="the cases are not here")
def test_the_listed_cases(model):
    tokenizer = load_tokenizer(model)
    for case in map(json.loads, (CASES / "rows.jsonl").read_text().splitlines()):
        right = case["right"]
        if "refused" in right:
            with pytest.raises(onefold.RefusedError, match=right["refused"]):
                onefold.inspect(model=model, dataset=[case["row"]], pairs=False)
            continue
        (row,) = onefold.inspect(model=model, dataset=[case["row"]])
        text, trained = (tokenizer.decode([i for i in row[key] if i >= 0]) for key in ("input_ids", "labels"))
        assert all(words in trained for words in right.get("trained", [])), case
        assert all(words in text and words not in trained for words in right.get("context", [])), case
        row["assistant_turns"] = text.count("<|im_start|>assistant")
        assert all(row[key] == right[key] for key in right.keys() & row.keys()), case


def test_a_row_with_no_weight_is_dropped_and_unused_keys_are_named(model, capfd):
    rows = [chat(weight=0), chat(id=1, source="web", notes=None), chat(history=[["a", "b"]])]
    for _ in ("tokenised", "cached"):
        assert len(onefold.inspect(model=model, dataset=rows)) == 2
        said = capfd.readouterr().err
        assert "1 of 3 rows: no token to train" in said
        assert 'unused   keys of the rows: "history", "id", "source"\n' in said


def test_a_template_that_drops_a_call_is_refused(own_model):
    (own_model / "chat_template.jinja").write_text(
        "{% for turn in messages %}<|im_start|>{{ turn.role }}\n{{ turn.content }}<|im_end|>{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )
    with pytest.raises(onefold.RefusedError, match='leaves out the call of "lookup"'):
        onefold.inspect(model=own_model, dataset=[{"messages": [user(), call("lookup")]}])


def test_prompts_are_read_as_carefully(model, grpo_options):
    def prompt_ids(*rows):
        answers = onefold.generate(model=model, prompt_data=rows, rollout_max_response_len=1)
        return [answer["prompt_ids"] for answer in answers]

    assert prompt_ids(
        {"question": "Q", "context": "P", "system_prompt": "S"},
        {"input_ids": [0, 5], "attention_mask": [0, 1]},
    ) == prompt_ids({"prompt": "Q\nP", "system": "S"}, {"input_ids": [5]})
    with pytest.raises(onefold.RefusedError, match="images"):
        prompt_ids({"prompt": "<image>", "images": ["a.png"]})
    weighted = {"prompt_data": [{"prompt": "Q", "label": 1, "weight": 3}], "custom_rm_path": None}
    with pytest.raises(onefold.RefusedError, match="weight"):
        onefold.grpo(**grpo_options | weighted, reward="exact")


def test_a_folder_is_read_by_its_splits(model, tmp_path, capfd):
    folder = tmp_path / "data"
    folder.mkdir()
    for name, length in [("train-00001", 3), ("latest", 5), ("gsm8k_test", 9), ("Validation", 17)]:
        write_rows(folder / f"{name}.jsonl", [{"input_ids": [7] * length}])
    job = {"model": model, "dataset": folder, "report_to": "none"}
    ours = onefold.sft(**job, val_dataset=folder, output_dir=tmp_path / "a")["metrics"]
    assert "without Validation.jsonl, gsm8k_test.jsonl" in capfd.readouterr().err
    named = onefold.sft(**job, val_dataset=folder / "Validation.jsonl", output_dir=tmp_path / "b")["metrics"]
    assert (ours["train/tokens"], ours["eval/loss"]) == (2 + 4, named["eval/loss"])
    for name in ("training_data_test", "devset"):
        write_rows(folder / f"{name}.jsonl", [{"input_ids": [7] * 4}])
    for name in ("train-00001", "latest"):
        (folder / f"{name}.jsonl").unlink()
    with pytest.raises(onefold.RefusedError, match="only test and validation files"):
        onefold.inspect(model=model, dataset=folder)


@pytest.mark.parametrize("seed", [42, 7])
def test_a_count_takes_the_rows_that_ms_swift_takes(model, tmp_path, seed):
    path = write_rows(tmp_path / "rows.jsonl", [{"input_ids": [number, 9]} for number in range(300)])
    random = numpy.random.RandomState(seed)
    expected = [
        *sorted(random.permutation(300)[:11]),
        *range(100, 133),
        *sorted(100 + random.permutation(33)[:5]),
    ]
    rows = onefold.inspect(model=model, dataset=[f"{path}#11", f"{path}@[100:133]#38"], data_seed=seed)
    assert [row["input_ids"][0] for row in rows] == expected


def test_a_huge_row_is_dropped_without_being_tokenised(model, tmp_path):
    huge = "many words " * (6 * 2**20 // 11)
    rows = [{"prompt": huge, "completion": "a"}, {"text": huge}, {"prompt": "q", "completion": "a"}]
    job = ["--model", model, "--dataset", write_rows(tmp_path / "rows.jsonl", rows), "--max-length", "99"]
    result = subprocess.run(
        [*COMMAND, "sft", *job, "--output-dir", tmp_path / "run"], capture_output=True, text=True, timeout=300
    )
    assert "dropped 2 of 3 rows" in result.stderr
    peak = json.loads((tmp_path / "run/metrics.jsonl").read_text())["perf/peak_memory"]
    small = onefold.generate(model=model, prompt_data=rows, rollout_max_response_len=1)
    # Tokenising one takes over 2 GiB.
    assert (peak < 1.25 * 2**30, len(small)) == (True, 1)


def test_a_long_row_that_fits_is_tokenised_whole(own_model):
    edit_json(own_model / "config.json", max_position_embeddings=2**20)
    text = "the théâtre " * 20_000
    expected = load_tokenizer(own_model).encode(text + "<|im_end|>")
    (row,) = onefold.inspect(model=own_model, dataset=[{"text": text}], max_length=len(expected))
    assert row["input_ids"] == expected
