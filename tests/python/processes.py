"""Starting and watching the processes of a job of several ranks."""

import contextlib
import re
import shutil
import socket
import subprocess
from pathlib import Path

import openai
import pytest

from helpers import as_arguments, steps_recorded, wait_until


@contextlib.contextmanager
def starter():
    """Gives a function that starts commands, and ends whatever of them is left."""

    def end(process):
        process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(timeout=20)
        process.kill()

    def start(arguments, **settings):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        process = stack.enter_context(subprocess.Popen(arguments, text=True, **pipes | settings))
        stack.callback(end, process)
        return process

    with contextlib.ExitStack() as stack:
        yield start


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def outcome(process):
    """The exit status, and the lines that report an error."""
    report = process.communicate(timeout=120)[1]
    return process.returncode, re.findall(r"^error: .*", report, re.MULTILINE)


def assert_gone(ranks):
    # A dead process has no program, even before it is reaped.
    wait_until(lambda: not any(Path(f"/proc/{pid}/exe").exists() for pid in ranks.values()), 0.05)


def rank_of(pid):
    return int(re.search(rb"(?:^|\0)RANK=(\d+)", Path(f"/proc/{pid}/environ").read_bytes())[1])


def ranks_of(launcher):
    """Process ids, by rank."""
    children = Path(f"/proc/{launcher.pid}/task/{launcher.pid}/children").read_text().split()
    return {rank_of(pid): int(pid) for pid in children}


def await_steps(launcher, run, steps=2):
    wait_until(lambda: steps_recorded(run) >= steps or launcher.poll() is not None, 0.05)
    assert launcher.poll() is None, launcher.communicate()[1]


def make_two_hosts(start):
    """For each of two network namespaces, joined by a cable, the command that enters it."""

    def run(*command):
        return subprocess.run(command, capture_output=True, timeout=30).returncode

    if not all(map(shutil.which, ("ip", "nsenter", "unshare"))) or run("unshare", "-rn", "true") != 0:
        pytest.skip("network namespaces cannot be made here")

    def hold(*command):
        holder = start([*command, "sh", "-c", "echo ready; exec sleep 1800"])
        assert holder.stdout.readline() == "ready\n"
        return holder.pid, ["nsenter", f"--target={holder.pid}", "--user", "--net", "--preserve-credentials"]

    _, first = hold("unshare", "-rn")
    pid, second = hold(*first, "unshare", "-n")
    if (
        run(*first, "ip", "link", "add", "cable", "type", "veth", "peer", "name", "cable", "netns", str(pid))
        != 0
    ):
        pytest.skip("this kernel has no virtual Ethernet")
    for number, enter in enumerate((first, second), 1):
        assert (
            run(
                *enter,
                "sh",
                "-ec",
                f"ip address add 10.77.0.{number}/24 dev cable; ip link set cable up; ip link set lo up",
            )
            == 0
        )
    return first, second


@contextlib.contextmanager
def serving(model, **options):
    process = subprocess.Popen(
        as_arguments("serve", model=model, port=0, **options), stdout=subprocess.PIPE, text=True
    )
    try:
        url = process.stdout.readline().strip()
        assert url.startswith("http://127.0.0.1:")
        client = openai.OpenAI(
            base_url=url, api_key=options.get("api_key", "none"), max_retries=0, timeout=120
        )
        client.process = process
        yield client
        process.terminate()
        assert process.wait(60) == 0
    finally:
        process.kill()
        process.stdout.close()
