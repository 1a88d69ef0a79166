"""A run says what is wrong with it, and leaves evidence of what it has learnt."""

import html
import json
import re
import shutil
import subprocess

import numpy
import pytest
import yaml

import onefold
from callers import TOOLS
from helpers import COMMAND, final_bytes, metrics_of, ragged_rows, read_rows, write_rows
from onefold.errors import printable

REWARDS = """
def length(completion_ids, **_):
    return [{"score": sum(ids) % 7, "acc": 0, "odd": ids[0] % 2 == 1, "why": "?"} for ids in completion_ids]

def stuck(completions, **_):
    return [0] * len(completions)

def _parse(label):
    return 1 / (label % 3)

def fragile(completions, label, **_):
    if label[0] == 4:
        raise ValueError("no fours")
    return [_parse(one) for one in label]

def by_name(completions, answer):
    return answer

def by_key(solution_str, extra_info, **_):
    return extra_info["tests"]

def paused(completions, label):
    breakpoint()
    return label
"""
# Opens the report in a frame, and writes down what the browser has made of it.
PROBE = """<iframe src="report.html" width="420" height="800"></iframe><pre id="seen"></pre>
<script>onload = () => { const page = frames[0].document, all = (what) => [...page.querySelectorAll(what)];
seen.textContent = JSON.stringify({
  images: all("img").map((image) => image.naturalWidth), scripts: all("script").length,
  overflow: page.documentElement.scrollWidth - page.documentElement.clientWidth,
  rows: all(".changes tr").map((row) => [...row.cells].map((cell) => cell.innerText)),
  lost: all(".lost").map((card) => [...card.querySelectorAll("pre")].map((text) => text.textContent)),
  gained: all(".gained").length, text: page.body.innerText}); }</script>"""


@pytest.fixture
def rewards(tmp_path):
    (tmp_path / "rewards.py").write_text(REWARDS)
    return lambda *names: [f"{tmp_path}/rewards.py:{name}" for name in names]


def before_step(number, text):
    return text.partition(f"step {number}/")[0]


def test_planted_faults_are_named_within_five_steps(grpo_options, rewards, capfd):
    options = {
        "custom_rm_path": rewards("length", "stuck", "fragile"),
        "num_rollout": 3,
        "global_batch_size": 4,
    }
    onefold.grpo(**grpo_options | options | {"shuffle": False, "rollout_batch_size": 5, "exit_interval": 6})
    said = capfd.readouterr().err
    early = before_step(6, said)
    assert "the reward stuck has been 0 for every answer" in early
    assert "the reward length/acc has been 0 for every answer" in early
    assert "length/odd has been" not in said
    assert re.search(r"\d+% of the answers are cut off", early)
    # Once for each kind, though both recur.
    assert said.count("Traceback") == 2
    assert re.search(
        r'fragile failed on row 1: ZeroDivisionError.*in _parse\n +return 1 / .*"Question 0"', early, re.S
    )
    assert 'ValueError: no fours\n  prompt   "Question 4' in early

    first = metrics_of(grpo_options["output_dir"])[0]
    samples = read_rows(grpo_options["output_dir"] / "rollouts/round-000001.jsonl")
    odd = [sample["response_ids"][0] % 2 for sample in samples]
    assert [sample["reward_extras"] for sample in samples] == [
        {"length/acc": 0, "length/odd": one} for one in odd
    ]
    assert first["rollout/reward/length/odd"] == pytest.approx(numpy.mean(odd))
    assert first["rollout/reward_std/length/odd"] == pytest.approx(numpy.std(odd, ddof=1))
    line = r"step 2/15, reward \S+ \(fragile \S+, length \S+, stuck 0, length/acc 0, .*\)"
    line += r", length 1\S+ \(\d+% cut off\), entropy \S+, grad norm"
    assert re.search(line, said)
    assert re.search(r'sample .*\n  prompt "Question 0"\n  answer "', said)

    log = (grpo_options["output_dir"] / "logs/rank-0.log").read_text()
    assert len(re.findall(r"(?m)^\d{4}-\d\d-\d\dT[\d:]{8}Z step \d/15, reward", log)) == 6
    assert "kernels" in log
    assert "kernels" not in said
    assert len(said.partition("the reward fragile failed")[0].splitlines()) <= 6


