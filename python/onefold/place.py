"""What a launcher, ours or torchrun, tells a rank through its environment."""

import os
from dataclasses import dataclass
from pathlib import Path

# Set by our own launcher: a folder for the caller's reward functions, and for the results.
EXCHANGE_VARIABLE = "ONEFOLD_EXCHANGE"
FUNCTIONS_FILE = "functions.pickle"
RESULTS_FILE = "results.json"
# A file in the working directory must not stand in for a module that the rank needs.
RANK_PROGRAM = "import sys; del sys.path[0]; from onefold.__main__ import main; sys.exit(main())"


@dataclass(frozen=True)
class Place:
    rank: int
    ranks: int
    rank_on_host: int
    ranks_on_host: int
    exchange: Path | None

    @staticmethod
    def of_this_process() -> "Place | None":
        """None unless a launcher started the process. The engine refuses malformed variables."""
        try:
            rank, ranks, rank_on_host = (
                int(os.environ[name]) for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK")
            )
            ranks_on_host = int(os.environ.get("LOCAL_WORLD_SIZE", ranks))
        except (KeyError, ValueError):
            return None
        exchange = os.environ.get(EXCHANGE_VARIABLE)
        return Place(rank, ranks, rank_on_host, ranks_on_host, Path(exchange) if exchange else None)

    def as_variables(self, hosts: int, address: str, port: int, attempt: int) -> dict[str, str]:
        """Those that torchrun sets."""
        variables = {
            "RANK": self.rank,
            "WORLD_SIZE": self.ranks,
            "LOCAL_RANK": self.rank_on_host,
            "LOCAL_WORLD_SIZE": self.ranks_on_host,
            "GROUP_WORLD_SIZE": hosts,
            "MASTER_ADDR": address,
            "MASTER_PORT": port,
            "TORCHELASTIC_USE_AGENT_STORE": True,
            "TORCHELASTIC_RESTART_COUNT": attempt,
            # c10d would print a stack trace for each connection that a failure closes.
            "TORCH_CPP_LOG_LEVEL": os.environ.get("TORCH_CPP_LOG_LEVEL", "ERROR"),
        }
        return {name: str(value) for name, value in variables.items()}
