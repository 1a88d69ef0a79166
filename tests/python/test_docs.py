"""The manual: its commands run, and what it names exists."""

import json
import re
import shlex
import subprocess
from pathlib import Path

import pytest

import generate
import onefold
from helpers import COMMAND, write_rows
from onefold.host import Host
from shapes import SHAPES, config_file

ROOT = Path(__file__).resolve().parents[2]
PAGES = [ROOT / "README.md", ROOT / "README.zh-CN.md", *sorted(ROOT.glob("docs/*.md"))]
SHOWN = [page for page in PAGES if re.search(r"^(\$ )?onefold |^```python", page.read_text(), re.MULTILINE)]
# Jobs that need a cluster or a large model are planned instead.
NEEDS_A_CLUSTER = re.compile(r"Qwen3-4B|Qwen3-30B|--config")


def blocks_of(page):
    return re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


@pytest.fixture
def users_folder(model, tmp_path, monkeypatch):
    """With local folders under the names of hub models, and the files and runs that the pages speak of."""
    monkeypatch.chdir(tmp_path)
    for name in ("Qwen/Qwen3-0.6B", "HuggingFaceTB/SmolLM2-135M-Instruct"):
        Path(name).parent.mkdir()
        Path(name).symlink_to(model)
    for name in SHAPES.keys() - {"Qwen3-0.6B"}:
        config_file(tmp_path / "Qwen" / name, SHAPES[name])
    for name, row in re.findall(
        r"^# (\w+\.jsonl): (.*)", "".join(page.read_text() for page in PAGES), re.MULTILINE
    ):
        write_rows(tmp_path / name, [json.loads(row)] * 4)
    Path("test.jsonl").symlink_to("prompts.jsonl")
    Path("job.yaml").write_text("model: Qwen/Qwen3-4B")
    Path("trl_job.yaml").write_text("model_name_or_path: Qwen/Qwen3-4B")
    Path("rewards.py").write_text(dict(blocks_of(ROOT / "docs/rewards.md"))["python"])


def make_runs_named_in(words):
    """Those that the command reads, where it is not the one that the page has just made."""
    read = " ".join(
        word
        for before, word in zip(["", *words], words, strict=False)
        if before != "--output-dir" or words[-1] == "--resume"
    )
    start = {"model": "Qwen/Qwen3-0.6B"}
    for run in set(re.findall(r"runs/[\w-]+", read)):
        if Path(run).exists():
            continue
        if run == "runs/grpo":
            small = {"rollout_batch_size": 1, "rollout_max_response_len": 2}
            onefold.grpo(**start, **small, prompt_data="prompts.jsonl", reward="math", output_dir=run)
        else:
            steps = re.findall(r"step-(\d+)", read) or [1]
            onefold.sft(**start, dataset="train.jsonl#1", train_iters=int(steps[0]), output_dir=run)


def run_command(words):
    # The last two would not end. They have tests of their own.
    if words[0] in ("recipes", "quickstart", "serve", "chat"):
        assert subprocess.run([*COMMAND, *words, "--help"], timeout=300).returncode == 0
        return
    if words[0] in ("sft", "grpo") and NEEDS_A_CLUSTER.search(" ".join(words)):
        words = ["plan", *words, "--device", "npu"]
    elif words[0] in ("grpo", "distill", "generate"):
        words += ["--rollout-max-response-len", "2", "--rollout-batch-size", "2"]
    elif words[0] == "bench":
        words += ["--repeats", "1", "--seq-length", "8", "--rollout-max-response-len", "2"]
    make_runs_named_in(words)
    assert Host().run(words) == 0


@pytest.mark.usefixtures("users_folder")
@pytest.mark.parametrize("page", SHOWN, ids=lambda page: page.name)
def test_the_commands_that_a_page_shows_run(page):
    for language, text in blocks_of(page):
        if language == "python":
            exec(compile(text, page.name, "exec"), {"__name__": "__main__"})
        for line in re.findall(r"^(?:\$ )?onefold (.*)", text.replace("\\\n", " "), re.MULTILINE):
            run_command(shlex.split(line, comments=True))


def test_generated_files_are_up_to_date():
    for path, text in generate.generated_files().items():
        assert path.read_text() == text, "run make docs"


def test_the_docs_name_only_options_that_exist():
    declared = [
        option for command in [*generate.COMMANDS, "plan sft"] for option in generate.options_of(command)
    ]
    known = {f"--{name}" for option in declared for name in option["names"]}
    # The last four are pip's, Ray's and Slurm's.
    known |= {
        "--help",
        "--config",
        "--offline",
        "--all-methods",
        "--images",
        "--no-build-isolation",
        "--no-deps",
        "--resources",
        "--ntasks-per-node",
    }
    # That page is about the options of other programs.
    for page in set(PAGES) - {ROOT / "docs/moving.md"}:
        assert set(re.findall(r"--[a-z][a-z0-9-]+", page.read_text())) <= known, page.name


def test_the_source_files_that_pages_name_exist():
    for page in PAGES:
        for path in re.findall(r"\b(?:src|tests)/[\w/.]*\w", page.read_text()):
            assert (ROOT / path).exists(), f"{page.name}: {path}"


def test_links_and_make_targets_exist():
    targets = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE)
    for page in PAGES:
        assert set(re.findall(r"(?:`|^)make ([\w-]+)", page.read_text(), re.MULTILINE)) <= set(targets)
        for path, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
            linked = page.parent / path if path else page
            assert linked.exists(), f"{page.name}: {path}"
            if anchor:
                headings = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE)
                assert anchor in [heading.lower().replace(" ", "-") for heading in headings], page.name
