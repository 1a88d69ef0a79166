"""Whole jobs on a stand-in, against the CPU. No command here names the device."""

import json
import re
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import onefold
from helpers import (
    as_arguments,
    assert_same_samples,
    assert_same_training,
    make_model,
    metrics_of,
    write_rows,
)
from onefold.recipes import arithmetic, quickstart
from pictures import make_seeing_model, pictured_rows

MOE = "qwen3_5_moe_text"
TENSOR, PIPELINE, EXPERTS = (f"{axis}_model_parallel_size" for axis in ("tensor", "pipeline", "expert"))
# A large epsilon, or Adam would turn the rounding noise in a near-zero gradient into a whole step.
EXACT = {"dtype": "float32", "lr": 3e-3, "adam_eps": 1e-4, "lr_decay_style": "constant"}
ASYNC = {"fully_async": True, "max_staleness": 0}

_35B = {TENSOR: 2, EXPERTS: 4, "optimizer_cpu_offload": True, "recompute_granularity": "full"}
# Of the recipes for Qwen3.5-35B-A3B, at half their widths: cards, and layout.
TWINS = {
    "async": (6, _35B | ASYNC | {"rollout_num_gpus": 2, "rollout_num_gpus_per_engine": 2}),
    "colocated": (4, _35B | {"rollout_num_gpus_per_engine": 4}),
}

_made = {}  # on the CPU, once for all the stand-ins


def run_on(stand_in, command, options, status=0, **settings):
    """A run's list of kernels is in its log, and is added to what it has printed."""
    result = stand_in.run(as_arguments(command, **options), status, trace="calls", **settings)
    result.stderr += logged_kernels(options)
    return result


def logged_kernels(options):
    log = Path(options.get("output_dir", "nowhere"), "logs/rank-0.log")
    return "".join(re.findall(r"Z (kernels .*\n)", log.read_text())[-1:]) if log.exists() else ""


def events_of(stand_in, kind):
    """Of all the ranks of its last run."""
    return [event for events in stand_in.traces().values() for event in events if event.kind == kind]


def kernels_of(report):
    """Start-up's list, by op."""
    line = next(line for line in report.splitlines() if line.startswith("kernels "))
    return dict(entry.split(": ", 1) for entry in line.removeprefix("kernels").strip().split(", "))


def assert_nothing_fell_back(stand_in, report):
    assert f"device   {stand_in.device} (" in report, report
    assert "warning: the fused kernel" not in report, report
    assert "stand-in:" not in report, report
    fallbacks = {(event.name, event.detail) for event in events_of(stand_in, "fallback")}
    assert not fallbacks, fallbacks


def assert_graphs_replayed(stand_in, ranks):
    """On that many ranks."""
    replays = [
        [event[:2] for event in events].count(("graph", "replay")) for events in stand_in.traces().values()
    ]
    assert sum(count > 0 for count in replays) == ranks, replays


def first_moments_of(run):
    """Whole tensors, which are sums of each step's gradient."""
    folder = max((run / "checkpoints").glob("step-*"))
    files = {path.name: load_file(path) for path in folder.glob("*.safetensors")}
    moments = {}
    for name, tensor in json.loads((folder / "manifest.json").read_text())["tensors"].items():
        if name.startswith("first_moment/"):
            moments[name] = torch.full(tensor["shape"], torch.nan)
            for piece in tensor["pieces"]:
                axes = [torch.cat([start + torch.arange(n) for start, n in axis]) for axis in piece["region"]]
                moments[name][torch.meshgrid(*axes, indexing="ij")] = files[piece["file"]][name]
    return moments


def assert_same_gradients(run, expected):
    assert_same_training(run, expected)
    ours, theirs = first_moments_of(run), first_moments_of(expected)
    assert ours.keys() == theirs.keys()
    for name, moment in theirs.items():
        assert (ours[name] - moment).norm() <= 1e-4 * moment.norm() + 1e-8, name


def assert_sampler_is_near_trainer(run):
    for step in metrics_of(run):
        assert step["train/train_rollout_logprob_abs_diff"] < 0.05, step


def check_offload_is_pinned_and_overlapped(stand_in, model, folder):
    """The next piece's gradient is asked for before the host waits for this one's."""
    rows = write_rows(folder / "rows.jsonl", [{"input_ids": [5, 9, 2, 7]}])
    options = {"model": model, "dataset": rows, "output_dir": folder / "run", "max_steps": 1}
    run_on(stand_in, "sft", options | {"optimizer_cpu_offload": True})
    events = stand_in.traces()[0]
    norm = next(index for index, event in enumerate(events) if "vector_norm" in event.name)
    marks = {("copy", "to_host", "pinned"): "<", ("copy", "to_device", "pinned"): ">"}
    story = "".join(
        "w" if event[:2] == ("wait", "event") else marks.get((event.kind, event.name, event.detail), "")
        for event in events[norm:]
    )
    assert "<<w>" + "<w>" * 10 in story, story


