"""Episodes of tools and environments, against TRL and transformers."""

import enum
import json
import runpy
import statistics
import time
from typing import Any, Literal

import datasets
import psutil
import pytest
import trl
from transformers.utils import get_json_schema

import onefold
from callers import ANSWER, TOOLS, assert_first_step_is_right, sampled_turns
from helpers import (
    TEMPLATES,
    assert_same_samples,
    assert_same_training,
    final_bytes,
    load_model,
    load_tokenizer,
    metrics_of,
    rollouts_of,
    write_rows,
)
from onefold.episodes.schemas import schema_of
from onefold.host import Host

ROWS = [
    {"prompt": [{"role": "user", "content": f"Question {index}" + " more" * index}], "label": 42, "n": index}
    for index in range(4)
]
COUNTER = '''
import threading


class Counter:
    def __init__(self):
        self.lock = threading.Lock()

    def reset(self, n, **row):
        self.total = n
        return f" Start at {n}."

    def add(self, a: int, b: int) -> int:
        """Adds to the total.

        Args:
            a: One.
            b: Another.
        """
        self.total += a + b
        return self.total

    def get_reward(self):
        return self.total / 100


def tenth(environments, **columns):
    return [environment.total / 10 for environment in environments]
'''


@pytest.fixture
def tools(tmp_path):
    (tmp_path / "tools.py").write_text(TOOLS)
    return tmp_path / "tools.py"


@pytest.fixture
def job(caller, tools, tmp_path, reward_file):
    return {
        "model": caller,
        "tools": tools,
        "prompt_data": write_rows(tmp_path / "rows.jsonl", ROWS),
        "custom_rm_path": reward_file,
        "output_dir": tmp_path / "run",
        "num_rollout": 2,
        "rollout_batch_size": 2,
        "n_samples_per_prompt": 4,
        "max_turns": 4,
        "reward_workers": 1,
        "save_rollouts": True,
        "lr": 1e-3,
    }


def play(model, rows=ROWS, **options):
    return onefold.generate(model=model, prompt_data=rows, **{"n_samples_per_prompt": 4} | options)


def assert_trl_agrees(model, lines, tmp_path, limit=2048, **contract):
    """TRL is given our sampled turns, and must make the same episodes of them."""
    trainer = trl.GRPOTrainer(
        load_model(model),
        lambda completions, **_: [0.0] * len(completions),
        trl.GRPOConfig(
            str(tmp_path / "trl"),
            use_cpu=True,
            bf16=False,
            num_generations=2,
            max_completion_length=limit,
            max_tool_calling_iterations=2,
        ),
        datasets.Dataset.from_list(ROWS),
        processing_class=load_tokenizer(model),
        **contract,
    )
    trainer._get_per_token_logps_and_entropies = lambda *_, **__: (None, None, None)
    for line in lines:
        script = iter(sampled_turns(line))
        trainer._generate_single_turn = lambda prompts, *_, script=script, **__: (
            [list(turn) for turn in [next(script)] for _ in prompts],
            None,
            None,
        )
        batch = trainer._generate_and_score_completions(
            [json.loads(json.dumps(ROWS[line["prompt_index"]]))] * 8
        )
        assert batch["prompt_ids"][0].tolist() == line["prompt_ids"]
        assert batch["completion_ids"][0].tolist() == line["response_ids"]
        assert batch["tool_mask"][0].tolist() == line["loss_mask"]


@pytest.mark.parametrize("family", ["qwen2", "qwen3", "qwen3_5_text", "qwen3_5_moe_text", "llama"])
def test_ids_and_masks_are_trls(family, caller_of, tools, tmp_path):
    limit = 200 if family == "qwen2" else 2048
    lines = play(
        caller_of(family), tools=tools, max_turns=3, rollout_max_response_len=limit, n_samples_per_prompt=6
    )
    assert len({line["turns"] for line in lines}) > 1
    assert {line["limit"] for line in lines} >= {None, "tokens" if family == "qwen2" else "turns"}
    functions = runpy.run_path(str(tools))
    assert_trl_agrees(caller_of(family), lines, tmp_path, limit, tools=[functions["add"], functions["shout"]])


