"""Start-up, qualification and `doctor`, on the Ascend stand-in with planted faults."""

import json
import re

import pytest

import onefold
from helpers import as_arguments, assert_same_training, read_rows, run_cli
from jobs_on_devices import MOE, events_of, kernels_of, run_on
from processes import outcome
from stand_ins.ascend.stand_in import AscendStandIn

FP32 = ["fp32_inputs"]


@pytest.fixture
def sft(model, dataset, tmp_path):
    return {"model": model, "dataset": dataset, "output_dir": tmp_path / "run", "dtype": "float32"}


@pytest.fixture
def generate(npu, model, prompts, tmp_path):
    """Samples on the NPU, holds the answers to the CPU's, and returns what it printed."""
    options = {"model": model, "prompt_data": prompts, "dtype": "float32", "rollout_max_response_len": 6}
    expected = onefold.generate(**options)

    def run(changes=None, **settings):
        output = tmp_path / "answers.jsonl"
        output.unlink(missing_ok=True)
        result = run_on(
            npu, "generate", options | (changes or {}) | {"output": output}, allows=FP32, **settings
        )
        for ours, theirs in zip(read_rows(output), expected, strict=True):
            assert ours["response_ids"] == theirs["response_ids"]
            assert ours["logprobs"] == pytest.approx(theirs["logprobs"], abs=1e-4)
        return result.stderr

    return run


def assert_turned_off(report, expected):
    """These kernels and no others, each for a reason with those words."""
    reasons = dict(re.findall(r"^warning: the fused kernel for (.*?\)) (.*)", report, re.MULTILINE))
    assert reasons.keys() == expected.keys(), report
    for kernel, words in expected.items():
        assert words in reasons[kernel]


def test_a_kernel_that_is_wrong_or_missing_or_hangs_gives_way_to_its_reference(npu, sft, tmp_path):
    faults = ["mask_ends_at_512", "norm_has_no_weight_gradient", "missing:npu_swiglu", "hang:_fused_adamw_"]
    report = run_on(npu, "sft", sft, faults=faults, variables={"ONEFOLD_QUALIFY_SECONDS": 8}).stderr
    expected = {
        "attention (npu_fusion_attention)": "is wrong by",
        "RMSNorm (npu_rms_norm)": "is wrong by",
        "SwiGLU (npu_swiglu)": "the kernel of npu_swiglu is not in libopapi.so",
        "AdamW (fused)": "gave no result in 8 s",
    }
    assert_turned_off(report, expected)
    assert kernels_of(report).items() >= {("attention", "reference"), ("rotary", "npu_rotary_mul")}
    onefold.sft(**sft | {"output_dir": tmp_path / "cpu"})
    assert_same_training(tmp_path / "run", tmp_path / "cpu")


def test_a_crash_an_overrun_and_stale_lengths_are_caught_once(npu, generate):
    faults = ["crash:npu_add_rms_norm", "overrun:npu_scatter_nd_update_", "update"]
    expected = {
        "KV store (npu_scatter_nd_update_)": "outside",
        "residual norm (npu_add_rms_norm)": "SIGSEGV",
        "graphs (ACL graph)": "is wrong by",
    }
    first, second = generate(faults=faults), generate(faults=faults)
    for report in (first, second):
        assert_turned_off(report, expected)
        assert kernels_of(report).items() >= {
            ("graphs", "none"),
            ("decode", "npu_fused_infer_attention_score"),
        }
    assert "trying " in first
    assert "trying " not in second
    assert events_of(npu, "graph") == []


def test_all_kernels_can_be_turned_off_untried(npu, generate):
    report = generate({"disable_kernels": "all"}, faults=["crash:npu_fusion_attention"])
    assert_turned_off(report, {})
    assert "trying " not in report
    assert not any("npu_" in kernel for kernel in kernels_of(report).values())


def test_require_fused_kernels_makes_a_fault_an_error(npu, model_of, grpo_options):
    grpo_options |= {"model": model_of(MOE), "require_fused_kernels": True}
    error = run_on(npu, "grpo", grpo_options, 2, faults=["scale_is_1", "decode_reads_on_after_512"]).stderr
    assert "attention (npu_fusion_attention) is wrong" in error
    assert "decode (npu_fused_infer_attention_score) is wrong" in error
    assert not grpo_options["output_dir"].exists()


