"""Users' reward functions: their forms, and every way in which they fail."""

import base64
import functools
from xml.etree import ElementTree

import pytest

import onefold
from helpers import DATA, metrics_of, read_rows, rollouts_of, write_rows
from onefold.data.given_rows import as_specs
from onefold.host import Host
from onefold.reporting.plots import curves_as_image

FORMS = """
import asyncio

def trl(prompts, completions, bonus, **columns):
    texts = [c if isinstance(p, str) else c[0]["content"] for p, c in zip(prompts, completions)]
    return [len(text) + extra for text, extra in zip(texts, bonus)]

class Swift:
    def __call__(self, completions, bonus, **columns):
        return [len(text) + extra for text, extra in zip(completions, bonus)]

def verl(data_source, solution_str, ground_truth, extra_info=None):
    return {"score": len(solution_str) + int(ground_truth), "acc": False}

async def slime(args, sample, **kwargs):
    await asyncio.sleep(0)
    print("rubbish on standard output")
    return len(sample.response) + int(sample.label) + args.reward_timeout - 60

def unknown(x, y):
    return 0
"""

MISBEHAVING = """
import os, time

def reward(completions):
    for text in completions:
        if text == "hang": time.sleep(1000)
        if text == "exit": os._exit(0)
        if text == "crash": os.abort()
        if text == "raise": raise KeyError("oops")
        if text == "short": return []
    return [{"nan": float("nan"), "text": "1", "none": None}.get(text, 0.5) for text in completions]
"""


@pytest.fixture
def write(tmp_path):
    def written(source):
        (tmp_path / "rewards.py").write_text(source)
        return tmp_path / "rewards.py"

    return written


@pytest.fixture
def responses(tmp_path):
    return lambda *texts: write_rows(
        tmp_path / "in.jsonl", [{"response": text, "label": "1", "group": 0} for text in texts]
    )


@pytest.mark.parametrize("name", ["trl", "Swift", "verl", "slime"])
def test_each_form(write, name, tmp_path):
    rows = [
        {"prompt": "text", "response": "abc", "label": "10", "bonus": 10},
        {"prompt": [{"role": "user", "content": "chat"}], "response": "abcde", "label": 20, "bonus": 20},
    ]
    graded = onefold.grade(reward=f"{write(FORMS)}:{name}", input=write_rows(tmp_path / "in.jsonl", rows))
    assert [row["reward"] for row in graded] == [13, 25]


@pytest.mark.parametrize(
    ("source", "name", "message"),
    [
        (FORMS, "unknown", r"takes \(x, y\)"),
        (FORMS, "absent", "absent"),
        ("def (", "f", "SyntaxError"),
        ("exit()", "f", "died"),
    ],
)
def test_a_function_that_does_not_load_is_refused(write, responses, source, name, message):
    with pytest.raises(onefold.RefusedError, match=message):
        onefold.grade(reward=f"{write(source)}:{name}", input=responses("a"))


def test_a_failure_costs_only_its_own_sample(write, responses):
    texts = ["good", "hang", "exit", "crash", "good", "raise", "short", "nan", "text", "none", "good"]
    graded = onefold.grade(reward=f"{write(MISBEHAVING)}:reward", input=responses(*texts), reward_timeout=1)
    assert [row["reward"] for row in graded] == [0.5 if text == "good" else None for text in texts]
    assert "more than 1 s" in graded[1]["failure"]
    assert "KeyError: 'oops' (rewards.py line" in graded[5]["failure"]


def test_a_function_that_always_hangs_is_given_up(write, responses):
    with pytest.raises(onefold.FailedError, match="failed on every one of 5000"):
        onefold.grade(
            reward=f"{write(MISBEHAVING)}:reward", input=responses(*["hang"] * 5000), reward_timeout=0.1
        )


def test_rewards_are_weighted_and_none_abstains(responses):
    def only_long(completions):
        return [2 if len(text) > 9 else None for text in completions]

    graded = onefold.grade(
        reward=["math", only_long], reward_weights=[3, 0.25], input=responses("#### 1", "Answer: 1.0")
    )
    assert [(row["reward"], row["answer"]) for row in graded] == [(3, "1"), (3.5, "1.0")]


