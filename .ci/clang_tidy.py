"""Runs clang-tidy on every source of a build, but for those that passed before with the same inputs."""

import hashlib
import json
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
CACHE = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")) / "onefold-clang-tidy"
CLANG_TIDY = Path(sys.executable).with_name("clang-tidy")


def with_own_headers(source: Path, found: set[Path]) -> set[Path]:
    found.add(source)
    for name in re.findall(r'^#include "(.+)"', source.read_text(), re.MULTILINE):
        header = source.parent / name if "/" not in name else ROOT / "src" / name
        if header not in found:
            with_own_headers(header, found)
    return found


def passes(source: Path, command: str) -> bool:
    # GCC's precompiled header means nothing to clang.
    flags = re.findall(r"(?<= )(?:-[DI]\S+|-isystem \S+|-std=\S+)", command)
    inputs = sorted(with_own_headers(source, {ROOT / ".clang-tidy", *source.parent.glob(".clang-tidy")}))
    key = [version("clang-tidy"), version("torch"), *(path.read_text() for path in inputs)]
    stamp = CACHE / hashlib.sha256(json.dumps(key).encode()).hexdigest()
    if stamp.exists():
        return True
    arguments = [str(CLANG_TIDY), "--quiet", str(source), "--", *" ".join(flags).split()]
    result = subprocess.run(arguments, capture_output=True, text=True, timeout=900)
    if result.returncode == 0:
        stamp.touch()
    else:
        print(result.stdout or result.stderr, flush=True)
    return result.returncode == 0


def main() -> int:
    entries = json.loads((Path(sys.argv[1]) / "compile_commands.json").read_text())
    commands = {Path(entry["file"]): entry["command"] for entry in entries}
    sources = [
        path for path in commands if path.is_relative_to(ROOT / "src") or path.is_relative_to(ROOT / "tests")
    ]
    CACHE.mkdir(parents=True, exist_ok=True)
    with ThreadPoolExecutor(os.cpu_count()) as threads:
        results = list(threads.map(lambda source: passes(source, commands[source]), sources))
    print(f"clang-tidy: {sum(results)} of {len(results)} files are clean")
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
