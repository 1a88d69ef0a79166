"""Reads what a stand-in's driver logged: an event a line, with tabs between its four fields.

| kind              | name                             | bytes            | detail                       |
|-------------------|----------------------------------|------------------|------------------------------|
| op                | as torch prints it               |                  |                              |
| done              | the same                         | that it moved    | as `traffic.describe` has it |
| kernel            | the vendor's, or onefold_*       |                  | the same, or the vendor's    |
| copy              | to_device, to_host, on_device    | copied           | pinned, pageable or nothing  |
| fill              | memory                           | filled           |                              |
| collective        | all_reduce, all_gather, send ... | sent             |                              |
| communicator      | new                              |                  | its ranks                    |
| open              | card                             | its number       | HCCL's variables, on Ascend  |
| record            | event                            |                  | which                        |
| wait              | event, stream, device            |                  | which event                  |
| allocate, release | device, pinned, tensor           | allocated        |                              |
| graph             | capture, update, replay, done    |                  |                              |
| job               | which the ledger starts next     |                  |                              |
| fallback          | host, ai_cpu, compiled           |                  | the op or kernel             |

What an op asks of the driver lies between its `op` and its `done`. Captured work is not logged until it is
replayed, and then lies between `graph replay` and `graph done`. A replay that has to wait for its update
is logged as `graph queued` when the host asks for it.
"""

from pathlib import Path
from typing import NamedTuple


class Event(NamedTuple):
    kind: str
    name: str
    bytes: int
    detail: str


def read_trace(path: Path) -> list[Event]:
    rows = (line.split("\t") for line in path.read_text().splitlines())
    return [Event(kind, name, int(size), detail) for kind, name, size, detail in rows]


def read_traces(folder: Path) -> dict[int, list[Event]]:
    """By rank. Of a rank's processes, the one that logged last did the job: the others only tried kernels."""
    paths = sorted(folder.glob("trace.*"), key=lambda path: path.stat().st_mtime_ns)
    latest = {int(path.name.split(".")[1]): path for path in paths}
    return {rank: read_trace(latest[rank]) for rank in sorted(latest)}
