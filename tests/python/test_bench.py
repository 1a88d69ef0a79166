import pytest

import onefold
from jobs_on_devices import events_of, run_on


@pytest.mark.parametrize("ranks", [1, 2])
def test_bench_counts_the_tokens_of_its_workloads(model, ranks):
    result = onefold.bench(
        model=model / "config.json",
        nproc_per_node=ranks,
        repeats=1,
        global_batch_size=4,
        seq_length=33,
        rollout_batch_size=2,
        rollout_max_prompt_len=9,
        n_samples_per_prompt=3,
        rollout_max_response_len=5,
    )
    assert result["ranks"] == ranks
    for name, tokens in [("training", 4 * 33), ("sampling", 2 * 3 * 5)]:
        assert result[name]["tokens_per_s"] * result[name]["seconds"] == pytest.approx(tokens)
        assert result[name]["share_of_ceiling"] > 0


@pytest.mark.thorough
def test_bench_on_the_npu(model, npu):
    options = {"model": model, "repeats": 1, "global_batch_size": 2, "seq_length": 16, "only": "training"}
    assert "(2 x 16 tokens, all weights)" in run_on(npu, "bench", options).stdout
    assert "npu.npu_fusion_attention.default" in {event.name for event in events_of(npu, "op")}
