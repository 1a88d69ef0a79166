"""Runs a reward function in this process, where a debugger can reach it."""

import json
from collections.abc import Callable
from typing import Any

from onefold.rewards.fingerprint import fingerprint
from onefold.rewards.forms import RewardCaller, missing_column
from onefold.rewards.pool import Verdict, places_by_group
from onefold.rewards.worker import load
from onefold.user_code import load_module

_LONGEST_TEXT = 1000


class DebuggedReward:
    """Its first exception ends the command, and reaches the user as it is."""

    def __init__(
        self,
        source: str,
        function: Callable[..., Any] | None,
        options: dict[str, Any],
        say: Callable[[str], None],
    ) -> None:
        load_module.cache_clear()  # A notebook may have edited the file since its last job.
        function = function or load(source)
        self._name = source.rpartition(":")[2]
        self._caller = RewardCaller(function, options)
        self._fingerprint = fingerprint(function, source)
        self._say = say

    def fingerprint(self) -> str:
        return self._fingerprint

    def score(self, samples: str) -> list[Verdict]:
        rows = json.loads(samples)
        batches = places_by_group(rows) if self._caller.takes_a_batch else [[i] for i in range(len(rows))]
        verdicts = {}
        for places in batches:
            batch = [rows[place] for place in places]
            try:
                scores = self._caller(batch)
            except Exception as error:
                self._say(f"the reward {self._name} failed. {missing_column(error, batch)}".strip())
                for key in ("prompt", "label", "row"):
                    self._say(f"  {key:<9}{batch[0][key]!r:.{_LONGEST_TEXT}}")
                for sample in batch:
                    self._say(f"  response {sample['response']!r:.{_LONGEST_TEXT}}")
                raise
            for place, (reward, extras) in zip(places, scores, strict=True):
                verdicts[place] = Verdict(reward, extras=extras)
        return [verdicts[place] for place in range(len(rows))]
