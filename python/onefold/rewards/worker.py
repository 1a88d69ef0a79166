"""The process in which a user's reward function runs. It answers each request with one line of JSON."""

import ctypes
import json
import pickle
import signal
import socket
import sys
from typing import Any

from onefold.rewards.fingerprint import fingerprint
from onefold.rewards.forms import RewardCaller
from onefold.user_code import describe, load_module

_PR_SET_PDEATHSIG = 1
_OWN_FUNCTIONS = {
    "remote_rm": f"{__package__}.remote:remote_rm",
    "math_verify": f"{__package__}.math_answers:same_answer",
}


def _load(source: str, pickled: bytes | None) -> Any:
    if pickled is not None:
        return pickle.loads(pickled)
    location, _, name = _OWN_FUNCTIONS.get(source, source).rpartition(":")
    return getattr(load_module(location), name)


def main() -> None:
    # A function that hangs must not outlive a trainer that was killed.
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    channel = socket.socket(fileno=int(sys.argv[1]))
    requests = channel.makefile("rb")
    caller = None
    while requests.peek(1):
        request = pickle.load(requests)
        try:
            if caller is None:
                sys.path[:], source, pickled, options = request
                function = _load(source, pickled)
                caller = RewardCaller(function, options)
                reply: dict[str, Any] = {"result": [caller.takes_a_batch, fingerprint(function, source)]}
            else:
                reply = {"result": caller(request)}
        except Exception as error:
            reply = {"error": describe(error)}
        sys.stdout.flush()
        channel.sendall(json.dumps(reply).encode() + b"\n")
