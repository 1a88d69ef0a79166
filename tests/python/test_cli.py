"""The command line: options, refusals and what is printed."""

import json
import os
import pty
import re
import subprocess
import sys
import termios
from pathlib import Path

import pytest
import torch
import yaml
from safetensors.torch import save_file

import onefold
from helpers import as_arguments, edit_json, final_bytes, read_rows, run_cli, weights_of


def test_flags_override_a_config_and_the_saved_config_reruns_the_run(model, dataset, tmp_path):
    (tmp_path / "in.yaml").write_text(
        "lr: 1e-3\nglobal_batch_size: 5\nshuffle: true\ntarget-modules: [q_proj]\ntrain-type: lora\n"
    )
    flags = [
        "--global_batch_size=2",
        "--shuffle",
        "false",
        "--target_modules",
        "k_proj",
        "v_proj",
        "--profile-steps",
        2,
        "--merge-lora",
    ]
    result = run_cli(
        "sft", "--model", model, *flags, "--dataset", f"{dataset.name}#4", "--config", "in.yaml", cwd=tmp_path
    )
    assert result.returncode == 0, result.stderr
    for expected in ["device   cpu", "memory   at most", "step 2/2, loss", "tokens/s"]:
        assert expected in result.stderr
    assert "\r" not in result.stderr
    assert result.stdout.startswith("wrote runs/sft/final")

    run = tmp_path / "runs/sft"
    saved = yaml.safe_load((run / "config.yaml").read_text())
    assert (
        saved.items()
        >= {
            "lr": 1e-3,
            "global_batch_size": 2,
            "shuffle": False,
            "target_modules": ["k_proj", "v_proj"],
        }.items()
    )
    assert read_rows(run / "metrics.jsonl")[0].keys() >= {
        "perf/step_time",
        "perf/tokens_per_s",
        "perf/flops",
        "perf/mfu",
        "perf/peak_memory",
    }
    assert "kernels" in (run / "logs/rank-0.log").read_text()
    assert "aten::" in (run / "profile/step-000002.json").read_text()
    assert b"train/loss" in next((run / "tensorboard").iterdir()).read_bytes()

    # Earlier runs saved this option too.
    with (run / "config.yaml").open("a") as config:
        config.write("experimental_kernels: false\n")
    onefold.sft(config=run / "config.yaml", output_dir=tmp_path / "again")
    assert final_bytes(tmp_path / "again") == final_bytes(run)


def test_grpos_saved_config_reruns_it(grpo_options, prompts, tmp_path):
    onefold.grpo(**grpo_options, eval_prompt_data=prompts, lr=1e-3)
    onefold.grpo(config=grpo_options["output_dir"] / "config.yaml", output_dir=tmp_path / "again")
    assert final_bytes(tmp_path / "again") == final_bytes(grpo_options["output_dir"])


def test_a_terminal_gets_a_bar(model, dataset, tmp_path):
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (24, 100))
    subprocess.run(
        as_arguments("sft", model=model, dataset=dataset, output_dir=tmp_path / "run"),
        stderr=theirs,
        check=True,
        timeout=300,
    )
    os.close(theirs)
    assert re.search(
        r"(?s)step 1/1, loss \d.*tokens/s.*step 1/1 \|.+\| 00:00 left", os.read(ours, 65536).decode()
    )
    os.close(ours)


def test_results_alone_go_to_standard_output(model, prompts, tmp_path):
    common = [
        "generate",
        "--model",
        model,
        "--prompt-data",
        prompts,
        "--rm-type",
        "math",
        "--rollout-max-response-len",
        3,
        "--n-samples-per-prompt",
        2,
    ]
    printed = [json.loads(line) for line in run_cli(*common).stdout.split("\n")[:-1]]
    assert (
        run_cli(*common, "--output", tmp_path / "new/out.jsonl").stdout
        == "mean reward 0.0000 (100% of 14 scored), pass@1 0.0000, pass@2 0.0000; "
        "95% interval 0.0000 to 0.3543\n"
    )
    assert read_rows(tmp_path / "new/out.jsonl") == printed