def _run_twin(stand_in, name, options, settings):
    cards, layout = TWINS[name]
    report = run_on(stand_in, "grpo", options | layout, cards=cards, **settings).stderr
    assert_nothing_fell_back(stand_in, report)
    assert_graphs_replayed(stand_in, layout.get("rollout_num_gpus", cards))
    return report


def check_twin_in_fp32(stand_in, name, options, **settings):
    """It gives the CPU's samples and gradients. `options` are grpo_options with the MoE."""
    options = options | EXACT | {"rollout_max_response_len": 5}
    if "twin" not in _made:
        folder = options["output_dir"].with_name("cpu")
        onefold.grpo(**options | {"output_dir": folder})
        _made["twin"] = folder
    report = _run_twin(stand_in, name, options, settings)
    assert_same_samples(options["output_dir"], _made["twin"], options["num_rollout"])
    assert_same_gradients(options["output_dir"], _made["twin"])
    return report


def check_twin_by_default(stand_in, name, options, **settings):
    """In bf16, where only the sampler and the trainer can be compared."""
    report = _run_twin(stand_in, name, options | {"num_rollout": 1}, settings)
    assert "), bfloat16" in report, report
    assert_sampler_is_near_trainer(options["output_dir"])
    return report


# The vendors' kernels for latents take only the published sizes.
_LATENT = {
    "kv_lora_rank": 512,
    "qk_rope_head_dim": 64,
    "qk_nope_head_dim": 8,
    "v_head_dim": 8,
    "num_hidden_layers": 2,
}
_ON_EXPERTS = {"train_type": "lora", "target_modules": "all-experts", "lora_rank": 4}
_THOROUGH = pytest.mark.thorough
# A family, changes to its config, options, and a layout of two cards if it has one.
FAMILY_JOBS = [
    pytest.param(
        "glm4_moe_lite",
        _LATENT,
        _ON_EXPERTS,
        {"context_parallel_size": 2, EXPERTS: 2},
        id="latents, LoRA on experts, context 2",
    ),
    pytest.param(
        "qwen3",
        {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1},
        {},
        {},
        id="a window in one layer",
    ),
    pytest.param("qwen3_next", {}, {}, {"context_parallel_size": 2}, id="qwen3_next", marks=_THOROUGH),
    pytest.param("glm4_moe", {}, {}, {}, id="glm4_moe", marks=_THOROUGH),
    pytest.param("deepseek_v3", _LATENT, {}, {TENSOR: 2}, id="deepseek_v3", marks=_THOROUGH),
    pytest.param("mistral", {"sliding_window": 9}, {}, {}, id="mistral", marks=_THOROUGH),
]


def check_family(stand_in, family, changes, options, layout, **settings):
    """One round gives the CPU's samples and gradients. `options` begin as grpo_options."""
    folder = options["output_dir"].parent
    options = options | EXACT | {"model": make_model(folder / family, family, **changes), "num_rollout": 1}
    options |= {
        "rollout_max_response_len": 5,
        "rollout_batch_size": 2,
        "n_samples_per_prompt": 2,
        "global_batch_size": 2,
    }
    onefold.grpo(**options | {"output_dir": folder / "cpu"})
    cards = 2 if layout else 1
    report = run_on(stand_in, "grpo", options | layout, cards=cards, **settings).stderr
    assert_nothing_fell_back(stand_in, report)
    assert_graphs_replayed(stand_in, cards)
    assert_same_samples(options["output_dir"], folder / "cpu", 1)
    assert_same_gradients(options["output_dir"], folder / "cpu")


def check_family_by_default(stand_in, family, changes, options, **settings):
    """In bf16, where only the sampler and the trainer can be compared."""
    model = make_model(options["output_dir"].with_name(family), family, **changes)
    report = run_on(
        stand_in, "grpo", options | {"model": model, "rollout_max_response_len": 5, "lr": 1e-3}, **settings
    ).stderr
    assert_nothing_fell_back(stand_in, report)
    assert_graphs_replayed(stand_in, 1)
    assert_sampler_is_near_trainer(options["output_dir"])


def check_images(stand_in, folder, reward, family, layout, **settings):
    """A round with a trained tower gives the CPU's samples and gradients. With no layout it runs in bf16."""
    options = {
        "model": make_seeing_model(folder / family, family, tower={"hidden_size": 32}),
        "prompt_data": write_rows(folder / "rows.jsonl", pictured_rows(folder)[2:4]),
        "custom_rm_path": reward,
        "output_dir": folder / "run",
        "num_rollout": 1,
        "rollout_max_response_len": 4,
        "rollout_batch_size": 2,
        "n_samples_per_prompt": 2,
    }
    if layout:
        options |= EXACT | {"freeze_vit": False, "freeze_aligner": False}
        onefold.grpo(**options | {"output_dir": folder / "cpu"})
    report = run_on(stand_in, "grpo", options | layout, cards=2 if layout else 1, **settings).stderr
    assert_nothing_fell_back(stand_in, report)
    if layout:
        assert_same_samples(folder / "run", folder / "cpu", 1)
        assert_same_gradients(folder / "run", folder / "cpu")
    else:
        assert_sampler_is_near_trainer(folder / "run")


