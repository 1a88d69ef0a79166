"""A run's report.html. src/report/run_summary.h describes what it is made from."""

import json
import math
import re
import time
from datetime import timedelta
from pathlib import Path
from typing import Any

import jinja2

from onefold.errors import printable

_LONGEST_TEXT = 4000
_DETAILS = ("/scored_ratio", "/truncated_ratio", "/ci_low", "/ci_high")
_DETAILS_OF_PAIRS = {"eval/reward_chosen", "eval/reward_rejected", "eval/reward_margin", "eval/chosen_nll"}
_REPEATS_THE_SUM = re.compile(r"/reward/[^/]+(/pass@\d+)?$")
# Each plot's title, and its metrics with their labels.
_PLOTS = [
    ("Reward", {"rollout/raw_reward": "reward", "rollout/unfiltered_reward": "before filtering"}),
    ("Loss", {"train/loss": "training"}),
    ("KL from the teacher", {"train/teacher_kl": "per token"}),
    ("Pairs that the chosen answer wins", {"train/reward_accuracy": "share"}),
    (
        "Rewards of a pair",
        {
            "train/reward_chosen": "chosen",
            "train/reward_rejected": "rejected",
            "train/reward_margin": "margin",
        },
    ),
    ("Loss per token of the chosen answers", {"train/chosen_nll": "mean"}),
    ("Evaluation", {}),
    ("Evaluation, pass@k", {}),
    ("Response length, tokens", {"rollout/response_len": "mean"}),
    (
        "Shares of a round",
        {
            "rollout/scored_ratio": "scored",
            "rollout/truncated_ratio": "cut off",
            "rollout/limit_ratio": "at a limit",
            "rollout/no_answer_ratio": "no answer found",
            "rollout/zero_std_ratio": "groups with equal rewards",
            "train/masked_ratio": "tokens masked as off-policy",
        },
    ),
    (
        "Per episode",
        {
            "rollout/turns": "turns",
            "rollout/tool_calls": "tool calls",
            "rollout/tool_errors": "tool errors",
            "rollout/forks": "forks",
        },
    ),
    ("Entropy", {"train/entropy": "entropy"}),
    ("Sampler-trainer gap in log-probs", {"train/train_rollout_logprob_abs_diff": "mean"}),
    ("Staleness, versions", {"rollout/staleness_max": "oldest token"}),
    ("Gradient norm", {"train/grad_norm": "before clipping"}),
    ("Learning rate", {"train/lr": "learning rate"}),
    ("Tokens per second", {"perf/tokens_per_s": "all ranks"}),
]


def without_secrets(options: dict[str, Any]) -> dict[str, Any]:
    """Earlier runs have saved the password or the key of a reward server's address."""
    url = options.get("rm_url")
    return options | {"rm_url": re.sub(r"(?<=//)[^/]*@|\?.*", "", url)} if url else options


def render(summary: dict[str, Any]) -> str:
    options = summary.pop("options")
    pages = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    pages.filters |= {"shown": _shown, "duration": _duration}
    page = pages.from_string(
        Path(__file__).with_name("report.html.jinja").read_text(encoding="utf-8")
    ).render(
        job=_job_of(options),
        options=without_secrets(options),
        plots=_plots(summary["series"]),
        figures=_figures(summary["last"]),
        time_spent=[(name, seconds) for name, seconds in summary["seconds"].items() if seconds > 0],
        written=time.strftime("%Y-%m-%d %H:%M:%S %Z"),
        **summary,
    )
    return printable(page)


def _job_of(options: dict[str, Any]) -> str:
    """By an option that only its command has."""
    jobs = {
        "advantage_estimator": "GRPO",
        "teacher_model": "Distillation",
        "simpo_gamma": "DPO",
        "center_rewards_coefficient": "Reward model",
    }
    return next((job for option, job in jobs.items() if option in options), "SFT")