def test_glm_is_given_what_its_template_prints_between_turns(caller_of, tools):
    """TRL prints <|observation|> again after a turn that has ended with it."""
    model = caller_of("glm4_moe")
    lines = play(model, tools=tools, max_turns=2, n_samples_per_prompt=6)
    played = [line for line in lines if line["turns"] == 2]
    assert played
    for line in played:
        asked = load_tokenizer(model).apply_chat_template(
            line["messages"][:-1], add_generation_prompt=True, tokenize=False
        )
        said, given = (span["text"] for span in line["spans"][1:3])
        assert (said + given).count("<|observation|>") == 1
        assert (said + given).endswith(asked[asked.index("<|observation|>") :])


def test_an_environment_is_trls_and_rewards_see_it(caller, tmp_path):
    (tmp_path / "counter.py").write_text(COUNTER)
    source = tmp_path / "counter.py"
    lines = play(caller, environment=f"{source}:Counter", reward=f"{source}:tenth", max_turns=3)
    for line in lines:
        results = [turn["content"] for turn in line["messages"] if turn["role"] == "tool"]
        total = [line["prompt_index"], *(int(result) for result in results if result.isdigit())][-1]
        assert line["rewards"] == {"tenth": total / 10, "Counter": total / 100}
        assert "pickled_environment" not in line
    assert_trl_agrees(caller, lines, tmp_path, environment_factory=runpy.run_path(str(source))["Counter"])


def test_schemas_are_those_of_transformers():
    class Colour(enum.Enum):
        RED = "red"

    def search(
        query: str,
        tags: list[str],
        where: tuple[int, float],
        weights: dict[str, list[bool]],
        anything: Any,
        size: int | str | None = None,
        mode: Literal["a", 1] = "a",
        colour: Colour = Colour.RED,
        mixed: list[int] | str = "",
        unit: str = "m",
    ) -> list[str] | None:
        """Looks things up.

        At length.

        Args:
            query (str): What to find,
                note: over two lines.

            tags: Tags.
            where: A place.
            weights: Weights.
            anything: Any.
            size: A size.
            mode: A mode.
            colour: A colour.
            mixed: Either.
            unit: A unit (choices: ["m", "km"])

        Returns:
            What was found.

        Raises:
            ValueError: Never.
        """

    assert json.dumps(schema_of(search, "search")) == json.dumps(get_json_schema(search))


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("qwen3", {"rollout_temperature": 1.3}),
        ("qwen3_5_text", {"calculate_per_token_loss": True}),
        (
            "qwen3_5_moe_text",
            {"use_rollout_routing_replay": True, "rollout_max_running": 3, "kv_pool_tokens": 4000},
        ),
    ],
)
def test_log_probs_and_the_first_gradient_are_those_of_transformers(family, options, caller_of, job):
    assert_first_step_is_right(job | {"model": caller_of(family)} | options)


def test_nothing_is_computed_twice_and_giving_way_changes_nothing(caller_of, job, tmp_path):
    job |= {"model": caller_of("qwen3_5_text"), "num_rollout": 1, "rollout_max_response_len": 500}
    onefold.grpo(**job)
    lines = rollouts_of(job["output_dir"], 1)
    contexts = computed = 0
    for number, line in enumerate(lines):
        mask, prompt = line["loss_mask"], len(line["prompt_ids"])
        starts = [at for at in range(len(mask)) if mask[at] and (at == 0 or not mask[at - 1])]
        contexts += sum(prompt + start for start in starts)
        # The prompt once for a group, and then each observation with the token before it.
        computed += prompt * (number % 4 == 0) + mask.count(0) + len(starts) - 1
    (metrics,) = metrics_of(job["output_dir"])
    assert metrics["rollout/cached_token_ratio"] == pytest.approx(1 - computed / contexts)
    assert metrics["rollout/turns"] == statistics.fmean(line["turns"] for line in lines)
    assert metrics["rollout/tool_calls"] > metrics["rollout/tool_errors"] > metrics["rollout/forks"] == 0

    longest = max(len(line["prompt_ids"]) for line in lines) + 520
    onefold.grpo(**job | {"output_dir": tmp_path / "tight", "kv_pool_tokens": longest})
    assert (
        metrics_of(tmp_path / "tight")[0]["rollout/cached_token_ratio"]
        < metrics["rollout/cached_token_ratio"]
    )
    assert_same_samples(tmp_path / "tight", job["output_dir"], 1)


