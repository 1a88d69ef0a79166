"""Gets from a few minutes on a GPU what cannot be had without one.

It builds, checks and measures in order of value, until its time is up. Run again on the same sources, it
goes on where it stopped. After each stage it writes summary.md, results.json and log.txt to $OUT, or else to
build/gpu-check.
"""

import argparse
import hashlib
import json
import os
import shlex
import shutil
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from gpu_stages import ROOT, Stage, stages
from workloads import OURS, WORKLOADS

# To end the last stage and write its result, before whoever lends the machine ends us.
_SECONDS_TO_FINISH = 15
_SHORTEST_STAGE_SECONDS = 10

Result = dict[str, Any]


def sources_digest() -> str:
    digest = hashlib.sha256((ROOT / "CMakeLists.txt").read_bytes())
    for folder in ("src", "python", "cmake"):
        for path in sorted((ROOT / folder).rglob("*.*")):
            if path.is_file() and path.suffix != ".pyc":
                digest.update(path.read_bytes())
    return digest.hexdigest()[:12]


def describe_card() -> str:
    query = ["nvidia-smi", "--query-gpu=name,driver_version,memory.total", "--format=csv,noheader"]
    try:
        return subprocess.check_output(query, text=True, timeout=30).strip()
    except (OSError, subprocess.SubprocessError):
        return "no card that nvidia-smi knows"


def kill_with_children(process: subprocess.Popen[bytes]) -> None:
    """Ranks and compilers have process groups of their own."""
    with suppress(psutil.NoSuchProcess):
        parent = psutil.Process(process.pid)
        for member in [parent, *parent.children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                member.kill()


def run_stage(stage: Stage, work: Path, log: Path, seconds_left: float) -> Result:
    if stage.skipped_because:
        return {"status": "skipped", "note": stage.skipped_because}
    started = time.monotonic()
    deadline = started + min(stage.seconds, seconds_left)
    status = "passed"
    with log.open("ab", buffering=0) as output:
        first_byte = output.tell()
        for command in stage.commands:
            output.write(f"\n== {stage.name}: {shlex.join(map(str, command))}\n".encode())
            with subprocess.Popen(
                command, cwd=ROOT, env=stage.environment(work), stdout=output, stderr=output
            ) as process:
                try:
                    status = "failed" if process.wait(deadline - time.monotonic()) else "passed"
                except subprocess.TimeoutExpired:
                    status = "timed out" if stage.seconds <= seconds_left else "pending"
                finally:
                    if process.poll() is None:
                        kill_with_children(process)
            if status != "passed":
                break
    lines = log.read_bytes()[first_byte:].decode(errors="replace").strip().splitlines()
    result: Result = {"status": status, "seconds": round(time.monotonic() - started), "note": lines[-1][:200]}
    # A figure taken on a reference would pass for that of the kernel.
    result["warnings"] = sorted({line for line in lines if line.startswith("warning: ")})
    if stage.measures and status == "passed":
        measurement = next(line for line in reversed(lines) if line.startswith('{"seconds"'))
        result |= {"measurement": json.loads(measurement), "note": ""}
    return result


def describe_measurement(row: str, side: str, results: dict[str, Result], miniature: bool) -> str:
    own = results[f"{row} {side}"]["measurement"]
    ours = results.get(f"{row} {OURS}", {}).get("measurement")
    workload = WORKLOADS[row].miniature() if miniature else WORKLOADS[row]
    parts = [f"{workload.tokens / own['seconds']:,.0f} tokens/s", f"peak {own['peak'] / 2**30:.1f} GiB"]
    if ours:
        parts.append(f"{ours['least_seconds'] / own['seconds']:.0%} of the ceiling")
    if ours and side != OURS:
        parts.append(f"Onefold's lead {own['seconds'] / ours['seconds']:.2f}x")
    return ", ".join(parts)


def summary_of(state: dict[str, Any], plan: list[Stage]) -> str:
    results = state["results"]
    title = "A rehearsal, whose figures mean nothing" if state["miniature"] else "GPU check"
    lines = [f"# {title}", "", f"{state['card']}; sources {state['sources']}", ""]
    lines += ["| Stage | Status | Seconds | Result |", "|---|---|---|---|"]
    for stage in plan:
        result = results.get(stage.name, {"status": "pending"})
        note = result.get("note", "").replace("|", "/")
        if stage.measures and "measurement" in result:
            note = describe_measurement(*stage.measures, results, state["miniature"])
        lines.append(f"| {stage.name} | {result['status']} | {result.get('seconds', '')} | {note} |")
    for name, result in results.items():
        lines += [f"\n{name}: {warning}" for warning in result.get("warnings", [])]
    return "\n".join(lines) + "\n"


def load_state(work: Path, miniature: bool) -> dict[str, Any]:
    """Results of other sources or another card are dropped, with all that those runs left."""
    subject = {"sources": sources_digest(), "card": describe_card(), "miniature": miniature}
    with suppress(FileNotFoundError):
        state: dict[str, Any] = json.loads((work / "results.json").read_text())
        if subject.items() <= state.items():
            return state
    shutil.rmtree(work / "scratch", ignore_errors=True)
    (work / "log.txt").unlink(missing_ok=True)
    return subject | {"results": {}}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stages", nargs="*", help="run these again, and no others, by first word, as in G5")
    parser.add_argument("--minutes", type=float, default=10, help="the time for this run (default: 10)")
    parser.add_argument("--miniature", action="store_true", help="tiny workloads, for a rehearsal")
    parser.add_argument("--work", type=Path, default=ROOT / "build" / "gpu-check", help="kept between runs")
    args = parser.parse_args()
    deadline = time.monotonic() + args.minutes * 60 - _SECONDS_TO_FINISH
    work = args.work.resolve()
    out = Path(os.environ.get("OUT") or work)
    out.mkdir(parents=True, exist_ok=True)
    state = load_state(work, args.miniature)
    results, plan = state["results"], stages(work, args.miniature)
    known = dict.fromkeys(stage.name.split()[0] for stage in plan)
    if unknown := set(args.stages) - known.keys():
        parser.error(f"there is no stage {min(unknown)}; use any of {', '.join(known)}")

    def save() -> None:
        for folder in {work, out}:
            (folder / "results.json").write_text(json.dumps(state, indent=1))
        (out / "summary.md").write_text(summary_of(state, plan))

    for stage in plan:
        status = results.get(stage.name, {}).get("status", "pending")
        is_wanted = stage.name.split()[0] in args.stages if args.stages else status == "pending"
        if not is_wanted and (stage.name != "build" or status == "passed"):
            continue
        if deadline - time.monotonic() < _SHORTEST_STAGE_SECONDS:
            break
        save()
        result = results[stage.name] = run_stage(stage, work, out / "log.txt", deadline - time.monotonic())
        print(f"{stage.name}: {result['status']}", flush=True)
        if stage.name == "build" and result["status"] not in ("passed", "skipped"):
            break
    save()
    print("\n" + summary_of(state, plan), end="")
    return int(any(result["status"] in ("failed", "timed out") for result in results.values()))


if __name__ == "__main__":
    sys.exit(main())
