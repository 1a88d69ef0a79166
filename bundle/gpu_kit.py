"""Packs what `make gpu-check` needs on a host that has torch and the build tools, but no network."""

import shutil
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

from pack import ROOT, copy_headers

# Pure Python, and seldom in a machine image. TRL is a peer, and has the chat templates of the tests.
PACKAGES = ["tensorboardX", "trl", "datasets", "dill", "multiprocess"]


def main(build: str, python: str) -> None:
    kit = ROOT / "build" / "gpu-kit"
    shutil.rmtree(kit, ignore_errors=True)
    kit.mkdir()
    copy_headers(Path(build), kit / "include")
    install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-compile"]
    target = ["--only-binary=:all:", f"--python-version={python}", f"--target={kit / 'packages'}"]
    wanted = [f"{name}=={version(name)}" for name in PACKAGES]
    subprocess.run([*install, *target, *wanted], check=True, timeout=600)
    size = sum(path.stat().st_size for path in kit.rglob("*") if path.is_file())
    print(f"wrote {kit.relative_to(ROOT)} ({size / 2**20:.0f} MiB); take it along with the tree")


if __name__ == "__main__":
    main(*sys.argv[1:])
