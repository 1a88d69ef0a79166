"""`plan`, as the check before a launch."""

import shlex

import pytest

import onefold
from helpers import load_tokenizer, run_cli, write_rows

ROWS = [{"prompt": "Why" + "?" * 10 * index, "topic": "algebra", "answer": str(index)} for index in range(8)]


@pytest.fixture
def job(model, tmp_path):
    return {"model": model, "prompt_data": write_rows(tmp_path / "rows.jsonl", ROWS), "rm_type": "math"}


def test_lengths_are_shown_against_the_limit_and_each_reward_is_called_once(job, model, tmp_path):
    def counted(completions, answer):
        with (tmp_path / "calls").open("a") as calls:
            calls.write(f"{completions} {answer}\n")
        return [0.5]

    plan = onefold.plan("grpo", **job, reward=counted, rollout_max_prompt_len=60)
    template = load_tokenizer(model).apply_chat_template
    lengths = [
        len(template([{"role": "user", "content": row["prompt"]}], add_generation_prompt=True)["input_ids"])
        for row in ROWS
    ]
    shown = plan["lengths"]["prompts"]
    assert (shown["longest"], shown["over_limit"]) == (max(lengths), sum(length > 60 for length in lengths))
    assert (plan["rewards"], plan["label_key"], plan["warnings"]) == (
        {"counted": 0.5, "math": 1},
        "answer",
        [],
    )
    assert (tmp_path / "calls").read_text() == "['0'] ['0']\n"
    for name in ("dapo", "deepscaler", "exact", "f1"):
        assert onefold.plan("grpo", **job | {"rm_type": name})["rewards"] == {name: 1}


@pytest.mark.parametrize(
    ("change", "warning"),
    [
        ({"label_key": "topic"}, 'labels from "topic", such as "algebra", are mostly no numbers'),
        ({"label_key": "topic", "rm_type": "exact"}, "are all the same"),
        ({"label_key": "prompt"}, "are the prompts themselves"),
        ({"rollout_max_response_len": 1}, "will be cut off"),
        ({"reward": lambda completions: [0]}, "gives 0 to an answer that is the label itself"),
        ({"prompt_data": "gone.jsonl"}, "gone.jsonl does not exist here"),
        ({"eval_prompt_data": "gone.jsonl"}, "gone.jsonl does not exist here"),
        ({"tools": "gone.py"}, "gone.py does not exist here"),
        ({"output_dir": __file__}, "is not a folder"),
        ({"custom_rm_path": "gone.py:score"}, "gone.py does not exist here"),
    ],
)
def test_a_planted_fault_is_warned_of(job, change, warning):
    plan = onefold.plan("grpo", **job | change)
    (said,) = plan["warnings"]
    assert warning in said
    assert any("gone" in item for item in plan["not_checked"]) == ("gone" in warning)


def test_what_would_stop_the_job_stops_the_plan(job, model):
    with pytest.raises(onefold.RefusedError, match='no column "tests", only prompt, topic, answer'):
        onefold.plan("grpo", **job, reward=lambda completions, tests: [1])
    with pytest.raises(onefold.RefusedError, match='no "solution" to reward against'):
        onefold.plan("grpo", **job, label_key="solution")
    with pytest.raises(onefold.RefusedError, match="line 1: the row has"):
        onefold.plan("dpo", model=model, dataset=job["prompt_data"])
    held_out = [{"prompt": "Why?", "answer": "1"}]
    with pytest.raises(onefold.RefusedError, match='no column "topic"'):
        onefold.plan("grpo", **job, reward=lambda completions, topic: [1], eval_prompt_data=held_out)
    with pytest.raises(onefold.RefusedError, match="needs a reward"):
        onefold.plan("grpo", **job | {"rm_type": None})
    of_a_group = onefold.plan("grpo", **job, reward=lambda completions: [1 / (len(completions) - 1)] * 2)
    assert of_a_group["rewards"]["lambda"] == 1
    many = [{"text": "a" * (1 + index % 9)} for index in range(1500)]
    plan = onefold.plan("sft", model=model, dataset=many, max_length=9, keep_best="eval/loss")
    assert (plan["lengths"]["rows"]["rows"], plan["lengths"]["rows"]["over_limit"]) == (1000, 111)
    assert "the rows after the first 1000" in plan["not_checked"]
    assert any(item.startswith("--keep-best") for item in plan["not_checked"])


def test_hosts_get_their_memory_checked_and_their_commands(model):
    secret = "https://me:hunter2@127.0.0.1/score"
    words = f"grpo --model {model} --system 'Be brief' --nnodes 2 --nproc-per-node 3"
    words += " --tensor-model-parallel-size 2"
    words += f" --device npu --optimizer-cpu-offload --rm-type remote_rm --rm-url {secret}"
    result = run_cli("plan", *shlex.split(words), "--device-memory=64GiB", "--host-memory", "8GiB")
    assert result.returncode == 2
    assert "the fullest host needs 12.0 GiB of memory" in result.stderr
    assert "tensor groups span hosts" in result.stderr
    assert "32 prompts x 8 answers = 256 samples per round" in result.stdout
    assert "hunter2" not in result.stdout + result.stderr
    command = result.stdout.splitlines()[-1].removeprefix("host 1").replace("<hidden>", "me:hunter2")
    assert shlex.split(command) == [
        "onefold",
        *shlex.split(f"{words} --master-addr ADDRESS_OF_HOST_0 --node-rank 1"),
    ]

    layout = {
        "nnodes": 2,
        "nproc_per_node": 4,
        "tensor_model_parallel_size": 2,
        "pipeline_model_parallel_size": 2,
    }
    plan = onefold.plan("sft", model=model, device_memory="64GiB", host_memory="1TiB", **layout)
    assert (plan["groups_across_hosts"], plan["fits_host"]) == (["pipeline"], True)
