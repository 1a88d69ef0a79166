"""Building a stand-in's driver, and running commands on it."""

import fcntl
import hashlib
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from stand_ins.trace import read_traces

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
DRIVER_SOURCES = sorted((HERE / "driver").glob("*.cpp"))


def built(name, inputs, build):
    """The folder that `build(folder)` has filled from `inputs`, which are files and strings."""
    digest = hashlib.sha256()
    for item in inputs:
        digest.update(item.read_bytes() if isinstance(item, Path) else item.encode())
    folder = ROOT / "build" / "stand-ins" / f"{name}-{digest.hexdigest()[:12]}"
    folder.parent.mkdir(parents=True, exist_ok=True)
    with open(folder.with_name(f"{name}.lock"), "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / ".complete").exists():
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir()
            build(folder)
            (folder / ".complete").touch()
    return folder


def compile_unit(sources, output, *flags):
    """As one unit, since most of a file's time goes into the standard headers."""
    unit = "".join(f'#include "{source}"\n' for source in sources)
    command = ["g++", "-std=c++20", "-O1", "-fPIC", f"-I{HERE}", "-o", output, "-xc++", "-", "-xnone", *flags]
    subprocess.run(command, input=unit, text=True, check=True, timeout=600)


def driver_object():
    """What every vendor's driver links."""
    files = sorted((HERE / "driver").glob("*.*"))
    return built("driver", files, lambda to: compile_unit(DRIVER_SOURCES, to / "driver.o", "-c")) / "driver.o"


class StandIn:
    """Each run has a folder of its own under `folder`, for its mail and its traces."""

    device: str  # as `--device` has it
    shadow: str  # the module that enters the vendor's Shadow
    shadow_after = "torch"  # the module whose import brings that one in
    card_mib: int  # of a real card

    def __init__(self, folder):
        self._folder = Path(folder)
        self._folder.mkdir(parents=True, exist_ok=True)
        self.last_run = None

    @classmethod
    def why_unavailable(cls):
        """None if it can run on this machine."""

    @classmethod
    def run_command_line(cls):
        """Runs this process's arguments on it, and exits as they do."""
        if reason := cls.why_unavailable():
            sys.exit(reason)
        with tempfile.TemporaryDirectory() as folder:
            sys.exit(subprocess.call(sys.argv[1:], env=cls(folder).environment(mib=8192)))

    def vendor_environment(self):
        """Builds the driver if need be. A PYTHONPATH in it is added to the shared one."""
        raise NotImplementedError

    def environment(self, cards=1, mib=4096, faults=(), trace=False, variables=None):
        """A `trace` of "calls" leaves out the bytes that ops move, which take long to count."""
        self.last_run = Path(tempfile.mkdtemp(dir=self._folder, prefix="run-"))
        own = self.vendor_environment()
        paths = [HERE / "startup", HERE.parent, own.get("PYTHONPATH"), os.environ.get("PYTHONPATH")]
        shared = {
            "PYTHONPATH": os.pathsep.join(map(str, filter(None, paths))),
            "STAND_IN_SHADOW": self.shadow,
            "STAND_IN_AFTER": self.shadow_after,
            "STAND_IN_FOLDER": self.last_run,
            "STAND_IN_CARDS": cards,
            "STAND_IN_MIB": mib,
            "STAND_IN_FAULTS": ",".join(faults),
            "STAND_IN_TRACE": "traffic" if trace is True else trace or "",
        }
        merged = os.environ | own | shared | (variables or {})
        return {name: str(value) for name, value in merged.items() if value is not None}

    def run(self, arguments, status=0, timeout=600, **settings):
        """A `status` of None allows any."""
        result = subprocess.run(
            list(map(str, arguments)),
            env=self.environment(**settings),
            capture_output=True,
            text=True,
            timeout=timeout,
        )
        assert status in (None, result.returncode), result.stdout + result.stderr
        return result

    def python(self, *arguments, **settings):
        return self.run([sys.executable, *arguments], **settings)

    def traces(self):
        """Of the last run, which had `trace=True`, by rank."""
        return read_traces(self.last_run)
