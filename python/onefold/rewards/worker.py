"""The process in which a user's reward function runs. It answers each request with one line of JSON."""

import ctypes
import json
import pickle
import signal
import socket
import sys
from typing import Any

from onefold import other_stacks
from onefold.rewards.fingerprint import fingerprint
from onefold.rewards.forms import MissingColumnError, RewardCaller, Sample, missing_column
from onefold.user_code import describe, load_module, traceback_of

_PR_SET_PDEATHSIG = 1
_OWN_FUNCTIONS = {
    "remote_rm": f"{__package__}.remote:remote_rm",
    "math_verify": f"{__package__}.math_answers:same_answer",
}


def load(source: str) -> Any:
    location, _, name = _OWN_FUNCTIONS.get(source, source).rpartition(":")
    if location.endswith(".py"):
        other_stacks.install()
    module = load_module(location)
    return getattr(module, name) if hasattr(module, name) else other_stacks.registered_reward(name)


def _failure(error: Exception, source: str, samples: list[Sample]) -> dict[str, str]:
    hint = missing_column(error, samples) if samples else ""
    if isinstance(error, MissingColumnError):
        return {"error": hint}
    return {
        "error": f"{describe(error)}{'; ' if hint else ''}{hint}",
        "traceback": "" if source in _OWN_FUNCTIONS else traceback_of(error),
    }


def main() -> None:
    # A function that hangs must not outlive a trainer that was killed.
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    channel = socket.socket(fileno=int(sys.argv[1]))
    requests = channel.makefile("rb")
    caller, source = None, ""
    while requests.peek(1):
        request = pickle.load(requests)
        try:
            if caller is None:
                sys.path[:], source, pickled, options = request
                function = load(source) if pickled is None else pickle.loads(pickled)
                caller = RewardCaller(function, options)
                facts = [caller.takes_a_batch, caller.takes_labels, fingerprint(function, source)]
                reply: dict[str, Any] = {"result": facts}
            else:
                reply = {"result": caller(request)}
        except Exception as error:
            reply = _failure(error, source, [] if caller is None else request)
        sys.stdout.flush()
        channel.sendall(json.dumps(reply).encode() + b"\n")
