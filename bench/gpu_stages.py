"""What `make gpu-check` runs, in order of value. It imports nothing that is still to be built."""

import json
import os
import shutil
import sys
from dataclasses import dataclass, field, replace
from importlib.util import find_spec
from pathlib import Path

from workloads import OURS, WORKLOADS, peers_of

ROOT = Path(__file__).resolve().parent.parent
# What a host without a network lacks. `make gpu-kit` packs it.
KIT = ROOT / "build" / "gpu-kit"
BENCH_ROWS = ["G5", "G1", "G4", "G4-MoE", "G6", "G2", "G3"]
_ONEFOLD = [sys.executable, "-m", "onefold"]
# The rows whose models stand for the two kinds of layer.
_FAMILIES = {"dense": "G5", "hybrid": "G4-MoE"}
_SHORT_QUICKSTART = (
    "import pathlib, sys; from onefold.recipes.quickstart import run_tiny; "
    "print(run_tiny(pathlib.Path(sys.argv[1]), 42, num_rollout=2))"
)

Command = list[str | Path]


@dataclass
class Stage:
    name: str
    seconds: int  # after which it is taken to hang
    commands: list[Command]
    variables: dict[str, str] = field(default_factory=dict)
    skipped_because: str = ""
    # A row of the bench and one side of it, whose measurement is the last line of the output.
    measures: tuple[str, str] | None = None

    def environment(self, work: Path) -> dict[str, str]:
        paths = [work / "site", os.environ.get("PYTHONPATH"), KIT / "packages"]
        own = {
            "PYTHONPATH": os.pathsep.join(str(path) for path in paths if path),
            "PYTHONUNBUFFERED": "1",
            "HF_HUB_OFFLINE": "1",
            "ONEFOLD_CACHE": str(work / "scratch" / "cache"),
        }
        return os.environ | own | self.variables


def _build(work: Path) -> Stage:
    """With CMake alone, so that the host's Python environment stays as it is."""
    if find_spec("onefold") is not None:
        return Stage("build", 0, [], skipped_because="this Python has Onefold installed")
    import pybind11

    engine, site = work / "engine", work / "site"
    settings = {
        "CMAKE_BUILD_TYPE": "Release",
        "CMAKE_INCLUDE_PATH": KIT / "include",
        "Python_EXECUTABLE": sys.executable,
        "pybind11_DIR": pybind11.get_cmake_dir(),
    }
    commands: list[Command] = [
        [
            "cmake",
            "-S",
            ROOT,
            "-B",
            engine,
            "-GNinja",
            *(f"-D{key}={value}" for key, value in settings.items()),
        ],
        ["cmake", "--build", engine, "--parallel", str(len(os.sched_getaffinity(0)))],
        ["cmake", "-E", "copy_directory", ROOT / "python", site],
        ["cmake", "--install", engine, "--prefix", site],
    ]
    return Stage("build", 1800, commands)


def _doctor(family: str, scratch: Path, miniature: bool) -> Command:
    workload = WORKLOADS[_FAMILIES[family]]
    config = scratch / f"{family}{'-miniature' * miniature}.json"
    config.write_text(json.dumps((workload.miniature() if miniature else workload).config))
    return [*_ONEFOLD, "doctor", "--device=cuda", "--nproc-per-node=1", f"--model={config}"]


def _sanitized(tool: str, scratch: Path, miniature: bool) -> Stage:
    """`doctor` tries every kernel, in a child process. The hybrid model has a use for all of them."""
    sanitizer: Command = [
        "compute-sanitizer",
        f"--tool={tool}",
        "--target-processes=all",
        "--kernel-name=kns=onefold_",
        "--error-exitcode=1",
    ]
    return Stage(
        f"sanitizer {tool}",
        150,
        # racecheck is a hundred times slower, and what it finds does not depend on the sizes.
        [sanitizer + _doctor("hybrid", scratch, miniature or tool == "racecheck")],
        {"ONEFOLD_CACHE": str(scratch / tool), "ONEFOLD_QUALIFY_SECONDS": "120"},
        skipped_because="" if shutil.which("compute-sanitizer") else "compute-sanitizer is not on PATH",
    )


def _measuring(row: str, side: str, miniature: bool) -> Stage:
    bench: Command = [sys.executable, ROOT / "bench" / "run.py", *["--miniature"] * miniature]
    stage = Stage(f"{row} {side}", 240, [[*bench, row, "--side", side]], measures=(row, side))
    if miniature and side == "TRL":
        stage.skipped_because = "it launches Triton kernels, which the stand-in cannot run"
    return stage


def stages(work: Path, miniature: bool) -> list[Stage]:
    scratch = work / "scratch"
    scratch.mkdir(parents=True, exist_ok=True)
    # The quickstart has its own stage.
    parity: Command = [sys.executable, "-m", "pytest", "-v", "tests/python/test_cuda.py", "-k", "not offline"]
    quickstart: Command = [*_ONEFOLD, "quickstart", "--offline", "--output-dir"]
    if miniature:
        quickstart = [sys.executable, "-c", _SHORT_QUICKSTART]
    plan = [
        _build(work),
        *(Stage(f"doctor {family}", 120, [_doctor(family, scratch, miniature)]) for family in _FAMILIES),
        Stage("parity", 360, [parity]),
        *(_sanitized(tool, scratch, miniature) for tool in ("memcheck", "racecheck")),
        Stage("quickstart", 240, [[*quickstart, scratch / "quickstart"]]),
        *(
            _measuring(row, side, miniature)
            for row in BENCH_ROWS
            for side in (OURS, *peers_of(WORKLOADS[row]))
        ),
    ]
    # An emulated device is slow even at tiny shapes.
    return [replace(stage, seconds=stage.seconds * (4 if miniature else 1)) for stage in plan]