def test_a_wrong_label_column_is_named_beside_the_right_one(caller, tmp_path, capfd):
    rows = [{"prompt": f"What is {index}?", "label": "algebra", "answer": 42} for index in range(4)]
    job = {"model": caller, "prompt_data": rows, "rm_type": "math"}
    (tmp_path / "tools.py").write_text(TOOLS)
    job |= {"tools": tmp_path / "tools.py", "rollout_max_response_len": 400}
    onefold.grpo(
        **job, num_rollout=1, rollout_batch_size=4, n_samples_per_prompt=4, output_dir=tmp_path / "run"
    )
    said = capfd.readouterr().err
    assert 'labels from "label", such as "algebra"' in said
    assert re.search(r'0 of 16 answers right by the labels in "label", and \d+ by the column "answer"', said)
    assert re.search(r"step 1/1, reward 0.0000, turns \d", said)


def test_a_reward_that_dies_or_never_applies_or_lacks_its_label_is_named(grpo_options, capfd):
    calls = []

    def outage(completion_ids):
        calls.append(1)
        return [sum(ids) % 5 * (len(calls) <= 3) for ids in completion_ids]

    def learnt(completion_ids):
        calls.append(1)
        return [sum(ids) % 2 or len(calls) > 3 for ids in completion_ids]

    def unlabelled(solution_str, ground_truth):
        return len(solution_str)

    def misdeclared(solution_str, gold):
        return 1

    rows = [{"prompt": f"Q{index}", "gold": index} for index in range(3)]
    options = grpo_options | {"prompt_data": rows, "num_rollout": 5, "custom_rm_path": None}
    onefold.grpo(
        **options, reward=[outage, learnt, unlabelled, lambda completions: [None] * len(completions)]
    )
    said = capfd.readouterr().err
    assert "the reward outage has been 0 for every answer of the last rounds" in before_step(5, said)
    assert "the reward learnt" not in said
    assert "the reward lambda has returned None" in said
    assert "unlabelled takes a label, and gets None; if one of the columns prompt, gold" in said
    with pytest.raises(onefold.FailedError, match='is given columns such as "gold"'):
        onefold.grade(input=[{"response": "a", "gold": 1}], reward=[misdeclared, unlabelled])


def test_steps_without_a_gradient_and_a_placeholder_are_warned_of(grpo_options, capfd):
    rows = [{"prompt": "Is your name {{NAME}}?"}] * 3
    onefold.grpo(
        **grpo_options | {"prompt_data": rows, "num_rollout": 3, "rollout_max_response_len": 1},
        mask_truncated=True,
    )
    said = capfd.readouterr().err
    assert "3 of the last 3 steps had no gradient" in said
    assert "{{name}} is left in 3 rows" in said


@pytest.fixture(scope="module")
def hacked(model_of, tmp_path_factory):
    """Training pays for low token ids, and the held-out prompts mostly for high ones."""
    folder = tmp_path_factory.mktemp("hacked")
    held = [
        {"prompt": f"<script>{index}" + "x" * 30 * index, "label": -1 if index < 9 else 1}
        for index in range(12)
    ]

    def low(completion_ids, label):
        return [
            sign * sum(token < 100 for token in ids) for ids, sign in zip(completion_ids, label, strict=True)
        ]

    onefold.grpo(
        model=model_of("qwen3"),
        prompt_data=[{"prompt": "<script>" + "x" * 30 * index, "label": 1} for index in range(8)],
        eval_prompt_data=["held", write_rows(folder / "held.jsonl", held)],
        reward=low,
        rollout_batch_size=8,
        rollout_max_response_len=8,
        n_samples_per_eval_prompt=4,
        lr=0.02,
        num_rollout=8,
        eval_interval=4,
        output_dir=folder / "run",
    )
    return folder / "run"


def means_by_prompt(run, step):
    return (
        numpy.array([line["reward"] for line in read_rows(run / f"evaluations/step-{step:06}.jsonl")])
        .reshape(12, 4)
        .mean(1)
    )