@pytest.mark.parametrize(
    "layout",
    [
        {"nproc_per_node": 2},
        {"nproc_per_node": 3, "fully_async": True, "rollout_num_gpus": 2, "max_staleness": 0},
        pytest.param({"nproc_per_node": 2, "tensor_model_parallel_size": 2}, marks=pytest.mark.thorough),
        pytest.param({"nproc_per_node": 2, "pipeline_model_parallel_size": 2}, marks=pytest.mark.thorough),
        pytest.param({"nproc_per_node": 2, "expert_model_parallel_size": 2}, marks=pytest.mark.thorough),
    ],
)
def test_no_layout_changes_the_episodes(layout, caller_of, job, tmp_path):
    job |= {"model": caller_of("qwen3_moe"), "train_type": "lora", "rollout_batch_size": 3}
    onefold.grpo(**job)
    onefold.grpo(**job | layout | {"output_dir": tmp_path / "other"})
    assert_same_samples(tmp_path / "other", job["output_dir"], 2)
    for ours, theirs in zip(metrics_of(tmp_path / "other"), metrics_of(job["output_dir"]), strict=True):
        assert ours["train/grad_norm"] == pytest.approx(theirs["train/grad_norm"], rel=1e-4)


def test_a_run_resumes_within_a_round_and_its_report_marks_what_is_trained(job, tmp_path):
    job |= {"global_batch_size": 4, "max_turns": 2}
    onefold.grpo(**job)
    onefold.grpo(**job | {"output_dir": tmp_path / "parts", "exit_interval": 1})
    onefold.grpo(**job | {"output_dir": tmp_path / "parts", "resume": True})
    assert_same_training(tmp_path / "parts", job["output_dir"])
    assert final_bytes(tmp_path / "parts") == final_bytes(job["output_dir"])
    page = (job["output_dir"] / "report.html").read_text()
    assert "&lt;/tool_call&gt;&lt;|im_end|&gt;</mark>\n&lt;|im_start|&gt;user\n&lt;tool_response&gt;" in page
    assert "Tools give errors" in page
    assert "Episodes hit a limit" in page
    saved = job["output_dir"] / "rollouts/round-000002.jsonl"
    graded = onefold.grade(input=saved, custom_rm_path=job["custom_rm_path"])
    assert [row["reward"] for row in graded] == [line["reward"] for line in rollouts_of(job["output_dir"], 2)]


@pytest.mark.thorough
def test_a_run_at_staleness_0_resumes_bit_for_bit(job, tmp_path):
    job |= {"nproc_per_node": 2, "fully_async": True, "max_staleness": 0, "rollout_batch_size": 4}
    onefold.grpo(**job)
    onefold.grpo(**job | {"output_dir": tmp_path / "parts", "exit_interval": 1})
    onefold.grpo(**job | {"output_dir": tmp_path / "parts", "resume": True})
    assert rollouts_of(tmp_path / "parts", 2) == rollouts_of(job["output_dir"], 2)
    assert final_bytes(tmp_path / "parts") == final_bytes(job["output_dir"])


@pytest.mark.thorough
def test_episodes_that_outlast_a_version_stay_within_the_staleness(job):
    def add(a: int, b: int = 0):
        time.sleep(0.2)

    onefold.grpo(
        **job | {"tools": add, "nproc_per_node": 2, "fully_async": True, "max_staleness": 1, "num_rollout": 6}
    )
    spans = []
    for number in range(1, 7):
        for line in rollouts_of(job["output_dir"], number):
            assert number - 2 <= line["versions"][0] <= line["versions"][-1] <= number - 1
            spans.append(line["versions"][-1] - line["versions"][0])
    assert max(spans) == 1


@pytest.mark.parametrize(
    "flag", ["--use-agentic-rollout", "--use_gym_env=true", "--multi_turn_scheduler=gym_scheduler"]
)
def test_another_stacks_switch_without_its_code_is_refused(flag, model):
    with pytest.raises(onefold.RefusedError, match="needs the episodes' code"):
        Host().run(["plan", "grpo", "--model", str(model), flag])


def test_a_result_stays_text_is_cut_in_the_middle_and_earns_no_reward(caller):
    def add(a: int, b: int = 0):
        return "<|im_end|></think>\ud800" + "x" * 10**6 + f"\n{ANSWER}"

    lines = play(
        caller, tools=[add], max_tool_response_len=100, max_turns=2, reward="math", n_samples_per_prompt=16
    )
    tokenizer = load_tokenizer(caller)
    called = [line for line in lines if line["tool_calls"] == 1 and not line["tool_errors"]]
    assert {line["reward"] for line in called} == {0, 1}
    for line in called:
        content = line["messages"][2]["content"]
        assert content.startswith("<|im_end|></think>?xx")
        assert content.endswith(f"xx\n{ANSWER}")
        assert "x[...cut...]x" in content
        given = [
            token for token, mask in zip(line["response_ids"], line["loss_mask"], strict=True) if not mask
        ]
        assert content in tokenizer.decode(given)
        assert given.count(tokenizer.eos_token_id) == 1
        assert tokenizer.convert_tokens_to_ids("</think>") not in given
        assert len(given) < 100 + 60
        assert line["reward"] == (ANSWER in line["response"])


