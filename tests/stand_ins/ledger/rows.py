"""The rows of the ledger. No count may exceed its target, and a step has exactly one replay."""

from collections.abc import Callable
from typing import NamedTuple

from stand_ins.ledger.runs import traces_of
from stand_ins.ledger.step import Step


class Row(NamedTuple):
    label: str
    title: str
    count: Callable[[Step], float | None]
    cuda: float | None = None
    npu: float | None = None
    rule: str = "plain"  # of runs.RULES

    def target(self, device):
        return getattr(self, device)

    def is_met(self, device, count):
        target = self.target(device)
        return target is None or count is None or count == target or (count < target and self is not REPLAYS)


REPLAYS = Row("L1", "graph replays", Step.replays, 1, 1)
ROWS = [
    REPLAYS,
    Row("L1", "launches outside the graph", Step.launches_outside_graphs, 0, 0),
    Row("L1", "copies to and from the host", Step.host_copies, 4, 4),
    Row("L1", "of those, not pinned", lambda step: step.host_copies("pageable"), 0, 0),
    Row("L1", "allocations", Step.allocations, 0, 0),
    Row("L1", "waits for the latest work", Step.stalls, 0, 0),
    Row("L2", "kernels of a dense layer", lambda step: step.kernels_of("attention", "feed_forward"), 12, 16),
    Row("L2", "of a DeltaNet mixer", lambda step: step.kernels_of("delta"), 10, 20),
    Row("L2", "of the experts", lambda step: step.kernels_of("experts"), 14, 18),
    Row("L2", "of an attention mixer", lambda step: step.kernels_of("attention")),
    Row("L2", "of the whole step", Step.launches),
    Row("L3", "collectives of a layer", Step.collectives_of_a_layer, 2, 2),
    Row("L3", "other collectives", Step.other_collectives, 3, 3),
    Row("L4", "GB moved by a rank", lambda step: step.bytes() / 1e9),
    Row("L4", "over the floor", lambda step: step.bytes() / step.case.floor(), 1.25, 1.25),
    Row("L4", "gathers or copies of KV or states", Step.cache_copies, 0, 0),
    Row("L4", "of convolution windows", Step.window_copies, 0, 0),
    Row("L5", "passes over the logits", Step.passes, 3, 8),
    Row("L5", "with top-p", Step.passes, 3, 8, rule="top-p"),
    Row("L5", "with top-p and top-k", Step.passes, 3, 8, rule="both"),
    Row("L5", "sorts of the vocabulary, with top-p", Step.sorts, 0, 0, rule="top-p"),
    Row("L5", "and with top-k too", Step.sorts, 0, 0, rule="both"),
    Row("L9", "ops on the host or the AI CPU", Step.fallbacks, npu=0),
    Row("L9", "with top-p", Step.fallbacks, npu=0, rule="top-p"),
    Row("L9", "with top-p and top-k", Step.fallbacks, npu=0, rule="both"),
]


class Column(NamedTuple):
    counts: dict[Row, float | None]
    steps: dict[str, Step]  # by rule
    warnings: list[str]


def columns_of(stand_in, cases, **settings):
    columns = {}
    for case, traces, warnings in traces_of(stand_in, cases, settings):
        steps = {rule: Step(case, trace) for rule, trace in traces.items()}
        columns[case] = Column({row: row.count(steps[row.rule]) for row in ROWS}, steps, warnings)
    return {case: columns[case] for case in cases}