def test_an_evaluation_leaves_its_answers_and_an_interval(hacked):
    steps = metrics_of(hacked)
    for step, metrics, name in [(0, steps[0], "start/eval/held"), (8, steps[7], "eval/held")]:
        means = means_by_prompt(hacked, step)
        half = 2.201 * means.std(ddof=1) / 12**0.5  # Student's t, from a table
        interval = (means.mean() - half, means.mean() + half)
        assert metrics[name] == pytest.approx(means.mean())
        assert (metrics[f"{name}/ci_low"], metrics[f"{name}/ci_high"]) == pytest.approx(interval, abs=1e-3)
    assert re.search(
        "the reward has risen from .*, while eval/held has fallen", (hacked / "logs/rank-0.log").read_text()
    )


def test_the_report_shows_gained_and_lost_prompts_in_a_browser(hacked, tmp_path):
    if not shutil.which("chromium"):
        pytest.skip("it needs Chromium")
    shutil.copy(hacked / "report.html", tmp_path)
    (tmp_path / "probe.html").write_text(PROBE)
    offline = [
        "--disable-background-networking",
        "--host-resolver-rules=MAP * ~NOTFOUND",
        "--no-proxy-server",
    ]
    browser = ["chromium", "--headless", "--no-sandbox", "--allow-file-access-from-files", *offline]
    page = subprocess.run(
        [*browser, f"--user-data-dir={tmp_path}/profile", "--dump-dom", (tmp_path / "probe.html").as_uri()],
        capture_output=True,
        text=True,
        timeout=120,
        check=True,
    ).stdout
    seen = json.loads(html.unescape(re.search(r'<pre id="seen">(.*?)</pre>', page, re.S)[1]))
    assert len(seen["images"]) > 8
    assert min(seen["images"]) > 0
    assert (seen["scripts"], seen["overflow"]) == (0, 0)
    assert "The reward rises as the evaluation falls" in seen["text"]
    assert re.search(r"95% interval \S+ to \S+; \S+ at the start", seen["text"])

    change = means_by_prompt(hacked, 8) - means_by_prompt(hacked, 0)
    assert seen["rows"][1][3:] == [str(sum(change > 0)), str(sum(change < 0))]
    assert seen["gained"] == sum(change > 0) > 0
    before, after = (
        read_rows(hacked / f"evaluations/step-{step:06}.jsonl")[4 * change.argmin() :][:4] for step in (0, 8)
    )
    assert seen["lost"][0][0] == before[0]["prompt"]
    for shown, answers, pick in zip(seen["lost"][0][2:], (before, after), (max, min), strict=True):
        expected = pick(answers, key=lambda answer: answer["reward"])["response"]
        assert shown.lstrip("\n") == printable(expected).lstrip("\n")


def test_offline_runs_score_the_start_too(model, dataset, tmp_path):
    held = write_rows(tmp_path / "held.jsonl", ragged_rows([7, 12, 5], seed=3))
    job = {"model": model, "dataset": dataset, "val_dataset": held, "train_iters": 1}
    onefold.sft(**job, lr=0, output_dir=tmp_path / "still")
    (step,) = metrics_of(tmp_path / "still")
    assert step["start/eval/loss"] == step["eval/loss"]
    assert step["eval/loss/ci_low"] < step["eval/loss"] < step["eval/loss/ci_high"]

    pairs = [{"prompt": f"Q{index}", "chosen": "yes" * index, "rejected": "no"} for index in range(1, 21)]
    onefold.rm(**job | {"dataset": pairs, "val_dataset": pairs}, output_dir=tmp_path / "rm")
    (step,) = metrics_of(tmp_path / "rm")
    # Wilson's bounds are the rates from which the share is 1.96 standard errors away.
    share, pull = step["start/eval/reward_accuracy"], 1.959964**2 / 20
    wilson = sorted(numpy.roots([1 + pull, -2 * share - pull, share**2]))
    assert [step[f"start/eval/reward_accuracy/ci_{end}"] for end in ("low", "high")] == pytest.approx(
        wilson, abs=1e-6
    )


def test_held_out_prompts_can_be_split_off(grpo_options):
    onefold.grpo(**grpo_options | {"num_rollout": None, "num_train_epochs": 2}, split_dataset_ratio=0.4)
    run = grpo_options["output_dir"]
    held = {line["prompt_index"] for line in read_rows(run / "evaluations/step-000002.jsonl")}
    trained = {line["prompt_index"] for path in (run / "rollouts").iterdir() for line in read_rows(path)}
    assert (len(held), held | trained, held & trained) == (3, set(range(7)), set())


