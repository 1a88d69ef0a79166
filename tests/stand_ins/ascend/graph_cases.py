"""Runs the cases of graphs and pinned memory on the NPU, and those of its updates and its strictness."""

import ctypes
import os

import torch

from stand_ins.graph_cases import a_wait_inside_a_capture, captured, case, ones, outcome_of, print_outcomes

os.environ["PYTORCH_NPU_ALLOC_CONF"] = "expandable_segments:True"  # as in a job
torch.npu.set_device(0)


class Attention:
    """One row in a graph. All its keys are alike and its values count up, so it gives (length - 1) / 2."""

    def __init__(self):
        self._query, self._keys = (torch.zeros(1, n, 16).bfloat16().npu() for n in (1, 128))
        self._values = torch.arange(128).bfloat16().view(1, -1, 1).repeat(1, 1, 16).npu()
        self._table = torch.zeros(1, 1, dtype=torch.int32).npu()
        self.graph = torch.npu.NPUGraph()
        with torch.npu.graph(self.graph, pool=torch.npu.graph_pool_handle(), auto_dispatch_capture=True):
            self.output = torch.ops.npu.npu_fused_infer_attention_score(
                self._query,
                self._keys,
                self._values,
                block_table=self._table,
                block_size=128,
                actual_seq_lengths_kv=[1],
            )[0][0, 0, :1].float()

    def update(self, length):
        self.graph.update(cpu_update_input=[{"actual_seq_lengths_kv": [length]}])

    def step(self, length):
        self.graph.replay()
        self.update(length)


@case
def an_update_reaches_the_replay_before_it():
    attention, results = Attention(), []
    for length in (5, 9, 0):
        attention.step(length)
        results.append(attention.output.item())
    return results


@case
def a_copy_waits_behind_a_replay_for_its_update():
    attention, result = Attention(), torch.zeros(1, pin_memory=True)
    attention.graph.replay()
    result.copy_(attention.output, non_blocking=True)
    done = torch.npu.current_stream().record_event()
    was_done = done.query()
    attention.update(7)
    done.synchronize()
    return [was_done, result.item()]


@case
def an_update_may_follow_the_last_replay_on_its_stream():
    attention = Attention()
    attention.step(5)
    attention.graph.graph_dispatch_mode.update_stream.wait_stream(torch.npu.current_stream())
    attention.step(9)
    return attention.output.item()


@case
def a_replay_with_no_update():
    attention = Attention()
    attention.graph.replay()
    torch.npu.current_stream().record_event().synchronize()


@case
def an_update_overtakes_the_last_replay():
    attention = Attention()
    attention.step(5)
    try:
        attention.update(9)
    finally:
        torch.npu.synchronize()


@case
def new_memory_holds_nan():
    return torch.empty(2, device="npu").cpu().isnan().tolist()


@case
def a_host_read_of_device_memory():
    """The kernel checks the address, where a read of our own would crash."""
    libc = ctypes.CDLL(None, use_errno=True)
    libc.write(os.pipe()[1], ctypes.c_void_p(ones().data_ptr()), 4)
    return os.strerror(ctypes.get_errno())


@case
def refusals():
    x = ones()
    mistakes = {
        "two devices": lambda: x + torch.ones(2),
        "float64": x.double,
        "bfloat16": lambda: x.bfloat16().cumsum(0),
        "sorted": lambda: x.topk(1, sorted=False),
        "two cards": lambda: torch.ones(1, device="npu:1"),
        "2 dimensions": lambda: torch.ops.npu.npu_rms_norm(x, x),
        "no formula": lambda: torch.ops.npu.npu_fast_gelu(x),
    }
    return {word: str(outcome_of(mistake)) for word, mistake in mistakes.items()}


@case
def fallbacks():
    x, index = ones(), torch.zeros(1, dtype=torch.int64).npu()
    x.int().sort()
    x.long().scatter_add_(0, index, index)
    x.int().cumsum(0)
    x.logcumsumexp(0)


@case
def a_pageable_copy_inside_a_capture():
    x = ones()
    captured(lambda: x.copy_(torch.ones(2), non_blocking=True))


case(a_wait_inside_a_capture)
print_outcomes()
