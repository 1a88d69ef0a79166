import pytest

import quickstart


@pytest.mark.parametrize("seed", [1, 2, 3])
def test_each_stage_of_the_offline_recipe_adds_accuracy(seed, tmp_path):
    before, after_sft, after_grpo = quickstart.run_tiny(tmp_path, seed)
    assert before < 0.05
    assert after_sft > before + 0.4
    assert after_grpo > after_sft + 0.15


def test_the_quickstart_says_when_it_goes_offline(monkeypatch, capsys):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr(quickstart, "SMOLLM2", "never/downloaded")
    assert not quickstart.smollm2_is_available()
    assert "Running the offline recipe instead" in capsys.readouterr().err
