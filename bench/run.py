"""Runs Onefold and its peer on each workload, each in a process of its own, and prints the table."""

import argparse
import importlib
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path

import torch

import asynchronous
from workloads import WORKLOADS

PEERS = {"sft": "transformers", "lora": "transformers + PEFT", "generate": "transformers", "grpo": "TRL"}


ROWS = [*WORKLOADS, *asynchronous.ROWS]


def measure_here(name: str, side: str) -> dict[str, float]:
    workload = WORKLOADS[name]
    with tempfile.TemporaryDirectory() as folder:
        seconds = importlib.import_module(side).seconds_per_repeat(workload, Path(folder))
    resident = int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024
    peak = torch.cuda.max_memory_allocated() if workload.device == "cuda" else resident
    return {"tokens_per_s": workload.tokens / statistics.median(seconds[1:]), "peak_gib": peak / 2**30}


def measure(name: str, side: str) -> dict[str, float]:
    result = subprocess.run(
        [sys.executable, __file__, name, "--side", side], capture_output=True, text=True, timeout=3600
    )
    if result.returncode != 0:
        sys.exit(f"{name} failed for {side}:\n{result.stderr}")
    return dict(json.loads(result.stdout.splitlines()[-1]))


def describe_machine() -> str:
    processors = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text()) or [os.uname().machine]
    parts = [f"{processors[0]}, {torch.get_num_threads()} threads"]
    if torch.cuda.is_available():
        parts.append(torch.cuda.get_device_name())
    return "; ".join(
        [*parts, *(f"{name} {version(name)}" for name in ("torch", "transformers", "peft", "trl"))]
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", help=f"any of {', '.join(ROWS)} (default: all that can run here)")
    parser.add_argument("--side", choices=["ours", "peers"], help="measure one side of one row, as JSON")
    args = parser.parse_args()
    own_rows = [name for name in args.rows or asynchronous.ROWS if name in asynchronous.ROWS]
    if unknown := set(args.rows) - set(ROWS):
        parser.error(f"there is no row {min(unknown)}; use any of {', '.join(ROWS)}")
    if args.side:
        print(json.dumps(measure_here(args.rows[0], args.side)))
        return

    runnable = [name for name, row in WORKLOADS.items() if row.device == "cpu" or torch.cuda.is_available()]
    print(describe_machine(), end="\n\n")
    peer_rows = [name for name in args.rows or runnable if name in WORKLOADS]
    if peer_rows:
        print("| | Workload | Onefold, tokens/s | Peer | Peer, tokens/s | Ratio | Peak GiB, ours / peer |")
        print("|---" * 7 + "|")
    for name in peer_rows:
        ours, peer = measure(name, "ours"), measure(name, "peers")
        print(
            f"| {name} | {WORKLOADS[name].title} | {ours['tokens_per_s']:.1f} | {PEERS[WORKLOADS[name].job]} "
            f"| {peer['tokens_per_s']:.1f} | {ours['tokens_per_s'] / peer['tokens_per_s']:.2f}x "
            f"| {ours['peak_gib']:.1f} / {peer['peak_gib']:.1f} |",
            flush=True,
        )
    for name in own_rows:
        print(f"\n{name}: {asynchronous.ROWS[name]()}", flush=True)


if __name__ == "__main__":
    main()
