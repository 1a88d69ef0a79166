"""Runs an agent's command for one episode, with OpenAI's variables and Relax's."""

import json
import os
import subprocess
from pathlib import Path
from typing import Any

from onefold.episodes.players import finite_reward
from onefold.launch.place import EXCHANGE_VARIABLE
from onefold.mailbox import Message, as_json

# An agent is no rank of the job, even if it uses torch.
_RANK_VARIABLES = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", EXCHANGE_VARIABLE)
_LAST_BYTES = 2000


class AgentPlayer:
    def __init__(self, command: str, folder: str, variables: list[str]) -> None:
        if folder and not Path(folder).is_dir():
            raise ValueError(f"--agent-cwd {folder} is no folder")
        self._command = command
        self._folder = folder or None
        self._variables = {name: value for name, value in os.environ.items() if name not in _RANK_VARIABLES}
        for name, is_given, value in (variable.partition("=") for variable in variables):
            if not is_given and name not in os.environ:
                raise ValueError(f"--agent-env {name} has no value; write {name}=VALUE, or export it")
            self._variables[name] = value if is_given else os.environ[name]
        # A proxy could not reach our loopback, and must not see the episode.
        direct = self._variables.get("no_proxy") or self._variables.get("NO_PROXY")
        if direct != "*":
            direct = ",".join(filter(None, [direct, "127.0.0.1"]))
        self._variables |= {"no_proxy": direct, "NO_PROXY": direct}

    def describe(self) -> Message:
        return {"tools": [], "tool_names": [], "reward": "agent"}

    def run(self, row: dict[str, Any], messages: list[Message], url: str, key: str, folder: str) -> Message:
        given, result, log = (Path(folder, name) for name in ("input.json", "output.json", "log"))
        # A row without a prompt has one empty message.
        messages = [message for message in messages if message != {"role": "user", "content": ""}]
        given.write_bytes(as_json({"messages": messages, "metadata": row.get("metadata") or {}}))
        variables = {
            "OPENAI_BASE_URL": f"{url}/v1",
            "OPENAI_API_KEY": key,
            "RELAX_BASE_URL": url,
            "RELAX_SESSION_ID": key,
            "RELAX_INPUT_JSON": str(given),
            "RELAX_OUTPUT_JSON": str(result),
        }
        with log.open("w+b") as output:
            # The host ends this process's group at the deadline.
            status = subprocess.call(
                ["bash", "-c", self._command],
                cwd=self._folder,
                env=self._variables | variables,
                stdout=output,
                stderr=output,
            )
            output.seek(max(0, log.stat().st_size - _LAST_BYTES))
            last_words = output.read().decode(errors="replace").strip().splitlines()[-3:]
        outcome: Message = {"reward": _reward_in(result), "has_exited": True}
        if status != 0:
            outcome["failure"] = ": ".join([f"the agent exited with {status}", *map(str.strip, last_words)])
        return outcome


def _reward_in(path: Path) -> float | None:
    """The file holds one object or, for an episode that has branched, a line for each branch."""
    text = path.read_text(encoding="utf-8-sig").strip() if path.exists() else ""
    try:
        records = [json.loads(text)] if text else []
    except ValueError:
        records = [json.loads(line) for line in text.splitlines() if line.strip()]
    rewards = {finite_reward(record.get("reward")) for record in records} - {None}
    if len(rewards) > 1:
        raise ValueError("RELAX_OUTPUT_JSON gives the branches different rewards; give the episode one")
    return rewards.pop() if rewards else None
