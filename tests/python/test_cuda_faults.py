"""Faults that are planted in the CUDA stand-in's kernels and graphs."""

import json
import re

import pytest

import onefold
from helpers import read_rows
from jobs_on_devices import ASYNC, MOE, events_of, kernels_of, run_on


@pytest.fixture
def own_cache(tmp_path):
    """Or other tests would find these verdicts."""
    return {"ONEFOLD_CACHE": tmp_path / "cache"}


@pytest.fixture
def sampling(model_of, prompts):
    return {"model": model_of(MOE), "prompt_data": prompts, "dtype": "float32", "rollout_max_response_len": 5}


def warnings_of(report):
    """By op."""
    return dict(re.findall(r"^warning: the fused kernel for (.+?) \(.*?\) (.*)", report, re.MULTILINE))


def test_a_fault_turns_off_only_its_kernel_and_the_verdict_is_kept(cuda, sampling, own_cache, tmp_path):
    faults = ["crash:AddNorm", "wrong:StoreKeys", "overrun:GatedNorm", "replay"]
    options = sampling | {"output": tmp_path / "samples"}
    report = run_on(cuda, "generate", options, faults=faults, variables=own_cache).stderr
    warnings = warnings_of(report)
    assert warnings.keys() == {"residual norm", "KV store", "gated norm", "graphs"}
    assert "SIGSEGV" in warnings["residual norm"]
    assert "is wrong by" in warnings["KV store"]
    assert "outside" in warnings["gated norm"]
    assert not events_of(cuda, "graph")
    assert {"onefold_DeltaStep_fp32", "onefold_Draw_fp32"} <= {
        event.name for event in events_of(cuda, "kernel")
    }
    for ours, theirs in zip(read_rows(tmp_path / "samples"), onefold.generate(**sampling), strict=True):
        assert ours["response_ids"] == theirs["response_ids"]
        assert ours["logprobs"] == pytest.approx(theirs["logprobs"], abs=1e-4)

    again = run_on(cuda, "generate", options, variables=own_cache).stderr
    assert warnings_of(again) == warnings
    assert kernels_of(again) == kernels_of(report)
    assert len(list(cuda.last_run.glob("trace.*"))) == 1, "a child tried the kernels again"


def test_a_hang_ends_at_the_deadline(cuda, model, dataset, own_cache):
    variables = own_cache | {"ONEFOLD_QUALIFY_SECONDS": 8}
    options = {"model": model, "dataset": dataset}
    report = run_on(cuda, "score", options, faults=["hang:Rotary"], variables=variables).stderr
    assert warnings_of(report).keys() == {"rotary"}
    assert "gave no result in 8 s" in warnings_of(report)["rotary"]


@pytest.mark.thorough
def test_doctor_shows_why(cuda, model, own_cache):
    faults = ["overrun:AddNorm", "capture"]
    result = run_on(cuda, "doctor", {"model": model, "json": True}, 1, faults=faults, variables=own_cache)
    failed = {
        check["name"]: check["outcome"] for check in json.loads(result.stdout)["checks"] if not check["ok"]
    }
    assert failed.keys() == {"residual norm (own)", "graphs (CUDA graph)"}
    assert "outside" in failed["residual norm (own)"]
    assert "could not be captured" in failed["graphs (CUDA graph)"]


def test_the_publication_probe_sees_a_fault_that_only_decoding_has(cuda, grpo_options):
    """The kernel goes wrong after it has been qualified, as one might at other shapes."""
    options = grpo_options | {"dtype": "float32", "rollout_max_response_len": 2}
    shared = ("model", "prompt_data", "dtype", "rollout_max_response_len")
    run_on(cuda, "generate", {name: options[name] for name in shared})
    result = run_on(cuda, "grpo", options | ASYNC, 1, cards=2, faults=["wrong:MergeSplits"])
    assert "warning: the fused kernel" not in result.stderr
    assert "an engine's decode steps and the trainer differ" in result.stderr
