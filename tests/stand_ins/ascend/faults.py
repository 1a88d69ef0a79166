"""Faults that a test plants, by $STAND_IN_FAULTS.

| fault                       | what happens                                                  |
|-----------------------------|---------------------------------------------------------------|
| wrong:OP                    | the op's first result, or what it writes, is too large        |
| missing:OP                  | CANN has no kernel for it                                     |
| crash:OP, hang:OP           | the process dies, or never returns                            |
| overrun:OP                  | it also writes just past the end of what it updates in place  |
| late:OP                     | rank 1 is three seconds late at its first call                |
| capture, replay             | a capture fails; a replay does nothing                        |
| update                      | a replay keeps the host-side arguments of its capture         |
| version:X                   | torch_npu claims to be that release                           |
| others, in the formulas     | mistakes that only some shapes or arguments show              |
"""

import ctypes
import os
import resource
import signal
import time

import torch

PLANTED = set(os.environ.get("STAND_IN_FAULTS", "").split(","))


def before(op):
    if f"missing:{op}" in PLANTED:
        raise RuntimeError(f"the kernel of {op} is not in libopapi.so")
    if f"crash:{op}" in PLANTED:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        signal.raise_signal(signal.SIGSEGV)
    if f"hang:{op}" in PLANTED:
        time.sleep(3600)
    if f"late:{op}" in PLANTED and os.environ.get("RANK") == "1":
        PLANTED.remove(f"late:{op}")
        time.sleep(3)


def after(op, written, values):
    """`written` are the arguments that the op updates in place."""
    if f"overrun:{op}" in PLANTED:
        ctypes.memset(written[0].data_ptr() + written[0].nbytes, 0, 16)
    if f"wrong:{op}" in PLANTED:
        results = values if isinstance(values, list | tuple) else [values]
        tensors = [x for x in (*results, *written) if isinstance(x, torch.Tensor)]
        next(x for x in tensors if x.is_floating_point()).mul_(1.5)


def claimed_version(real):
    return next((fault.removeprefix("version:") for fault in PLANTED if fault.startswith("version:")), real)
