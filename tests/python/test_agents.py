"""An agent's own process plays the episodes, through the endpoint."""

import shlex
import socket
import subprocess
import sys

import psutil
import pytest

import onefold
from callers import assert_first_step_is_right
from helpers import as_arguments, final_bytes, load_tokenizer, metrics_of, rollouts_of, wait_until, write_rows

ROWS = [{"prompt": f"Question {index}", "metadata": {"n": index}} for index in range(2)]
PREAMBLE = """
import json, os, sys, urllib.error, urllib.request

given = json.load(open(os.environ["RELAX_INPUT_JSON"]))
messages = given["messages"]
TOOLS = [{"type": "function", "function": {"name": "add"}}]


def ask(messages, key=os.environ["RELAX_SESSION_ID"], **fields):
    body = json.dumps({"messages": messages, "tools": TOOLS, "temperature": 0} | fields).encode()
    url = os.environ["RELAX_BASE_URL"] + "/chat/completions"
    request = urllib.request.Request(url, body, {"Authorization": f"Bearer {key}"})
    return json.load(urllib.request.urlopen(request))["choices"][0]["message"]


def finish(reward):
    json.dump({"reward": reward}, open(os.environ["RELAX_OUTPUT_JSON"], "w"))
"""
# Some of its episodes ask the second question again, and some start afresh.
FORKING = """
first = ask(messages)
messages += [first, {"role": "tool", "content": "one"}]
second = ask(messages)
if first.get("tool_calls"):
    ask(messages[:-1] + [{"role": "tool", "content": "two"}])
if second.get("tool_calls"):
    ask([{"role": "user", "content": "Sum it up."}])
third = ask(messages + [second, {"role": "user", "content": "Go on."}])
finish(sum(len(turn["content"] or "") for turn in (first, second, third)))
"""


@pytest.fixture
def agent(tmp_path):
    def command(code, preamble=PREAMBLE):
        (tmp_path / "agent.py").write_text(preamble + code)
        return {"agent_command": f"{shlex.quote(sys.executable)} agent.py", "agent_cwd": tmp_path}

    return command


@pytest.fixture
def job(caller, tmp_path):
    return {
        "model": caller,
        "prompt_data": write_rows(tmp_path / "rows.jsonl", ROWS),
        "output_dir": tmp_path / "run",
        "rollout_batch_size": 2,
        "n_samples_per_prompt": 4,
        "save_rollouts": True,
    }


def test_branches_share_their_episodes_advantage_and_train_a_turn_once(agent, job, caller_of):
    lines = assert_first_step_is_right(job | agent(FORKING) | {"model": caller_of("qwen3_5_moe_text")})
    episodes = {line["episode"]: line["turns"] for line in lines}
    assert len(episodes) == 8 < len(lines)
    assert metrics_of(job["output_dir"])[0]["rollout/forks"] == (len(lines) - 8) / 8
    for episode, turns in episodes.items():
        masks = ["0" + "".join(map(str, line["loss_mask"])) for line in lines if line["episode"] == episode]
        assert "".join(masks).count("01") == turns
    assert "Episodes fork" in (job["output_dir"] / "report.html").read_text()


def test_a_round_with_branches_resumes(agent, job, tmp_path):
    job |= agent(FORKING) | {"global_batch_size": 4, "lr": 1e-3, "episode_workers": 1}
    onefold.grpo(**job)
    onefold.grpo(**job | {"output_dir": tmp_path / "parts", "exit_interval": 1})
    onefold.grpo(**job | {"output_dir": tmp_path / "parts", "resume": True})
    assert len(metrics_of(tmp_path / "parts")) == 2
    assert final_bytes(tmp_path / "parts") == final_bytes(job["output_dir"])


OFFICIAL = """
import openai

client = openai.OpenAI()
messages = [{"role": "user", "content": "Add."}]
tools = [{"type": "function", "function": {"name": "add"}}]
while True:
    with client.chat.completions.stream(model="any", messages=messages, tools=tools) as stream:
        message = stream.get_final_completion().choices[0].message
    if not message.tool_calls:
        break
    calls = [call.model_dump(include={"id", "type", "function"}) for call in message.tool_calls]
    messages.append({"role": "assistant", "content": message.content, "tool_calls": calls})
    messages += [{"role": "tool", "tool_call_id": call.id, "content": "42"} for call in message.tool_calls]
"""


def test_the_official_client_streams_and_calls_tools_past_any_proxy(agent, caller, monkeypatch):
    options = {
        "model": caller,
        "prompt_data": [{"prompt": "Add."}],
        "n_samples_per_prompt": 3,
        "max_turns": 3,
    }
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{deaf.getsockname()[1]}")
        lines = onefold.generate(**options, **agent(OFFICIAL, preamble=""))
    assert len(lines) == 3
    assert max(line["turns"] for line in lines) > 1
    tokenizer = load_tokenizer(caller)
    for line in lines:
        assert "failure" not in line
        given = [
            token for token, mask in zip(line["response_ids"], line["loss_mask"], strict=True) if not mask
        ]
        assert tokenizer.decode(given).count("<tool_response>\n42\n") == sum(
            turn["role"] == "tool" for turn in line["messages"]
        )


FAILING = """
import subprocess, time

n = given["metadata"]["n"]
if n == 0:
    sys.exit()
try:
    ask(messages, key="another")
    sys.exit("a wrong key was taken")
except urllib.error.HTTPError as error:
    assert error.code == 401
ask(messages, max_tokens=1)
if n == 1:
    raise KeyError("broken")
if n == 2:
    time.sleep(1000)
finish(float("nan") if n == 3 else float(os.environ["POINTS"]))
while n == 4:
    ask(messages)
"""


def test_each_way_of_failing_is_named_and_a_limit_is_none_of_them(agent, job):
    rows = [{"prompt": "Go.", "metadata": {"n": n}} for n in range(6)]
    job |= {"prompt_data": rows, "rollout_batch_size": 6, "n_samples_per_prompt": 2, "shuffle": False}
    onefold.grpo(**job, **agent(FAILING), agent_timeout=6, max_turns=2, agent_env="POINTS=0.8125")
    lines = {line["prompt_index"]: line for line in rollouts_of(job["output_dir"], 1)}
    expected = [
        "without asking the model",
        "exited with 1",
        "more than 6 s (--agent-timeout)",
        "reward is nan",
    ]
    for n, text in enumerate(expected):
        assert text in lines[n]["failure"]
    assert "KeyError: 'broken'" in lines[1]["failure"]
    assert [(lines[n]["reward"], lines[n]["limit"]) for n in (4, 5)] == [(0.8125, "turns"), (0.8125, None)]
    assert "0.8125" not in (job["output_dir"] / "config.yaml").read_text()


def test_no_agent_outlives_a_job_that_is_killed(agent, job, tmp_path):
    options = job | agent("open(f'{os.getpid()}.pid', 'w').close()\nimport time; time.sleep(1000)")
    process = subprocess.Popen(as_arguments("grpo", **options, episode_workers=2))
    try:
        wait_until(lambda: len(list(tmp_path.glob("*.pid"))) == 2, interval=0.05)
        agents = [psutil.Process(int(path.stem)) for path in tmp_path.glob("*.pid")]
    finally:
        process.kill()
        process.wait(60)

    def has_ended(agent):
        try:
            return agent.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    wait_until(lambda: all(map(has_ended, agents)), interval=0.05)