IMAGE_JOBS = [
    pytest.param("qwen3_vl", {TENSOR: 2}, id="trained"),
    pytest.param("qwen3_5", {}, id="frozen, in bf16", marks=_THOROUGH),
]

GYM = """
class Echo:
    def __init__(self, config):
        pass

    def reset(self, request):
        return "Say something.", {}, ""

    def step(self, messages):
        return "More.", sum(map(ord, messages[-1]["content"])) % 7, False, {}
"""


def check_episodes(stand_in, model, folder, **settings):
    """Each turn goes on from keys and states that replayed steps have left, one step ahead of the host."""
    (folder / "gym.py").write_text(GYM)
    options = EXACT | {
        "model": model,
        "prompt_data": write_rows(folder / "rows.jsonl", [{"env_config": {"n": 1}}]),
        "gym_env": f"{folder / 'gym.py'}:Echo",
        "rollout_batch_size": 1,
        "n_samples_per_prompt": 2,
        "max_turns": 2,
        "rollout_max_turn_len": 4,
        "rollout_max_response_len": 100,
        "rollout_max_prompt_len": 100,
    }
    onefold.grpo(**options, output_dir=folder / "cpu")
    report = run_on(stand_in, "grpo", options | {"output_dir": folder / "run"}, **settings).stderr
    assert_nothing_fell_back(stand_in, report)
    assert_graphs_replayed(stand_in, 1)
    assert_same_samples(folder / "run", folder / "cpu", 1)
    ours, theirs = (metrics_of(folder / name)[0] for name in ("run", "cpu"))
    assert ours["train/grad_norm"] == pytest.approx(theirs["train/grad_norm"], rel=1e-4)
    assert ours["rollout/cached_token_ratio"] > 0.3


def check_further_objectives(stand_in, options, teacher, **settings):
    """Each gives the CPU's gradients. `options` are grpo_options, and the teacher is of another kind."""
    folder = options["output_dir"].parent
    rows = [{"prompt": "Is the sky blue today?", "chosen": "Yes", "rejected": "No, it is green"}]
    pairs = EXACT | {
        "model": options["model"],
        "dataset": write_rows(folder / "pairs.jsonl", rows),
        "train_iters": 2,
    }
    sampled = options | EXACT | {"teacher_model": teacher, "offload_frozen_models": True, "num_rollout": 1}
    sampled |= {"rollout_batch_size": 1, "rollout_max_response_len": 3, "global_batch_size": 2}
    masks = {"use_opsm": True, "tis_mode": "mask", "tis_level": "sequence"}
    for command, given in [
        ("rm", pairs),
        ("dpo", pairs | {"loss_type": "orpo"}),
        ("distill", sampled | {"beta": 0.5}),
        ("grpo", sampled | masks | {"advantage_estimator": "sapo", "reward_model": folder / "rm-cpu/final"}),
    ]:
        getattr(onefold, command)(**given | {"output_dir": folder / f"{command}-cpu"})
        report = run_on(stand_in, command, given | {"output_dir": folder / command}, **settings).stderr
        assert_nothing_fell_back(stand_in, report)
        assert_same_gradients(folder / command, folder / f"{command}-cpu")


def check_quickstart_grpo(stand_in, folder, **settings):
    """Three rounds of the offline recipe's last stage, from the model that its SFT gives on the CPU."""
    recipe = quickstart.RECIPES / "tiny"
    if "quickstart" not in _made:
        arithmetic.write_data(
            folder / "data", demonstrations=1500, prompts=60, held_out=1, largest=6, seed=42
        )
        quickstart.write_tiny_model(folder / "model", largest=6)
        data = {"model": folder / "model", "dataset": folder / "data/sft.jsonl", "output_dir": folder / "sft"}
        tuned = onefold.sft(config=recipe / "sft.yaml", random_init=True, system="", **data)["final"]
        _made["quickstart"] = {"model": tuned, "prompt_data": folder / "data/grpo.jsonl"}
    options = _made["quickstart"] | {"config": recipe / "grpo.yaml", "system": "", "num_rollout": 3}
    report = run_on(stand_in, "grpo", options | {"output_dir": folder / "grpo"}, **settings).stderr
    assert_nothing_fell_back(stand_in, report)
    assert_graphs_replayed(stand_in, 1)
    assert_sampler_is_near_trainer(folder / "grpo")
    # Wrong answers throughout would pass all of the above.
    assert all(step["rollout/raw_reward"] > 0.2 for step in metrics_of(folder / "grpo"))
    return report
