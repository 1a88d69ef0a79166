"""C9: a server's speed for 32 clients that stream, with the prompts and lengths of C3."""

import contextlib
import json
import re
import shutil
import socket
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import tokenizers
import torch

from workloads import WORKLOADS

_WORKLOAD = WORKLOADS["C3"]
_ONEFOLD = [sys.executable, "-m", "onefold"]
_TURNS = 3
_SECONDS = 600
_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def _prompts(turn: int) -> list[list[int]]:
    """Each turn has its own, so that no cache carries over."""
    return [[1000 + turn, *row[1:]] for row in _WORKLOAD.token_rows()[: _WORKLOAD.rows]]


def _write_model(folder: Path) -> None:
    (folder / "config.json").write_text(json.dumps(_WORKLOAD.config))
    words = {f"w{index}": index for index in range(_WORKLOAD.config["vocab_size"])}
    tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "w0")).save(str(folder / "tokenizer.json"))


@contextlib.contextmanager
def _serving(*command: object) -> Iterator[str]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    arguments = [*map(str, command), "--host", "127.0.0.1", "--port", str(port)]
    with subprocess.Popen(arguments, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            deadline = time.monotonic() + _SECONDS
            while server.poll() is None and time.monotonic() < deadline:
                with (
                    contextlib.suppress(OSError),
                    _DIRECT.open(f"http://127.0.0.1:{port}/health", timeout=_SECONDS),
                ):
                    break
                time.sleep(0.2)
            yield f"http://127.0.0.1:{port}/v1/completions"
        finally:
            server.kill()


def _rate_of_server(url: str, turn: int) -> float:
    def ask(prompt: list[int]) -> int:
        fields = {"max_tokens": _WORKLOAD.new_tokens, "ignore_eos": True, "temperature": 1}
        body = json.dumps(
            {"prompt": prompt, "stream": True, "stream_options": {"include_usage": True}} | fields
        )
        request = urllib.request.Request(url, body.encode(), {"Content-Type": "application/json"})
        with _DIRECT.open(request, timeout=_SECONDS) as reply:
            return int(re.findall(rb'"completion_tokens": ?(\d+)', reply.read())[-1])

    prompts = _prompts(turn) * _WORKLOAD.answers
    start = time.perf_counter()
    with ThreadPoolExecutor(len(prompts)) as clients:
        assert sum(clients.map(ask, prompts)) == _WORKLOAD.tokens
    return _WORKLOAD.tokens / (time.perf_counter() - start)


def _rate_of_generate(folder: Path, turn: int) -> float:
    (folder / "rows.jsonl").write_text(
        "".join(json.dumps({"input_ids": row}) + "\n" for row in _prompts(turn))
    )
    options = [
        *(
            "--model",
            str(folder),
            "--random-init",
            "--prompt-data",
            str(folder / "rows.jsonl"),
            "--ignore-eos",
        ),
        f"--n-samples-per-prompt={_WORKLOAD.answers}",
        f"--rollout-max-response-len={_WORKLOAD.new_tokens}",
    ]
    printed = subprocess.run(
        [*_ONEFOLD, "generate", *options], capture_output=True, text=True, timeout=_SECONDS, check=True
    )
    return float(re.findall(r"([\d.]+) tokens/s", printed.stderr)[-1])


def against_generate_and_llama_server() -> str:
    with tempfile.TemporaryDirectory() as name, contextlib.ExitStack() as servers:
        folder = Path(name)
        _write_model(folder)
        urls = {
            "serve": servers.enter_context(_serving(*_ONEFOLD, "serve", "--model", folder, "--random-init"))
        }
        if shutil.which("llama-server"):
            from llama_cpp_peer import write_model

            write_model(_WORKLOAD.config, folder / "model.gguf")
            clients = _WORKLOAD.rows * _WORKLOAD.answers
            sizes = (
                "-np",
                clients,
                "-c",
                clients * 256,
                "-t",
                torch.get_num_threads(),
                "--kv-unified",
                "--threads-http",
                clients + 2,
            )
            urls["llama-server"] = servers.enter_context(
                _serving("llama-server", "-m", folder / "model.gguf", *sizes)
            )
        rates: dict[str, list[float]] = {side: [] for side in ("generate", *urls)}
        for turn in range(_TURNS):
            rates["generate"].append(_rate_of_generate(folder, turn))
            for side, url in urls.items():
                rates[side].append(_rate_of_server(url, turn))
    return "; ".join(
        f"{side} {statistics.median(own):.0f} tokens/s ({min(own):.0f} to {max(own):.0f})"
        for side, own in rates.items()
    )