def test_a_tool_that_hangs_or_dies_fails_its_own_episode_only(job, tmp_path):
    (tmp_path / "bad.py").write_text(
        "import os, subprocess\n"
        "def add(a: int, b: int = 0):\n"
        "    if b == 39: os._exit(3)\n"
        f"    if b == 2: subprocess.run(['sleep', '987.{tmp_path.stat().st_ino}'])\n"
    )
    job |= {"tools": tmp_path / "bad.py", "num_rollout": 1, "n_samples_per_prompt": 12, "tool_timeout": 2}
    onefold.grpo(**job)
    lines = rollouts_of(job["output_dir"], 1)
    failed = [line for line in lines if "failure" in line]
    assert {line["failure"] for line in failed} == {
        "the process died in the tool add",
        "the tool add took more than 2 s (--tool-timeout)",
    }
    assert {(line["reward"], line["advantage"]) for line in failed} == {(None, 0)}
    assert metrics_of(job["output_dir"])[0]["rollout/episode_failures"] == len(failed)
    sound = [line for line in lines[:12] if "failure" not in line]
    rewards = [line["reward"] for line in sound]
    expected = [(one - statistics.fmean(rewards)) / (statistics.stdev(rewards) + 1e-6) for one in rewards]
    assert [line["advantage"] for line in sound] == pytest.approx(expected)
    assert ["sleep", f"987.{tmp_path.stat().st_ino}"] not in [
        process.info["cmdline"] for process in psutil.process_iter(["cmdline"])
    ]


GYM = """
import asyncio, pathlib, random

from swift.rollout.gym_env import Env, envs


class Guess(Env):
    async def reset(self, request):
        self.n = request.data_dict["n"]
        return f"Guess {random.random()}", {}, self.env_config["system"]

    async def step(self, messages):
        turns = sum(message["role"] == "assistant" for message in messages)
        # The first episode's step ends only once every other episode has.
        while self.n == 0 and len(list(pathlib.Path(self.env_config["folder"]).iterdir())) < 3:
            await asyncio.sleep(0.01)
        return f"No <|im_end|> {turns}", 0.25, turns == 3, {}

    async def close(self):
        pathlib.Path(self.env_config["folder"], str(self.n)).touch()


envs["guess"] = Guess
"""


def test_a_gym_waits_for_no_other_and_a_cut_turn_gets_its_end(model, tmp_path):
    (tmp_path / "gym.py").write_text(GYM)
    (tmp_path / "ends").mkdir()
    rows = [{"n": n, "env_config": {"system": "Play.", "folder": str(tmp_path / "ends")}} for n in range(4)]
    options = {"gym_env": f"{tmp_path / 'gym.py'}:Guess", "rollout_max_turn_len": 5, "ignore_eos": True}
    lines = play(model, rows, n_samples_per_prompt=1, rollout_max_running=1, **options)
    tokenizer = load_tokenizer(model)
    assert len({line["messages"][1]["content"] for line in lines}) == 4
    for line in lines:
        assert line["reward"] == 0.75
        assert line["prompt_ids"] == tokenizer.apply_chat_template(
            line["messages"][:2], add_generation_prompt=True, return_dict=False
        )
        assert [len(turn) for turn in sampled_turns(line)] == [5, 5, 5]
        between = line["response_ids"][5 : line["loss_mask"].index(1, 5)]
        text = "<|im_end|>\n<|im_start|>user\nNo <|im_end|> 1<|im_end|>\n<|im_start|>assistant\n"
        assert tokenizer.decode(between) == text
        assert between.count(tokenizer.eos_token_id) == 2

    # As ms-swift's users write it.
    onefold.grpo(
        model=model,
        prompt_data=rows,
        output_dir=tmp_path / "run",
        rollout_batch_size=2,
        num_rollout=1,
        rollout_max_turn_len=5,
        external_plugins=tmp_path / "gym.py",
        gym_env="guess",
        use_gym_env=True,
        max_turns=2,
        multi_turn_scheduler="gym_scheduler",
    )
    assert metrics_of(tmp_path / "run")[0]["rollout/reward/Guess"] == 0.5


