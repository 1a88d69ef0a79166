"""Runs the ledger's jobs without values, for rank 0's trace. Sampling has default options."""

import json
import socket
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from itertools import product
from pathlib import Path

import torch.distributed as dist

from onefold.launch.place import Place
from shapes import config_file
from stand_ins.ledger.cases import LENGTH

RULES = {"plain": {}, "top-p": {"rollout_top_p": 0.9}, "both": {"rollout_top_p": 0.9, "rollout_top_k": 50}}
_NEW_TOKENS = 7
# The step that is counted comes after any capture, and before the pipeline of steps drains.
STEPS_FROM_THE_END = 3
_SECONDS = 900


def _arguments(case, rule, folder):
    """One prompt for each tensor group, since a row reads its keys whether or not another shares them."""
    # The other rules change only the drawing, so they are spared the long prefill.
    length = LENGTH - (_NEW_TOKENS - STEPS_FROM_THE_END) if rule == "plain" else 1
    prompts = (json.dumps({"prompt_ids": [group + 1] * length}) for group in range(case.ranks // case.tensor))
    options = {
        "model": config_file(folder, case.config),
        "random_init": True,
        "prompt_data": folder / "prompts.jsonl",
        "output": folder / "samples.jsonl",
        "n_samples_per_prompt": case.rows,
        "rollout_max_response_len": _NEW_TOKENS,
        "ignore_eos": True,
        "tensor_model_parallel_size": case.tensor,
        "expert_model_parallel_size": case.experts,
    }
    options["prompt_data"].write_text("\n".join(prompts))
    return ["generate", *(f"--{name}={value}" for name, value in (options | RULES[rule]).items())]


def _run_ranks(stand_in, ranks, jobs, settings):
    """As torchrun would, but on the loopback interface. Returns what they printed."""
    listener = socket.create_server(("127.0.0.1", 0))
    address, port = listener.getsockname()
    store = dist.TCPStore(
        address, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
    )
    environment = stand_in.environment(cards=ranks, trace=True, **{"mib": stand_in.card_mib} | settings)
    log = jobs.with_name("log")
    with ExitStack() as stack:
        output = stack.enter_context(log.open("w"))
        processes = []
        for rank in range(ranks):
            place = Place(rank, ranks, rank, ranks, hosts=1).as_variables(address, store.port, 0)
            command = [sys.executable, "-m", "stand_ins.ledger.rank", jobs]
            own = environment | (place if ranks > 1 else {}) | {"OMP_NUM_THREADS": "1"}
            process = subprocess.Popen(command, env=own, stdout=output, stderr=output)
            processes.append(stack.enter_context(process))
            stack.callback(processes[-1].kill)
        assert not any(process.wait(_SECONDS) for process in processes), log.read_text()
    return log.read_text()


def run_jobs(stand_in, ranks, jobs, settings):
    """Returns rank 0's events by job, and what the ranks printed."""
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "jobs.json").write_text(json.dumps(jobs))
        printed = _run_ranks(stand_in, ranks, Path(scratch, "jobs.json"), settings)
    trace = stand_in.traces()[0]
    starts = [index for index, event in enumerate(trace) if event.kind == "job"]
    ends = [*starts[1:], None]
    return {trace[start].name: trace[start:end] for start, end in zip(starts, ends, strict=True)}, printed


def traces_of(stand_in, cases, settings):
    """Yields each case, its events by rule, and the warnings of its launch."""
    for ranks in sorted({case.ranks for case in cases}):
        together = [case for case in cases if case.ranks == ranks]
        with tempfile.TemporaryDirectory() as scratch:
            jobs = {
                f"{case} {rule}": _arguments(case, rule, Path(scratch, f"{index}"))
                for index, (case, rule) in enumerate(product(together, RULES))
            }
            by_job, printed = run_jobs(stand_in, ranks, jobs, settings)
        warnings = sorted(
            {line for line in printed.splitlines() if line.startswith(("warning", "kernel ", "fallback"))}
        )
        for case in together:
            yield case, {rule: by_job[f"{case} {rule}"] for rule in RULES}, warnings