def test_a_refusal_is_one_line_and_status_two():
    result = run_cli("sft", "--learning", "1")
    assert (result.returncode, result.stdout) == (2, "")
    assert re.fullmatch(r"error: .*--learning.*\n", result.stderr)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"lora_rnak": 8}, "no option --lora-rnak; the nearest is --lora-rank"),
        ({"lr": "fast"}, "--lr fast is not allowed; give a number"),
        ({"lr": "nan"}, "--lr nan"),
        ({"global_batch_size": 0}, "--global-batch-size 0 .* at least 1"),
        ({"global_batch_size": 5}, "does not divide a round's 12 samples"),
        ({"lr_decay_style": "step"}, "use one of constant, linear, cosine"),
        ({"use_tis": "maybe"}, "true or false"),
        ({"min_lr": 1}, "above --lr"),
        ({"n_samples_per_prompt": 1}, "2 or more"),
        ({"rollout_temperature": 0}, "above 0"),
        ({"model": None}, "--model is required"),
        ({"model": "/no/such/folder"}, "does not exist"),
        ({"prompt_data": "absent.jsonl"}, "absent.jsonl does not exist"),
        ({"input_key": "question"}, 'line 1: the row has no "question"'),
        ({"label_key": "answer"}, 'line 1: the row has no "answer"'),
        ({"custom_rm_path": None}, "needs a reward"),
        ({"reward_weights": [1, 2]}, "2 weights for 1 reward"),
        ({"device": "cuda"}, "no CUDA device"),
        ({"tensor_model_parallel_size": 2}, "needs a multiple of 2 ranks, and training has 1"),
        ({"train_type": "lora", "target_modules": "lm_head"}, "lm_head names no module"),
        ({"keep_best": "eval/loss"}, "no metric of this run"),
        ({"kv_pool_tokens": 20}, "cannot hold the longest sequence"),
        ({"eval_prompt_data": ["typo.jsonl", "other.jsonl"]}, "typo.jsonl does not exist"),
        ({"config": "absent.yaml"}, "cannot read --config absent.yaml"),
    ],
)
def test_a_wrong_option_is_refused_before_anything_is_written(grpo_options, change, message):
    with pytest.raises(onefold.RefusedError, match=message):
        onefold.grpo(**grpo_options | change)
    assert not grpo_options["output_dir"].exists()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "gpt2"}, 'config.json: the model_type "gpt2"'),
        ({"rope_parameters": {"rope_type": "longrope"}}, '"longrope" is not supported'),
        ({"rope_parameters": {"rope_type": "yarn"}}, 'has no "factor"'),
        ({"rope_parameters": {"llama_4_scaling_beta": 0.1}}, "llama_4_scaling_beta"),
        ({"attn_logit_softcapping": 30.0}, "attn_logit_softcapping"),
        ({"rope_parameters": {"rope_theta": -1}}, '"rope_theta" and any "factor" must be positive'),
        ({"num_hidden_layers": 10**7}, "the limit is 4096"),
        ({"layer_types": ["full_attention", "sliding_attention"]}, "sliding_attention. for layer 1"),
        ({"hidden_size": "big"}, '"hidden_size" is "big"'),
        ({"num_key_value_heads": 4}, "must divide the 6 attention heads"),
        (
            {"intermediate_size": 90},
            r"gate_proj.weight is float32 \[88, 48\], but the model needs .*\[90, 48\]",
        ),
        ({"num_hidden_layers": 3}, "has no tensor model.layers.2"),
        ({"num_hidden_layers": 1}, "holds model.layers.1"),
        ({"tie_word_embeddings": True}, "lm_head.weight differs"),
        ({"intermediate_size": 10**10}, "the weights need"),
    ],
)
def test_a_wrong_model_is_refused(own_model, dataset, change, message):
    edit_json(own_model / "config.json", **change)
    with pytest.raises(onefold.RefusedError, match=message):
        onefold.score(model=own_model, dataset=dataset)


def test_the_older_spelling_of_a_config(model_of, dataset, tmp_path):
    config = json.loads((model_of("llama") / "config.json").read_text())
    rope = config.pop("rope_parameters")
    del config["head_dim"]
    (tmp_path / "old.json").write_text(
        json.dumps(config | {"rope_theta": rope.pop("rope_theta"), "rope_scaling": rope})
    )
    old, new = (
        onefold.score(model=path, random_init=True, dataset=dataset)
        for path in (tmp_path / "old.json", model_of("llama"))
    )
    assert old == new


def test_an_adapter_that_would_be_misread_is_refused(model, dataset, tmp_path):
    adapter = Path(
        onefold.sft(model=model, dataset=dataset, output_dir=tmp_path / "run", train_type="lora")["final"]
    )
    with pytest.raises(onefold.RefusedError, match="pass it as --adapter"):
        onefold.score(model=adapter, dataset=dataset)
    save_file(
        weights_of(adapter) | {"base_model.model.lm_head.lora_A.weight": torch.ones(8, 48)},
        adapter / "adapter_model.safetensors",
    )
    with pytest.raises(onefold.RefusedError, match=r"lm_head\.lora_A"):
        onefold.score(model=model, adapter=adapter, dataset=dataset)
    edit_json(adapter / "adapter_config.json", use_dora=True)
    with pytest.raises(onefold.RefusedError, match="use_dora"):
        onefold.score(model=model, adapter=adapter, dataset=dataset)


def test_no_command_overwrites_its_input(model, dataset, tmp_path):
    with pytest.raises(onefold.RefusedError, match="also the input"):
        onefold.score(model=model, dataset=dataset, output=dataset)
    onefold.sft(model=model, dataset=dataset, output_dir=tmp_path / "run")
    with pytest.raises(onefold.RefusedError, match="not empty"):
        onefold.export(load=tmp_path / "run", output_dir=tmp_path)


def test_the_product_imports_none_of_its_oracles(model, prompts):
    program = (
        "import sys, onefold;"
        f"onefold.generate(model='{model}', prompt_data='{prompts}', rollout_max_response_len=2);"
        "sys.exit(any(name in sys.modules for name in ('transformers', 'peft', 'trl')))"
    )
    assert subprocess.run([sys.executable, "-c", program], timeout=300).returncode == 0
