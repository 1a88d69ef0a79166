"""Runs Onefold and its peers in turn on each workload, each time in a new process, and prints the table."""

import argparse
import json
import os
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
from dataclasses import asdict
from importlib import import_module
from importlib.metadata import version
from pathlib import Path

import torch

import asynchronous
import episodes
import many_rows
import serving
from workloads import OURS, WORKLOADS, Measurement, Workload, peers_of

# Each side's module, and its function there.
SIDES = {
    OURS: ("ours", "measure"),
    "transformers": ("peers", "train"),
    "transformers + PEFT": ("peers", "train"),
    "transformers `generate`": ("peers", "generate"),
    "transformers `generate_batch`": ("peers", "generate_batch"),
    "llama.cpp": ("llama_cpp_peer", "measure"),
    "TRL": ("peers", "grpo"),
    "TRL `DPOTrainer`": ("peers", "dpo"),
}
# Onefold has glibc keep freed memory. Without the same, a peer spends much of its time on page faults.
KEEP_FREED_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**40)}
OWN_SCRIPTS = {
    "C5": asynchronous.overlap,
    "C8": episodes.against_trl,
    "C9": serving.against_generate_and_llama_server,
    "M5": asynchronous.endurance,
    "M5-rows": many_rows.start_up,
}
ROWS = [*WORKLOADS, *OWN_SCRIPTS]


def measure_here(workload: Workload, side: str) -> Measurement:
    module, function = SIDES[side]
    with tempfile.TemporaryDirectory() as folder:
        os.environ["ONEFOLD_CACHE"] = folder
        result: Measurement = getattr(import_module(module), function)(workload, Path(folder))
    resident = int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024
    result.peak = result.peak or (
        torch.cuda.max_memory_allocated() if workload.device == "cuda" else resident
    )
    return result


def measure(name: str, side: str) -> Measurement:
    result = subprocess.run(
        [sys.executable, __file__, name, "--side", side],
        env=os.environ | ({} if side == OURS else KEEP_FREED_MEMORY),
        capture_output=True,
        text=True,
        timeout=3600,
    )
    if result.returncode != 0:
        sys.exit(f"{name} failed for {side}:\n{result.stderr}")
    return Measurement(**json.loads(result.stdout.splitlines()[-1]))


def print_rows(name: str, turns: int) -> None:
    workload = WORKLOADS[name]
    results: dict[str, list[Measurement]] = {side: [] for side in (OURS, *peers_of(workload))}
    for _ in range(turns):
        for side, measurements in results.items():
            measurements.append(measure(name, side))
    ours = statistics.median(result.seconds for result in results[OURS])
    least = statistics.median(result.least_seconds for result in results[OURS])
    for side, measurements in results.items():
        rates = sorted(workload.tokens / result.seconds for result in measurements)
        seconds = statistics.median(result.seconds for result in measurements)
        cells = [
            f"{name}: {workload.title}" if side == OURS else "",
            side,
            f"{workload.tokens / seconds:.1f} ({rates[0]:.0f} to {rates[-1]:.0f})",
            "" if side == OURS else f"{seconds / ours:.2f}x",
            f"{least / seconds:.0%}",
            f"{max(result.peak for result in measurements) / 2**30:.1f}",
        ]
        print(f"| {' | '.join(cells)} |", flush=True)


def describe_machine() -> str:
    processors = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text()) or [os.uname().machine]
    parts = [f"{processors[0]}, {torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads"]
    if torch.cuda.is_available():
        parts.append(torch.cuda.get_device_name())
    parts += [f"{name} {version(name)}" for name in ("torch", "transformers", "peft", "trl")]
    if shutil.which("llama-batched-bench"):
        parts.append(import_module("llama_cpp_peer").version())
    return "; ".join(parts)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", help=f"any of {', '.join(ROWS)} (default: all that can run here)")
    parser.add_argument("--turns", type=int, default=3, help="how often each side runs (default: 3)")
    parser.add_argument("--side", choices=SIDES, help="measure one side of one row, as JSON")
    parser.add_argument("--miniature", action="store_true", help="with --side, a tiny twin of the row")
    args = parser.parse_args()
    if unknown := set(args.rows) - set(ROWS):
        parser.error(f"there is no row {min(unknown)}; use any of {', '.join(ROWS)}")
    if args.side:
        workload = WORKLOADS[args.rows[0]]
        print(
            json.dumps(asdict(measure_here(workload.miniature() if args.miniature else workload, args.side)))
        )
        return

    runnable = [name for name, row in WORKLOADS.items() if row.device == "cpu" or torch.cuda.is_available()]
    rows = args.rows or [*runnable, *OWN_SCRIPTS]
    print(describe_machine(), end="\n\n")
    if WORKLOADS.keys() & rows:
        print("| Workload | Side | Tokens/s | Onefold's lead | Of the ceiling | Peak GiB |")
        print("|---" * 6 + "|")
    for name in rows:
        if name in WORKLOADS:
            print_rows(name, args.turns)
        else:
            print(f"\n{name}: {OWN_SCRIPTS[name]()}", flush=True)


if __name__ == "__main__":
    main()
