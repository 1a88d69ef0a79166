"""What a pasted job leaves out means what it means in its own stack."""

import shlex

import pytest
import torch
import transformers
import yaml

import onefold
from helpers import metrics_of, ragged_rows, write_rows
from onefold.host import Host

SWIFT_SFT = """
    --torch_dtype float32 --num_train_epochs 1 --per_device_train_batch_size 1 --per_device_eval_batch_size 1
    --learning_rate 1e-4 --lora_rank 8 --lora_alpha 32 --target_modules all-linear
    --gradient_accumulation_steps 16 --eval_steps 50 --save_steps 50 --save_total_limit 2
    --logging_steps 5 --max_length 2048 --warmup_ratio 0.05
    --dataloader_num_workers 4 --model_author swift --model_name swift-robot --dataset_num_proc 4
    --deepspeed zero2 --attn_impl flash_attn --save_only_model true --lr_scheduler_type cosine
"""
SLIMES = {
    "eps_clip_high": 0.1,
    "use_tis": False,
    "apply_chat_template": False,
    "kl_loss_coef": 0,
    "kl_loss_type": "k1",
    "shuffle": False,
    "n_samples_per_eval_prompt": 1,
    "input_key": "input",
    "max_staleness": 0,
    "lr_decay_style": "linear",
    "weight_decay": 0.01,
    "adam_beta2": 0.999,
}


@pytest.fixture
def config_of(model, tmp_path, reward_file):
    """Runs a job's first step."""
    rows = write_rows(tmp_path / "rows.jsonl", ragged_rows([5] * 20))
    prompts = write_rows(tmp_path / "prompts.jsonl", [{"input": "as written", "prompt": "another"}])
    usual = {
        "sft": f"--model {model} --dataset {rows}",
        "grpo": f"--prompt-data {prompts} --custom-rm-path {reward_file} --rollout-batch-size 1 "
        "--rollout-max-response-len 2 --eps-clip 0.1 --kl-loss-coef 0.5",
    }

    def run(command, arguments):
        folder = tmp_path / f"run-{len(list(tmp_path.glob('run-*')))}"
        line = f"{usual[command]} --output-dir {folder} --exit-interval 1 {arguments}"
        Host(results=[]).run([command, *shlex.split(line)])
        return yaml.safe_load((folder / "config.yaml").read_text())

    return run


def part_of(config, expected):
    return {name: config[name] for name in expected}


def test_slimes_job_has_slimes_defaults_and_ours_has_ours(config_of, model, tmp_path, capfd):
    pasted = f"--hf-checkpoint {model} --ref-load {model} --n-samples-per-prompt 2"
    assert part_of(config_of("grpo", pasted), SLIMES) == SLIMES
    (notice,) = [line for line in capfd.readouterr().err.splitlines() if "as in slime" in line]
    assert all(f"--{name.replace('_', '-')} " in notice for name in SLIMES)

    given = {"use_tis": True, "apply_chat_template": True, "kl_loss_coef": 0.5, "shuffle": True}
    switches = "--use-tis --apply-chat-template --use-kl-loss --rollout-shuffle"
    assert part_of(config_of("grpo", f"{pasted} {switches}"), SLIMES) == SLIMES | given
    ours = config_of("grpo", f"--model {model} --n_samples_per_prompt 2")
    assert all(ours[name] != value for name, value in SLIMES.items())
    again = config_of("grpo", f"--config {tmp_path}/run-2/config.yaml --use-fault-tolerance")
    assert part_of(again, SLIMES) == part_of(ours, SLIMES)
    assert config_of("grpo", f"{pasted} --rm-type f1")["rm_type"] == []
    with pytest.raises(onefold.RefusedError, match="--n-samples-per-prompt 1 leaves nothing"):
        config_of("grpo", f"--hf-checkpoint {model}")


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (
            SWIFT_SFT,
            {"train_type": "lora", "global_batch_size": 16, "hub": "modelscope", "no_save_optim": True},
        ),
        (
            "--per_device_train_batch_size 2 --gradient_accumulation_steps 2 --learning_rate 1e-4",
            {"train_type": "lora", "global_batch_size": 4, "lr": 1e-4, "num_train_epochs": 3, "hub": "none"},
        ),
        (
            "--tuner_type full --use_hf true --per_device_train_batch_size 5 --max_steps 7 --warmup_steps 2",
            {"train_type": "full", "global_batch_size": 20, "train_iters": 7, "lr_warmup_iters": 2},
        ),
        ("--use_hf true --lr 1e-5", {"train_type": "full", "hub": "huggingface", "num_train_epochs": 1}),
        ("--lr 1e-5 --save_steps 5", {"train_type": "full", "hub": "auto", "num_train_epochs": 1}),
        ("--lr 1e-5 --warmup_steps 2", {"train_type": "full", "hub": "auto", "num_train_epochs": 1}),
    ],
    ids=["the usual line", "transformers' names", "no accumulation", "megatron sft", "our own", "one name"],
)
def test_ms_swifts_job_has_its_defaults(config_of, arguments, expected):
    assert part_of(config_of("sft", arguments), expected) == expected


def test_the_batch_of_transformers_counts_the_replicas(model):
    job = {
        "model": model,
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": 3,
        "nproc_per_node": 4,
    }
    for tensor, batch in [(1, 24), (2, 12)]:
        with pytest.raises(onefold.RefusedError, match=f"makes it {batch};"):
            onefold.plan("sft", **job, tensor_model_parallel_size=tensor, global_batch_size=5)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--dataset_num_proc 4", "pass --tuner_type lora or --tuner_type full"),
        ("--learning_rate 1e-4 --dataset some/rows", "pass --hub huggingface or --hub modelscope"),
        ("--deepspeed ds.json", "--deepspeed ds.json would change the job"),
        ("--truncation_strategy left", "dropped or, with --truncate, cut"),
        ("--optim adafactor", "the optimizer is AdamW"),
        ("--lr_scheduler_type polynomial", "polynomial is not allowed"),
        ("--neftune_noise_alpha 5", "--neftune-noise-alpha 5 would change the job"),
        ("--quant_bits 4", "no option --quant-bits"),
    ],
)
def test_what_would_change_the_result_is_refused_or_asked_for(config_of, arguments, message):
    with pytest.raises(onefold.RefusedError, match=message):
        config_of("sft", arguments)


@pytest.mark.parametrize("option", ["--ref-load {0}", "--load {0} --save {0}"])
def test_a_megatron_checkpoint_is_refused_with_both_ways_on(config_of, model, tmp_path, option):
    (tmp_path / "torch_dist").mkdir()
    (tmp_path / "torch_dist/latest_checkpointed_iteration.txt").write_text("release")
    with pytest.raises(onefold.RefusedError, match=r"Megatron checkpoint.*convert it.*or drop"):
        config_of("grpo", f"--hf-checkpoint {model} {option.format(tmp_path / 'torch_dist')}")


@pytest.mark.parametrize("name", ["linear", "cosine", "constant"])
def test_a_rate_decays_as_in_transformers(model, dataset, tmp_path, name):
    job = {"learning_rate": 0.01, "lr_scheduler_type": name, "max_steps": 7, "warmup_steps": 2}
    onefold.sft(model=model, dataset=dataset, output_dir=tmp_path / "run", **job)
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=0.01)
    (share,) = transformers.get_scheduler(name, optimizer, 2, 7).lr_lambdas
    rates = [step["train/lr"] for step in metrics_of(tmp_path / "run")]
    assert rates == pytest.approx([0.01 * share(step) for step in (1, 2, 2, 3, 4, 5, 6)])