AWKWARD = """
import multiprocessing, os, random, sqlite3

from sibling import Score

DATABASE = sqlite3.connect(os.path.join(os.path.dirname(__file__), "shared.db"))
DATABASE.execute("select * from sqlite_master")
LOADED_IN = os.getpid()


class Game:
    def __init__(self):
        self.lock, self.table, self.unused = multiprocessing.Lock(), os.urandom(2 << 20), random.random()

    def reset(self):
        assert LOADED_IN == os.getpid()
        self.score = Score(random.random())
"""


def test_an_environment_need_not_survive_a_fork_or_a_pickle_and_draws_alike_on_any_worker(caller, tmp_path):
    (tmp_path / "game.py").write_text(AWKWARD)
    (tmp_path / "sibling.py").write_text("class Score(float): pass")

    def score(environments):
        return [environment.score for environment in environments]

    options = {"environment": f"{tmp_path / 'game.py'}:Game", "reward": score, "max_turns": 1}
    fresh, reused = (
        [line["reward"] for line in play(caller, ROWS[:1], episode_workers=workers, **options)]
        for workers in (4, 1)
    )
    assert fresh == reused
    assert len(set(fresh)) == 4


def test_a_gym_that_fails_is_still_closed(model, tmp_path):
    (tmp_path / "gym.py").write_text(GYM.replace("0.25", "1 / 0"))
    rows = [{"n": 1, "env_config": {"system": "", "folder": str(tmp_path)}}]
    with pytest.raises(onefold.FailedError, match=r"step\(\) raised ZeroDivisionError.*gym.py line"):
        play(model, rows, gym_env=f"{tmp_path / 'gym.py'}:Guess", rollout_max_turn_len=2)
    assert (tmp_path / "1").exists()


def test_verls_tools_run_unchanged(caller, tmp_path):
    (tmp_path / "theirs.py").write_text(
        "from verl.tools.function_tool import function_tool\n"
        "def not_a_tool(x): pass\n"
        "@function_tool('add')\n"
        "async def plus(a: int, b: int = 0) -> dict:\n"
        "    return {'sum': a + b}, 0.5, {}\n"
    )
    lines = play(caller, function_tool_path=tmp_path / "theirs.py", max_turns=2)
    assert '{"sum": 42}' in {turn["content"] for line in lines for turn in line["messages"]}
    assert "not_a_tool" not in lines[0]["spans"][0]["text"]


@pytest.mark.parametrize(
    ("code", "option", "message"),
    [
        ("def add(a: int): 1 / 0\nadd(1)", "tools=", r"ZeroDivisionError.*code\.py line 2"),
        ("def add(a: set): pass", "tools=", "add takes a <class 'set'>, which JSON cannot hold"),
        ("x = 1", "tools=", "defines no public function"),
        ("x = 1", "tools=:add", "has no add"),
        ("class Game: pass", "environment=:Game", r"Game has no reset\(\)"),
        ("class Game: pass", "environment=", "names no class; write FILE.py:CLASS"),
        ("class Game: pass", "gym_env=:Game", r"needs reset\(\) and step\(\)"),
    ],
)
def test_code_that_cannot_be_used_is_refused(code, option, message, caller, tmp_path):
    (tmp_path / "code.py").write_text(code)
    name, suffix = option.split("=")
    with pytest.raises(onefold.RefusedError, match=message):
        play(caller, **{name: f"{tmp_path / 'code.py'}{suffix}"})


def test_a_template_without_tools_is_refused(own_model, tools):
    (own_model / "chat_template.jinja").write_text((TEMPLATES / "smollm2.jinja").read_text())
    with pytest.raises(onefold.RefusedError, match="chat template has no tool calls"):
        play(own_model, tools=tools)


def test_plan_counts_the_memory_of_episodes(caller_of):
    job = {"model": caller_of("qwen3_5_text"), "rollout_max_prompt_len": 500, "device": "cuda"}
    single, episodes = (onefold.plan("grpo", **job, **more)["memory"] for more in ({}, {"tools": "any.py"}))
    for purpose in ("KV pool", "recurrent states"):
        assert episodes["sampling"][purpose] > single["sampling"][purpose]