def _plots(series: dict[str, Any]) -> list[tuple[str, str]]:
    if not series:
        return []
    from onefold.reporting.plots import curves_as_image

    rewards = {
        name: name.removeprefix("rollout/reward/") for name in series if name.startswith("rollout/reward/")
    }
    evaluations = {
        name: name.removeprefix("eval/").replace("/reward/", ": ") for name in _evaluations(series)
    }
    more = {
        "Reward": rewards if len(rewards) > 1 else {},
        "Evaluation": {name: label for name, label in evaluations.items() if "pass@" not in name},
        "Evaluation, pass@k": {
            name: label
            for name, label in evaluations.items()
            if "pass@" in name and not name.endswith("pass@1")
        },
    }
    plots = []
    for title, labels in _PLOTS:
        names = {label: name for name, label in (labels | more.get(title, {})).items() if name in series}
        curves = {label: series[name] for label, name in names.items()}
        bands = {
            label: (series[f"{name}/ci_low"], series[f"{name}/ci_high"])
            for label, name in names.items()
            if {f"{name}/ci_low", f"{name}/ci_high"} <= series.keys()
        }
        if curves:
            is_labelled = len(curves) > 1 or title.startswith("Evaluation")
            plots.append((title, curves_as_image(curves, is_labelled, bands)))
    return plots


def _evaluations(metrics: dict[str, Any]) -> list[str]:
    """With one reward, its own figures repeat the sum's."""
    names = [name for name in metrics if name.startswith("eval/") and not name.endswith(_DETAILS)]
    names = [name for name in names if name not in _DETAILS_OF_PAIRS]
    rewards = {name.partition("/reward/")[2].partition("/")[0] for name in names} - {""}
    return [name for name in names if len(rewards) > 1 or not _REPEATS_THE_SUM.search(name)]


def _figures(last: dict[str, Any]) -> list[tuple[str, str, str]]:
    """Each has a label, a value and a remark."""
    headline = ("rollout/raw_reward", "reward") if "rollout/raw_reward" in last else ("train/loss", "loss")
    figures = []
    others = [("train/teacher_kl", "KL from the teacher"), ("train/reward_accuracy", "pairs won")]
    for name, label in [
        headline,
        *others,
        *((name, name) for name in _evaluations(last) if "pass@" not in name),
    ]:
        share = last.get("rollout/scored_ratio" if name == "rollout/raw_reward" else f"{name}/scored_ratio")
        if last.get(name) is None:
            continue
        remarks = []
        if None not in (last.get(f"{name}/ci_low"), last.get(f"{name}/ci_high")):
            remarks.append(f"95% interval {last[f'{name}/ci_low']:.3g} to {last[f'{name}/ci_high']:.3g}")
        if last.get(f"start/{name}") is not None:
            remarks.append(f"{last[f'start/{name}']:.3g} at the start")
        scored = "" if share is None else f", {math.floor(100 * share)}% scored"
        figures.append((label + scored, f"{last[name]:.4g}", "; ".join(remarks)))
    if "perf/tokens_per_s" in last:
        figures.append(("tokens per second", f"{last['perf/tokens_per_s']:,.0f}", ""))
    if "perf/peak_memory" in last:
        figures.append(("peak memory", f"{last['perf/peak_memory'] / 2**30:.1f} GiB", ""))
    return figures


def _shown(value: Any) -> str:
    """A prompt, an answer or a label, as text of bounded length."""
    if isinstance(value, list) and all(isinstance(turn, dict) and "role" in turn for turn in value):
        value = "\n".join(f"{turn['role']}: {turn.get('content', '')}" for turn in value)
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    if len(text) <= _LONGEST_TEXT:
        return text
    half = _LONGEST_TEXT // 2
    return f"{text[:half]}\n[… {len(text) - _LONGEST_TEXT:,} characters …]\n{text[-half:]}"


def _duration(seconds: float) -> str:
    return f"{seconds:.1f} s" if seconds < 60 else str(timedelta(seconds=round(seconds)))