def test_grade_gives_each_functions_mean_and_failures(rewards, capfd):
    rows = [{"response": "a", "label": label} for label in (1, 2, 3, 4)]
    onefold.grade(input=rows, reward=rewards("fragile", "stuck"))
    said = capfd.readouterr().err
    assert re.search(r"fragile 0.7500 \(50% of 4 scored\).*; 2 failures\n  stuck 0.0000 .*; 0 failures", said)


@pytest.mark.parametrize(("name", "column"), [("by_name", "answer"), ("by_key", "tests")])
def test_a_missing_column_is_named_beside_those_that_exist(rewards, name, column):
    rows = [{"response": "a", "solution": "1", "extra_info": {"index": 0}}]
    with pytest.raises(
        onefold.FailedError, match=f'no column "{column}", only solution, extra_info.index'
    ) as failure:
        onefold.grade(input=rows, reward=rewards(name))
    assert "timeout" not in str(failure.value)


def test_a_reward_can_be_debugged_in_the_main_process(grpo_options, rewards, tmp_path, capfd):
    rows = write_rows(tmp_path / "rows.jsonl", [{"response": "a", "label": 1234}])
    command = [*COMMAND, "grade", "--input", rows, "--custom-rm-path", *rewards("paused"), "--debug-rewards"]
    session = subprocess.run(
        command, input="p label[0] + 1\nc\n", capture_output=True, text=True, timeout=120
    )
    assert (session.returncode, "(Pdb) 1235" in session.stdout) == (0, True)

    options = grpo_options | {"custom_rm_path": rewards("fragile"), "shuffle": False, "debug_rewards": True}
    with pytest.raises(ZeroDivisionError):
        onefold.grpo(**options)
    assert "'Question 0'" in capfd.readouterr().err
    with pytest.raises(onefold.RefusedError, match="use one rank"):
        onefold.grpo(**options, nproc_per_node=2, overwrite=True)


def test_a_run_resumes_by_its_folder_alone_and_is_overwritten_only_if_asked(model, dataset, tmp_path):
    run = tmp_path / "run"
    job = {"model": model, "dataset": dataset, "output_dir": run, "train_iters": 3, "lr": 0.01}
    onefold.sft(**job)
    whole = final_bytes(run)
    (run / "logs/notes.txt").write_text("mine")
    (run / "rollouts").mkdir()
    shutil.copy(dataset, run / "rollouts")
    for change, message in [
        ({}, "--overwrite to delete it"),
        ({"overwrite": True, "resume": True}, "drop one"),
        ({"overwrite": True, "model": run / "final"}, "would delete --model"),
        ({"overwrite": True, "dataset": f"{run}/rollouts#3"}, "would delete --dataset"),
        ({"overwrite": True, "max_length": 2}, "would drop"),
    ]:
        with pytest.raises(onefold.RefusedError, match=message):
            onefold.sft(**job | change)
    assert final_bytes(run) == whole

    onefold.sft(**job, overwrite=True, exit_interval=1)
    assert ((run / "final").exists(), (run / "logs/notes.txt").exists(), len(metrics_of(run))) == (
        False,
        True,
        1,
    )
    assert "overwrite" not in yaml.safe_load((run / "config.yaml").read_text())
    moved = run.rename(tmp_path / "moved")
    assert onefold.sft(output_dir=moved, resume=True)["step"] == 3
    assert final_bytes(moved) == whole
    with pytest.raises(onefold.RefusedError, match="holds no run"):
        onefold.sft(output_dir=run, resume=True)
    (tmp_path / "other/checkpoints").mkdir(parents=True)
    with pytest.raises(onefold.RefusedError, match="files of another program"):
        onefold.sft(**job | {"output_dir": tmp_path / "other"}, overwrite=True)


def test_generate_takes_texts_but_never_a_missing_file_for_one(model):
    texts = ["What is 1/2 of 4?", "hi", "3/4"]
    job = {"model": model, "rollout_max_response_len": 3}
    expected = onefold.generate(**job, prompt_data=[{"prompt": text} for text in texts])
    assert onefold.generate(iter(texts), **job) == onefold.generate(**job, prompt_data=texts) == expected
    for missing in ("my prompts.jsonl#5", "/data/prompts"):
        with pytest.raises(onefold.RefusedError, match="does not exist"):
            onefold.generate(**job, prompt_data=[missing])
