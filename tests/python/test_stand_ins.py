"""The stand-ins are as strict as a card where a graph, a pinned copy or a collective is misused."""

import functools
import json
import re
import sys

import pytest

from stand_ins.ascend.stand_in import AscendStandIn
from stand_ins.cuda.stand_in import CudaStandIn

STAND_INS = {"cuda": CudaStandIn, "ascend": AscendStandIn}


@pytest.fixture(scope="module")
def outcomes_on(tmp_path_factory):
    @functools.cache
    def outcomes_on(vendor):
        """What each case of the vendor's graph_cases.py returns, or else the error that it raises."""
        if reason := STAND_INS[vendor].why_unavailable():
            pytest.skip(reason)
        stand_in = STAND_INS[vendor](tmp_path_factory.mktemp(vendor))
        result = stand_in.python("-m", f"stand_ins.{vendor}.graph_cases", cards=2, trace=True)
        return json.loads(result.stdout) | {"reasons": result.stderr, "trace": stand_in.traces()[0]}

    return outcomes_on


@pytest.fixture(params=STAND_INS)
def outcomes(request, outcomes_on):
    return outcomes_on(request.param)


@pytest.mark.parametrize(
    ("case", "expected"),
    [
        ("a_capture_computes_nothing", [1, 1]),
        ("a_replay_sees_new_values", [10, 10]),
        ("a_replay_keeps_the_old_address", [2, 2]),
        ("a_replay_keeps_the_old_length", [2, 1]),
        ("a_replay_keeps_the_old_scalar", [4, 4]),
        ("a_graph_keeps_no_tensor_alive", [14, 14]),
        ("another_stream_is_not_recorded", [2, 2]),
        ("a_stream_that_waits_is_recorded", [3, 3]),
        ("a_pinned_copy_is_replayed", [5, 5]),
        ("a_copy_to_the_host_needs_its_wait", [[0, 0], [1, 1], [0, 0], [2, 2]]),
    ],
)
def test_values(outcomes, case, expected):
    assert outcomes[case] == expected


@pytest.mark.parametrize(
    ("case", "reason"),
    [
        ("a_replay_of_released_memory", "that device memory was freed"),
        ("a_pinned_source_changes_too_soon", "pinned memory was changed"),
        ("a_wait_inside_a_capture", "a wait for a stream inside a capture"),
        ("a_pageable_copy_inside_a_capture", "a copy of unpinned memory inside a capture"),
    ],
)
def test_errors(outcomes, case, reason):
    assert re.search("CUDA error|NPU function error", outcomes[case])
    assert reason in outcomes["reasons"]


def test_the_trace_says_which_copies_are_pinned(outcomes):
    copies = {(event.name, event.detail) for event in outcomes["trace"] if event.kind == "copy"}
    assert {(way, kind) for way in ("to_device", "to_host") for kind in ("pinned", "pageable")} <= copies


@pytest.mark.parametrize(
    ("case", "expected"),
    [
        ("an_update_reaches_the_replay_before_it", [2, 4, 0]),
        ("a_copy_waits_behind_a_replay_for_its_update", [False, 3]),
        ("an_update_may_follow_the_last_replay_on_its_stream", 4),
        ("new_memory_holds_nan", [True, True]),
        ("a_host_read_of_device_memory", "Bad address"),
    ],
)
def test_values_on_the_npu(outcomes_on, case, expected):
    assert outcomes_on("ascend")[case] == expected


def test_errors_on_the_npu(outcomes_on):
    outcomes = outcomes_on("ascend")
    assert "this wait would never end" in outcomes["a_replay_with_no_update"]
    assert "an update might reach the graph's last replay" in outcomes["an_update_overtakes_the_last_replay"]
    for words, error in outcomes["refusals"].items():
        assert words in error


def test_the_trace_shows_what_leaves_the_ai_cores(outcomes_on):
    events = [event for event in outcomes_on("ascend")["trace"] if event.kind == "fallback"]
    assert [(event.name, event.detail.split()[0]) for event in events] == [
        ("ai_cpu", "aclnnSort"),
        ("ai_cpu", "aclnnScatterAdd"),
        ("ai_cpu", "aclnnCumsum"),
        ("host", "aten.logcumsumexp.default"),
    ]


def test_the_rules_of_hccl(tmp_path, start):
    environment = AscendStandIn(tmp_path).environment(cards=2)
    command = [sys.executable, "-m", "stand_ins.ascend.hccl_cases"]
    ranks = [start(command, env=environment | {"RANK": str(rank)}) for rank in range(2)]
    first, second = (json.loads(rank.communicate(timeout=120)[0]) for rank in ranks)
    for outcomes in (first, second):
        assert outcomes["a_sum_in_a_graph"] == [[1, 1], [2, 2], [4, 4]]
        assert "Unsupported data type" in outcomes["a_sum_of_float64"]
        assert "no peer came to take a message" in outcomes["both_send_first"]
    assert "no peer came to connect within HCCL_CONNECT_TIMEOUT" in first["a_rank_never_comes"]
