import shutil

import pytest

from helpers import metrics_of
from onefold.recipes import quickstart


@pytest.mark.parametrize("seed", [*(pytest.param(seed, marks=pytest.mark.thorough) for seed in (1, 2)), 3])
def test_each_stage_of_the_offline_recipe_adds_accuracy_also_asynchronously(seed, tmp_path):
    before, after_sft, after_grpo = quickstart.run_tiny(tmp_path, seed)
    assert before < 0.05
    assert after_sft > before + 0.4
    assert after_grpo > after_sft + 0.15

    after_dpo, student, pairs_won = quickstart.run_other_methods(tmp_path, seed).values()
    assert after_dpo > after_sft + 0.15
    assert student > after_grpo - 0.1
    assert pairs_won > 0.9

    shutil.rmtree(tmp_path / "grpo")
    after_async = quickstart.run_tiny(tmp_path, seed, fully_async=True, nproc_per_node=2, max_staleness=2)[-1]
    assert max(step["rollout/staleness_max"] for step in metrics_of(tmp_path / "grpo")) > 0
    assert after_async > after_grpo - 0.03


def test_the_quickstart_says_when_it_goes_offline(monkeypatch, capsys):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr(quickstart, "SMOLLM2", "never/downloaded")
    assert not quickstart.smollm2_is_available()
    assert "Running the offline recipe instead" in capsys.readouterr().err


@pytest.mark.parametrize("seed", [*(pytest.param(seed, marks=pytest.mark.thorough) for seed in (1, 2)), 3])
def test_grpo_teaches_the_tiny_model_to_use_its_calculator(seed, tmp_path):
    before, after_sft, after_grpo = quickstart.run_calculator(tmp_path, seed, offline=True)
    assert max(before, after_sft) < 0.3
    assert after_grpo > 0.9
    steps = metrics_of(tmp_path / "grpo")
    assert steps[-1]["rollout/tool_calls"] > steps[0]["rollout/tool_calls"] + 0.3


@pytest.mark.parametrize("seed", [*(pytest.param(seed, marks=pytest.mark.thorough) for seed in (1, 2)), 3])
def test_the_tiny_model_learns_to_answer_from_the_picture(seed, tmp_path):
    before, after_sft, after_grpo = quickstart.run_shapes(tmp_path / "right", seed)
    assert before < 0.05
    assert after_sft > 0.4
    assert after_grpo > max(0.9, after_sft + 0.15)
    # One of four answers is right, and the standard error over 400 rows is 0.022.
    assert max(quickstart.run_shapes(tmp_path / "shuffled", seed, is_shuffled=True)) < 0.25 + 3 * 0.022
