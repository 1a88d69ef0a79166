"""Counts what one training pass of Qwen3.5-35B-A3B asks of a device: forward, the head, and backward."""

import json
import re
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import onefold
from shapes import config_file
from stand_ins.ledger.cases import Case
from stand_ins.ledger.runs import run_jobs
from stand_ins.ledger.step import calls_of

TOKENS = 8192
LAYERS = 4
# With their gradients and optimizer state, four layers and the head are more than a real card holds.
_CARD_MIB = 160_000


@dataclass(frozen=True)
class Training:
    title: str
    tensor: int = 1
    samples: int = 1
    experts: int = 256
    recomputes: bool = False

    def __str__(self):
        return self.title

    @property
    def config(self):
        return Case("Qwen3.5-35B-A3B").config | {"num_experts": self.experts}

    def options(self, folder):
        return {
            "model": config_file(folder, self.config),
            "global_batch_size": self.samples,
            "tensor_model_parallel_size": self.tensor,
            "expert_model_parallel_size": self.tensor,
            "max_tokens_per_gpu": TOKENS + self.samples,
            "recompute_granularity": "full" if self.recomputes else "none",
        }

    @property
    def length(self):
        """A sample's last token is only a target."""
        return TOKENS // self.samples + 1


TRAININGS = [
    Training("1 x 8,192"),
    Training("16 x 512", samples=16),
    Training("64 experts", experts=64),
    Training("TP 2, EP 2, recompute", tensor=2, recomputes=True),
]


class Pass:
    """The last one of a job, from its embedding to the norm of the gradients."""

    def __init__(self, training, trace, peak_memory, planned_memory):
        self.training, self.peak_memory, self.planned_memory = training, peak_memory, planned_memory
        config, calls = training.config, calls_of(trace)
        table = [config["vocab_size"] // training.tensor, config["hidden_size"]]
        start = max(i for i, call in enumerate(calls) if "index_select" in call.name and table in call.shapes)
        end = next(i for i, call in enumerate(calls) if i > start and "vector_norm" in call.name)
        self.calls = calls[start:end]
        self._head = next(i for i, call in enumerate(self.calls) if _is_product(call, table))

    def launches(self):
        return sum(call.launches for call in self.calls)

    def gigabytes(self):
        return sum(call.bytes for call in self.calls) / 1e9

    def forward_waits(self):
        return sum(call.count("wait") for call in self.calls[: self._head])

    def later_waits(self):
        return sum(call.count("wait") for call in self.calls[self._head :])

    def _in_first_mixer(self):
        """The calls between its two projections: on the way forward, and on the way back."""
        config = self.training.config
        heads = config["linear_num_value_heads"]
        values = heads * config["linear_value_head_dim"]
        keys = config["linear_num_key_heads"] * config["linear_key_head_dim"]
        into, out_of = (
            [i for i, call in enumerate(self.calls) if _is_product(call, [width, config["hidden_size"]])]
            for width in (2 * (keys + values + heads), values)
        )
        back = next(i for i in into if i > out_of[-1])
        return self.calls[into[0] + 1 : out_of[0]], self.calls[out_of[-1] + 1 : back]

    def mixer_launches(self):
        if self.training.tensor > 1:
            return None
        return sum(call.launches for calls in self._in_first_mixer() for call in calls)

    def delta_rule_launches(self):
        """With the gated norm's. The last op before the delta rule is beta's sigmoid."""
        if self.training.tensor > 1:
            return None
        forward, backward = self._in_first_mixer()
        start, end = (
            next(i for i, call in enumerate(calls) if "sigmoid" in call.name) for calls in (forward, backward)
        )
        return sum(call.launches for call in forward[start + 1 :] + backward[:end])

    def fallbacks(self):
        return sum(call.count("fallback") for call in self.calls)

    def plan_error(self):
        return 100 * abs(self.planned_memory / self.peak_memory - 1)


def _is_product(call, weight):
    is_matrix_op = re.search(r"aten\.(add)?mm|matmul", call.name)
    return bool(is_matrix_op) and sorted(weight) in (sorted(shape[-2:]) for shape in call.shapes)


class Row(NamedTuple):
    label: str
    title: str
    count: Callable[[Pass], float | None]
    target: Callable[[str, Training], float | None] = lambda _device, _training: None


ROWS = [
    Row("L6", "waits in the forward pass", Pass.forward_waits, lambda _, job: LAYERS * (job.tensor > 1)),
    Row("L6", "waits in the head, backward and recompute", Pass.later_waits, lambda *_: 0),
    Row(
        "L7",
        "launches of a delta rule and its gated norm",
        Pass.delta_rule_launches,
        lambda device, _: 40 if device == "cuda" else 400,
    ),
    Row("L7", "with the convolution and the gates", Pass.mixer_launches),
    Row("L8", "launches", Pass.launches),
    Row("", "GB moved by a rank", Pass.gigabytes),
    Row("L9", "ops on the host or the AI CPU", Pass.fallbacks, lambda *_: 0),
    Row("M4", "GiB at the allocator's peak", lambda one: one.peak_memory / 2**30),
    Row("M4", "error of the plan, in %", Pass.plan_error, lambda *_: 15),
]


# The first job's counts, row by row, at commit 490ca67: with no kernels for training DeltaNet or experts.
BEFORE = {
    "cuda": [0, 8, None, 4433, 18537, 668.2, 0, 80.65, 4.75],
    "npu": [0, 0, None, 4434, 14633, 753.05, 0, 80.69, 4.69],
}


def _planned_memory(stand_in, training, options):
    """As far as the allocator sees it."""
    plan = onefold.plan(
        "sft",
        device=stand_in.device,
        device_memory=f"{_CARD_MIB}MiB",
        nproc_per_node=training.tensor,
        max_length=training.length,
        **options,
    )
    held = plan["memory"]["held"]
    return plan["peak_memory"] - held["runtime"] - held.get("collective buffers", 0)


def passes_of(stand_in, trainings, **settings):
    """Each is a process of its own, since the allocator's peak is the process's."""
    passes = {}
    for training in trainings:
        with tempfile.TemporaryDirectory() as folder:
            options = training.options(Path(folder, "model"))
            flags = options | {"only": "training", "repeats": 1, "seq_length": training.length, "json": True}
            jobs = {"pass": ["bench", *(f"--{name}={value}" for name, value in flags.items())]}
            traces, printed = run_jobs(stand_in, training.tensor, jobs, settings | {"mib": _CARD_MIB})
            result = json.loads(next(line for line in printed.splitlines() if line.startswith("{")))
            planned = _planned_memory(stand_in, training, options)
        passes[training] = Pass(training, traces["pass"], result["peak_memory"], planned)
    return passes