def test_grpo_counts_failures_apart_from_wrong_answers(grpo_options):
    def fails_on_odd(completions, completion_ids):
        return [float("nan") if sum(ids) % 2 else 5.0 for ids in completion_ids]

    onefold.grpo(**grpo_options | {"custom_rm_path": None}, reward=fails_on_odd)
    step = metrics_of(grpo_options["output_dir"])[0]
    samples = rollouts_of(grpo_options["output_dir"], 1)
    assert step["rollout/reward_failures"] == sum(sample["reward"] is None for sample in samples) > 0
    assert (step["rollout/raw_reward"], step["train/grad_norm"]) == (5, 0)
    assert step["train/tokens"] == sum(len(sample["response_ids"]) for sample in samples if sample["reward"])


def test_a_run_saves_and_stops_when_every_reward_fails(grpo_options):
    def fails_in_round_two(completions, label):
        return [1 / (number < 3) for number in label]

    with pytest.raises(onefold.FailedError, match="ZeroDivisionError"):
        onefold.grpo(**grpo_options | {"custom_rm_path": None}, reward=fails_in_round_two, shuffle=False)
    assert [path.name for path in (grpo_options["output_dir"] / "checkpoints").iterdir()] == ["step-000001"]


def test_saved_rollouts_can_be_graded_again(grpo_options):
    onefold.grpo(**grpo_options)
    path = grpo_options["output_dir"] / "rollouts/round-000002.jsonl"
    graded = onefold.grade(reward=grpo_options["custom_rm_path"], input=path)
    assert [row["reward"] for row in graded] == [row["reward"] for row in read_rows(path)]


@pytest.mark.parametrize("form", ["batch", "single"])
def test_a_prompt_that_hangs_costs_only_its_own_group(grpo_options, write, form):
    source = write(
        "import time\n"
        "def single(args, sample):\n    time.sleep(1000 * (sample.label == 0))\n"
        "    return len(sample.response)\n"
        "def batch(completions, label):\n    time.sleep(1000 * (label[0] == 0))\n"
        "    return [*map(len, completions)]\n"
    )
    options = {
        "n_samples_per_prompt": 20,
        "rollout_batch_size": 1 if form == "batch" else 2,
        "shuffle": False,
    }
    onefold.grpo(**grpo_options | options | {"custom_rm_path": f"{source}:{form}"}, reward_timeout=0.5)
    steps = metrics_of(grpo_options["output_dir"])
    assert [step["rollout/reward_failures"] for step in steps] == [20, 0]
    assert [step["rollout/scored_ratio"] for step in steps] == [0 if form == "batch" else 0.5, 1]


def test_rows_after_many_that_hang_are_still_graded(write):
    rows = [{"response": text} for text in ["hang"] * 34 + ["good"] * 6]
    graded = onefold.grade(reward=f"{write(MISBEHAVING)}:reward", input=rows, reward_timeout=0.3)
    assert [row["reward"] for row in graded] == [None] * 34 + [0.5] * 6


def test_instances_are_called_as_trl_calls_them():
    class Length:
        def __call__(self, completions, scale=1, **columns):
            return [scale * len(messages[0]["content"]) for messages in completions]

    class Tokens:
        def __call__(self, completion_ids, **columns):
            return [len(ids) for ids in completion_ids]

    class ORM:
        pass

    class Swift(ORM):
        def __call__(self, completions, **columns):
            return [len(text) for text in completions]

    row = {"prompt": [{"role": "user", "content": "Q"}], "response": "abc", "response_ids": [7] * 5}
    rewards = [Length(), functools.partial(Length(), scale=10), Tokens(), Swift()]
    (graded,) = onefold.grade(reward=rewards, input=[row])
    assert graded["rewards"] == {"Length": 3, "Length_2": 30, "Tokens": 5, "Swift": 3}


