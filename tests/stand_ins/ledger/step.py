"""Cuts one decode step out of a trace, and counts what it asks of the device."""

import re
from dataclasses import dataclass, field
from itertools import pairwise

from stand_ins.ledger.runs import STEPS_FROM_THE_END
from stand_ins.traffic import parse


@dataclass
class Call:
    """An op with all that it asked of the driver, or one event outside any op."""

    name: str
    is_replayed: bool
    events: list = field(default_factory=list)
    read: list = field(default_factory=list)
    written: list = field(default_factory=list)
    shapes: list = field(default_factory=list)

    def count(self, kind):
        return sum(event.kind == kind for event in self.events)

    @property
    def launches(self):
        """Kernels, and the copies and fills that stay on the device."""
        on_device = sum(event.name == "on_device" for event in self.events)
        return self.count("kernel") + self.count("fill") + on_device

    @property
    def bytes(self):
        return sum(self.read + self.written)


def calls_of(trace):
    calls, is_replayed, is_in_op = [], False, False
    for event in trace:
        if event.kind == "graph":
            is_replayed = event.name == "replay"
        if not is_in_op:
            calls.append(Call(event.name, is_replayed))
        call = calls[-1]
        call.events.append(event)
        if event.kind == "done" or (event.kind == "kernel" and not is_in_op):
            call.read, call.written, call.shapes = parse(event.detail)
        elif event.kind in ("collective", "copy") and not is_in_op:
            call.read, call.written = [event.bytes], [event.bytes]
        is_in_op = event.kind == "op" or (is_in_op and event.kind != "done")
        if event.kind == "done" and not (call.launches or call.count("copy")):  # it was only a view
            call.read, call.written = [], []
    return calls


class Step:
    """From one step's embedding to the next one's, so the host's work between two replays is in it too."""

    def __init__(self, case, trace):
        self.case = case
        hidden = case.config["hidden_size"]
        self._words = case.config["vocab_size"] // case.tensor
        calls = calls_of(trace)
        starts = [
            index
            for index, call in enumerate(calls)
            if re.search("embedding|index_select", call.name) and call.shapes[:1] == [[self._words, hidden]]
        ]
        start, end = starts[-STEPS_FROM_THE_END], starts[1 - STEPS_FROM_THE_END]
        self._before, self.calls = calls[:start], calls[start:end]

        # A branch starts with the norm of the residual stream, of which a reference shows only the mean.
        norms = [
            index
            for index, call in enumerate(self.calls)
            if re.search(r"AddNorm|rms_norm|aten\.mean", call.name)
            and call.is_replayed == self.calls[0].is_replayed
            and all(shape[1:] == [hidden] for shape in call.shapes[:1])
        ]
        parts = [self.calls[first:last] for first, last in pairwise(norms)]
        self.branches = list(zip(case.branches, parts, strict=True))
        self.head = self.calls[norms[-1] :]

    def _events(self, *kinds):
        return [event for call in self.calls for event in call.events if event.kind in kinds]

    def replays(self):
        return sum(event.name == "replay" for event in self._events("graph"))

    def launches(self):
        """Of the whole model."""
        return self._scaled(lambda call: call.launches)

    def launches_outside_graphs(self):
        return sum(call.launches + call.count("collective") for call in self.calls if not call.is_replayed)

    def host_copies(self, kind=None):
        copies = [event for event in self._events("copy") if event.name != "on_device"]
        return sum(kind in (None, event.detail) for event in copies)

    def allocations(self):
        return len(self._events("allocate"))

    def stalls(self):
        """Waits of the host that cover the latest work, so that the device runs dry."""
        stalls, since_launch = 0, set()
        for index, call in enumerate(self._before + self.calls):
            for event in call.events:
                if event.kind == "kernel" or event.name == "queued":
                    since_launch = set()
                elif event.kind == "record":
                    since_launch.add(event.detail)
                elif event.kind == "wait" and index >= len(self._before):
                    stalls += event.name != "event" or event.detail in since_launch
        return stalls

    def kernels_of(self, *kinds):
        """The most in any branch of each kind, summed. None if the model lacks one."""
        counts = [
            [sum(call.launches for call in calls) for kind, calls in self.branches if kind == wanted]
            for wanted in kinds
        ]
        return sum(map(max, counts)) if all(counts) else None

    def _collectives_by_layer(self):
        counts = [sum(call.count("collective") for call in calls) for _, calls in self.branches]
        return [sum(counts[first : first + 2]) for first in range(0, len(counts), 2)]

    def collectives_of_a_layer(self):
        return max(self._collectives_by_layer())

    def other_collectives(self):
        return len(self._events("collective")) - sum(self._collectives_by_layer())

    def _scaled(self, measure):
        of_layers = sum(measure(call) for _, calls in self.branches for call in calls)
        return sum(map(measure, self.calls)) + (self.case.repeats - 1) * of_layers

    def bytes(self):
        """Of the whole model."""
        return self._scaled(lambda call: call.bytes)

    def _moves_in_mixers(self):
        """The bytes that each gather, scatter or copy writes."""
        calls = (call for kind, calls in self.branches if kind in ("attention", "delta") for call in calls)
        moves = (call for call in calls if re.search("index|gather|scatter|copy|clone|cat", call.name))
        return [max(call.written, default=0) for call in moves]

    def cache_copies(self):
        """Of keys, values or recurrent states. Those are many times larger than anything else in a mixer."""
        return sum(size >= self.case.least_cache_bytes() for size in self._moves_in_mixers())

    def window_copies(self):
        if not self.case.is_hybrid:
            return None
        sizes = range(self.case.window_bytes(), self.case.least_cache_bytes())
        return sum(size in sizes for size in self._moves_in_mixers())

    def _drawing(self):
        """The calls after the head's products, one for each chunk of rows, and the logits of a chunk."""
        weight = sorted([self._words, self.case.config["hidden_size"]])
        is_product = [call.launches > 0 and weight in map(sorted, call.shapes) for call in self.head]
        after = list(zip(self.head, is_product, strict=True))[is_product.index(True) :]
        calls = [call for call, skipped in after if not skipped]
        return calls, self.case.rows * self._words // sum(is_product)

    def passes(self):
        """A read counts if it has a byte for each logit of the rank, as a mask has."""
        calls, logits = self._drawing()
        reads = sum(size >= logits for call in calls for size in call.read)
        return reads * logits / (self.case.rows * self._words)

    def sorts(self):
        """A top-k of all the words is one too."""
        calls, logits = self._drawing()
        return sum(bool(re.search("sort|topk", call.name)) and max(call.written) >= logits for call in calls)

    def fallbacks(self):
        return len(self._events("fallback"))
