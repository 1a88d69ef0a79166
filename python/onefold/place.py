"""What a launcher, ours or torchrun, tells a rank through its environment."""

import os
from dataclasses import dataclass
from pathlib import Path

# Set by our own launcher: a folder for the caller's reward functions, and for the results.
EXCHANGE_VARIABLE = "ONEFOLD_EXCHANGE"
FUNCTIONS_FILE = "functions.pickle"
RESULTS_FILE = "results.json"


@dataclass(frozen=True)
class Place:
    rank: int
    ranks: int
    rank_on_host: int
    ranks_on_host: int
    exchange: Path | None

    @staticmethod
    def of_this_process() -> "Place | None":
        """None unless the process is one of several ranks. The engine refuses malformed variables."""
        try:
            rank, ranks, rank_on_host = (
                int(os.environ[name]) for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK")
            )
            ranks_on_host = int(os.environ.get("LOCAL_WORLD_SIZE", ranks))
        except (KeyError, ValueError):
            return None
        exchange = os.environ.get(EXCHANGE_VARIABLE)
        return (
            Place(rank, ranks, rank_on_host, ranks_on_host, Path(exchange) if exchange else None)
            if ranks > 1
            else None
        )