def test_slimes_dotted_path(tmp_path, monkeypatch):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/scoring.py").write_text(FORMS)
    monkeypatch.chdir(tmp_path)
    (graded,) = onefold.grade(custom_rm_path="mine.scoring.slime", input=[{"response": "abc", "label": 4}])
    assert graded["rewards"] == {"slime": 7}


def test_each_reward_is_evaluated_on_its_own(grpo_options, prompts):
    def form(completions):
        return [1] * len(completions)

    def accuracy(completions, label):
        return [float("nan") if number == 0 else 0 for number in label]

    options = {"num_rollout": 1, "n_samples_per_eval_prompt": 2, "skip_eval_before_train": True}
    metrics = onefold.grpo(
        **grpo_options | options,
        reward=[form, accuracy],
        eval_prompt_data=["held", prompts],
        keep_best="eval/held/reward/accuracy/pass@2",
    )["metrics"]
    passes = {
        name.removeprefix("eval/held/reward/"): value for name, value in metrics.items() if "pass@" in name
    }
    assert passes == {"form/pass@1": 1, "form/pass@2": 1, "accuracy/pass@1": 0, "accuracy/pass@2": 0}
    assert (metrics["eval/held/reward/accuracy"], metrics["eval/held/scored_ratio"]) == (0, 6 / 7)
    assert "eval/held, 85% scored" in (grpo_options["output_dir"] / "report.html").read_text()


def test_a_mean_comes_with_its_share_and_no_escape_reaches_the_terminal(model, capfd):
    escape = "\x1b]0;owned\x07\x9b2J"

    def reward(completions):
        if completions != ["good"]:
            raise ValueError(completions[0])
        return [1]

    onefold.grade(reward=reward, input=[{"response": text} for text in [escape] * 11 + ["good"]])
    Host().run(
        [
            "inspect",
            "--model",
            str(model),
            "--dataset",
            str(as_specs("dataset", [{"text": escape, escape: 1}])),
        ]
    )
    with pytest.raises(onefold.RefusedError) as refusal:
        onefold.inspect(model=model, dataset=[{"messages": [{"role": escape, "content": "a"}]}])
    said = "".join([*capfd.readouterr(), str(refusal.value)])
    assert "mean reward 1.0000 (8% of 12 scored)" in said
    assert (said.count("owned"), set(said) & set("\x1b\x07\x9b")) == (7, set())
    image = curves_as_image({escape: [[1, 1]]}, is_labelled=True)
    assert "owned" in "".join(ElementTree.fromstring(base64.b64decode(image.partition(",")[2])).itertext())


def test_a_long_integer_label_keeps_its_digits(tmp_path):
    rows = [
        {"response": rf"\boxed{{{98765432109876543210 + miss}}}", "label": 98765432109876543210}
        for miss in (0, 1)
    ]
    assert [
        row["reward"] for row in onefold.grade(reward="math", input=write_rows(tmp_path / "in.jsonl", rows))
    ] == [1, 0]


@pytest.mark.skipif(not DATA.exists(), reason="the GSM8K data is not here")
def test_math_on_gsm8k(tmp_path):
    solutions = [row["answer"] for row in read_rows(DATA / "gsm8k-test.jsonl")]
    rows = [
        {
            "response": rf"So it is $\boxed{{{int(solution.split('####')[1].replace(',', '')) + miss}}}$.",
            "label": solution,
        }
        for solution in solutions
        for miss in (0, 1)
    ]
    graded = onefold.grade(reward="math", input=write_rows(tmp_path / "in.jsonl", rows))
    assert [row["reward"] for row in graded] == [1, 0] * len(solutions)


def test_a_function_that_fails_only_for_a_group_has_failed(responses):
    with pytest.raises(onefold.FailedError, match="one reward for each completion"):
        onefold.grade(reward=lambda completions: [1.0], input=responses("a", "b"))


def test_a_null_label_is_not_replaced_by_another_column(tmp_path):
    data = write_rows(tmp_path / "in.jsonl", [{"response": "#### 5", "label": None, "answer": "5"}])
    assert onefold.grade(reward="math", input=data)[0]["reward"] == 0