def test_doctor_finds_nothing_wrong_with_two_sound_cards(npu):
    settings = {"cards": 2, "mib": 65536, "allows": ["fp32_states"]}
    report = json.loads(run_on(npu, "doctor", {"json": True}, **settings).stdout)
    assert report["ok"]
    assert {"torch", "torch_npu", "CANN", "driver"} <= report["versions"].keys()
    assert [(device["rank"], device["memory"]) for device in report["devices"]] == [
        (0, 64 << 30),
        (1, 64 << 30),
    ]
    names = {check["name"] for check in report["checks"]}
    assert names >= {
        "all-to-all, bfloat16",
        "send and receive, float32",
        "gradient norm",
        "sampled log-probs",
        "delta step (npu_recurrent_gated_delta_rule)",
        "graphs (ACL graph)",
    }
    assert len({name for name in names if "(npu_" in name}) == 16


@pytest.mark.thorough
def test_doctor_names_each_fault(npu, model):
    faults = ["version:2.7.1", "scale_is_1", "missing:npu_top_k_top_p_sample", "capture"]
    report = run_on(npu, "doctor", {"model": model}, status=1, faults=faults).stdout
    problems = [line for line in report.splitlines() if line.startswith("problem:")]
    expected = [
        "torch_npu 2.7.1 is not for torch",
        "npu_fusion_attention) is wrong",
        "npu_top_k_top_p_sample is not in libopapi.so",
        "could not be captured",
    ]
    for line, text in zip(problems, expected, strict=True):
        assert text in line


def test_doctor_on_the_cpu(model):
    result = run_cli("doctor", "--model", model)
    assert result.returncode == 0, result.stdout
    assert result.stdout.endswith("no problem found\n")


def test_an_absent_device_is_refused_with_what_was_found(npu, sft):
    """Each of these would otherwise wait for ever, or run on the CPU unnoticed."""
    error = run_on(npu, "sft", sft | {"device": "cuda"}, 2).stderr
    assert "--device cuda: torch sees no CUDA device, only 1 NPU" in error
    hidden = {"ASCEND_RT_VISIBLE_DEVICES": "2"}
    error = run_on(npu, "sft", sft | {"nproc_per_node": 2}, 2, variables=hidden, cards=4).stderr
    assert "torch sees 1; lower --nproc-per-node, or check ASCEND_RT_VISIBLE_DEVICES=2" in error
    report = run_on(npu, "sft", sft, variables={"LD_LIBRARY_PATH": None}).stderr
    assert "warning: running on the CPU, since torch_npu does not load (libhccl.so" in report
    with pytest.raises(onefold.RefusedError, match="--device npu: torch sees no NPU, only the CPU"):
        onefold.sft(**sft, device="npu", resume=True)


def test_two_jobs_share_cards_and_a_late_rank_misses_no_hccl_deadline(npu, sft, start, tmp_path):
    def start_job(name, faults=(), **variables):
        stand_in = AscendStandIn(tmp_path / f"{name}-cards")
        variables |= {"ASCEND_RT_VISIBLE_DEVICES": "1,3"}
        environment = stand_in.environment(
            cards=4, allows=FP32, faults=faults, trace="calls", variables=variables
        )
        return stand_in, start(as_arguments("sft", **sft | {"output_dir": tmp_path / name}), env=environment)

    jobs = {"1": start_job("late", ["late:npu_rms_norm"], HCCL_CONNECT_TIMEOUT=1), "7200": start_job("usual")}
    for seconds, (stand_in, job) in jobs.items():
        assert outcome(job) == (0, [])
        opened = events_of(stand_in, "open")
        assert [event.bytes for event in opened] == [1, 3]
        for event in opened:
            assert {f"HCCL_CONNECT_TIMEOUT={seconds}", "HCCL_NPU_SOCKET_PORT_RANGE=auto"} <= {
                *event.detail.split()
            }
            assert "HCCL_SOCKET_IFNAME" not in event.detail
