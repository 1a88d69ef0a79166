"""Uses and misuses of graphs and pinned memory, on either device. A vendor's module adds its own."""

import json

import torch

DEVICE = torch.accelerator.current_accelerator()
RUNTIME = torch.get_device_module(DEVICE)
CASES = []


def case(function):
    CASES.append(function)
    return function


def ones():
    return torch.ones(2, device=DEVICE)


def captured(work):
    graph = getattr(RUNTIME, f"{DEVICE.type.upper()}Graph")()
    with RUNTIME.stream(RUNTIME.Stream()):
        graph.capture_begin()
        try:
            work()
        finally:
            graph.capture_end()
    return graph


@case
def a_capture_computes_nothing():
    x = ones()
    captured(lambda: x.mul_(2))
    return x.tolist()


@case
def a_replay_sees_new_values():
    x, y = ones(), ones()
    graph = captured(lambda: y.copy_((x + x).relu()))
    x.fill_(5)
    graph.replay()
    return y.tolist()


@case
def a_replay_keeps_the_old_address():
    x, y = ones(), ones()
    graph = captured(lambda: torch.add(x, x, out=y))
    old, x.data = x.data, ones() * 5
    graph.replay()
    del old
    return y.tolist()


@case
def a_replay_keeps_the_old_length():
    x, length = ones(), 1
    graph = captured(lambda: x[:length].add_(1))
    length = 2
    graph.replay()
    return x.tolist()


@case
def a_replay_keeps_the_old_scalar():
    x, scalar = ones(), torch.tensor(3.0)
    graph = captured(lambda: x.add_(scalar))
    scalar.fill_(100)
    graph.replay()
    return x.tolist()


@case
def a_graph_keeps_no_tensor_alive():
    y, inputs = ones(), [ones()]
    graph = captured(lambda: torch.add(inputs[0], inputs[0], out=y))
    inputs.clear()
    inputs.append(torch.full([2], 7.0, device=DEVICE))  # the allocator gives it the same address
    graph.replay()
    return y.tolist()


def replayed_twice_from_another_stream(joins):
    x, other = ones(), RUNTIME.Stream()

    def work():
        own = RUNTIME.current_stream()
        if joins:
            other.wait_stream(own)
        with RUNTIME.stream(other):
            x.add_(1)
        if joins:
            own.wait_stream(other)
        x.mul_(1)

    graph = captured(work)
    graph.replay()
    graph.replay()
    return x.tolist()


@case
def another_stream_is_not_recorded():
    return replayed_twice_from_another_stream(joins=False)


@case
def a_stream_that_waits_is_recorded():
    return replayed_twice_from_another_stream(joins=True)


@case
def a_pinned_copy_is_replayed():
    x, source = ones(), torch.zeros(2, pin_memory=True)
    graph = captured(lambda: x.copy_(source, non_blocking=True))
    source.fill_(5)
    graph.replay()
    return x.tolist()


@case
def a_copy_to_the_host_needs_its_wait():
    first, second = torch.zeros(2, pin_memory=True), torch.zeros(2, pin_memory=True)
    first.copy_(ones(), non_blocking=True)
    between = RUNTIME.current_stream().record_event()
    second.copy_(ones() * 2, non_blocking=True)
    seen = [first.tolist()]
    between.synchronize()
    seen += [first.tolist(), second.tolist()]
    RUNTIME.synchronize()
    return [*seen, second.tolist()]


@case
def a_replay_of_released_memory():
    inputs = [torch.ones(1 << 23, device=DEVICE)]
    graph = captured(lambda: inputs[0].add_(1))
    inputs.clear()
    RUNTIME.empty_cache()
    graph.replay()


@case
def a_pinned_source_changes_too_soon():
    source = torch.zeros(2, pin_memory=True)
    ones().copy_(source, non_blocking=True)
    source.fill_(5)
    RUNTIME.synchronize()


def a_wait_inside_a_capture():
    """torch_npu does not recover from it, so a vendor's module makes it a case after its others."""
    captured(lambda: RUNTIME.current_stream().synchronize())


def outcome_of(function):
    try:
        return function()
    except RuntimeError as error:
        return str(error)


def print_outcomes():
    """What each case returns or raises, as JSON."""
    print(json.dumps({function.__name__: outcome_of(function) for function in CASES}))
