"""The jobs that users bring: as our recipes, and as the arguments of ms-swift, Relax and slime."""

import re
import shlex
import sys
from pathlib import Path
from unittest.mock import Mock

import pytest
import yaml

import onefold
from helpers import metrics_of, write_rows
from onefold.host import Host
from shapes import SHAPES, config_file

RECIPES = sorted((Path(__file__).resolve().parents[2] / "recipes/jobs").glob("*.yaml"))

SWIFT_LORA = """
    --model Qwen/Qwen2.5-7B-Instruct --load_safetensors true --save_safetensors true
    --dataset 'a.json#500' 'b.json#500' 'self-cognition.json#500' --model_author me --model_name my-robot
    --train_type lora --lora_rank 8 --lora_alpha 32 --target_modules all-linear
    --tensor_model_parallel_size 2 --sequence_parallel true --micro_batch_size 1 --global_batch_size 2
    --recompute_granularity full --recompute_method uniform --recompute_num_layers 1 --finetune true
    --cross_entropy_loss_fusion true --no_gradient_accumulation_fusion true --no_masked_softmax_fusion true
    --lr 1e-4 --lr_warmup_fraction 0.05 --min_lr 1e-5 --max_epochs 1 --save out --save_interval 100
    --max_length 2048 --system 'Be helpful.' --num_workers 4 --dataset_num_proc 4
    --no_save_optim true --no_save_rng true
"""
SWIFT_FULL = f"""{SWIFT_LORA}
    --model Qwen/Qwen3-4B --tuner_type full --use_hf true --load_from_cache_file true
    --split_dataset_ratio 0.01 --pipeline_model_parallel_size 2 --global_batch_size 4 --packing true
    --max_length 8192 --attention_backend flash --lr 1e-5 --min_lr 1e-6 --num_train_epochs 5 --output_dir out
    --save_steps 500 --eval_steps 500 --save_total_limit 2 --dataloader_num_workers 4
"""
RELAX = """
    --hf-checkpoint Qwen/Qwen3.5-35B-A3B --megatron-to-hf-mode bridge --save out --load out --save-interval 50
    --max-actor-ckpt-to-keep 1 --use-health-check --use-fault-tolerance --distributed-timeout-minutes 60
    --prompt-data dapo-math-17k.jsonl --input-key prompt --label-key label --apply-chat-template
    --rollout-shuffle --rm-type dapo --reward-key score --num-rollout 1000 --rollout-batch-size 32
    --n-samples-per-prompt 8 --global-batch-size 256 --rollout-max-response-len 8192 --rollout-temperature 1
    --advantage-estimator grpo --eps-clip 0.2 --eps-clip-high 0.28 --kl-loss-coef 0
    --kl-loss-type low_var_kl --entropy-coef 0 --use-tis
    --optimizer adam --lr 1e-6 --lr-decay-style constant --weight-decay 0.1 --adam-beta1 0.9 --adam-beta2 0.98
    --optimizer-cpu-offload --overlap-cpu-optimizer-d2h-h2d --use-precision-aware-optimizer
    --use-distributed-optimizer --moe-router-load-balancing-type none --moe-aux-loss-coeff 0
    --tensor-model-parallel-size 4 --sequence-parallel --pipeline-model-parallel-size 1
    --context-parallel-size 1 --expert-model-parallel-size 8 --expert-tensor-parallel-size 1
    --recompute-granularity full --recompute-method uniform --recompute-num-layers 1
    --qkv-format bshd --micro-batch-size 1 --max-tokens-per-gpu 10240
    --attention-dropout 0 --hidden-dropout 0 --accumulate-allreduce-grads-in-fp32 --attention-softmax-in-fp32
    --attention-backend flash --use-flash-attn --no-rope-fusion --no-gradient-accumulation-fusion
    --eval-interval 20 --eval-prompt-data aime aime-2024.jsonl --n-samples-per-eval-prompt 8
    --eval-max-response-len 8192 --skip-eval-before-train --log-passrate
    --rollout-num-gpus-per-engine 4 --sglang-mem-fraction-static 0.7 --sglang-max-running-requests 256
    --sglang-cuda-graph-bs 32 64 128 192 256 --sglang-device npu --sglang-attention-backend ascend
    --sglang-disable-radix-cache --sglang-chunked-prefill-size 8192 --sglang-enable-dp-attention
"""
RELAX_ASYNC = f"""{RELAX} --resource '{{"actor":[1,8],"rollout":[1,8],"advantages":[1,0]}}'
    --fully-async --max-staleness 2 --num-iters-per-train-update 32 --num-data-storage-units 1
"""
COLOCATED = f"""{RELAX} --colocate --ref-load converted --use-kl-loss --balance-data --use-dynamic-batch-size
    --eval-top-p 0.7 --use-tensorboard --rm-type math --rollout-num-gpus-per-engine 8
"""
APART = f"""{RELAX} --vllm-gpu-memory-utilization 0.7 --vllm-max-model-len 10240 --rm-type deepscaler
    --actor-num-nodes 1
"""
DENSE = "--expert-model-parallel-size 1 --hf-checkpoint"


@pytest.fixture(autouse=True)
def published_models(tmp_path, monkeypatch):
    """Their ids are folders here, so that no hub is asked."""
    monkeypatch.chdir(tmp_path)
    for name, config in SHAPES.items():
        config_file(tmp_path / "Qwen" / name, config)


def run(command_line):
    results = []
    Host(results=results).run(shlex.split(command_line))
    return results[-1]


@pytest.mark.parametrize("recipe", RECIPES, ids=lambda path: path.stem)
def test_each_recipe_fits_the_devices_that_it_names(recipe):
    count, gigabytes = re.match(r"# (\d+) devices? of (\d+) GB", recipe.read_text()).groups()
    job = recipe.name.removeprefix("lora-").split("-")[0]
    for device, resource in (("npu", "NPU"), ("cuda", "GPU")):
        plan = onefold.plan(job, config=recipe, device=device, device_memory=f"{gigabytes}GB")
        assert plan["fits"]
        assert plan["ray_resources"] == {resource: int(count)}


@pytest.mark.parametrize(
    ("job", "arguments", "roles", "npus"),
    [
        ("sft", f"{SWIFT_LORA} --nproc_per_node 2 --device-memory 32GB", [(2, 2, 1, 1)], 2),
        ("sft", f"{SWIFT_FULL} --nproc_per_node 4", [(4, 2, 2, 1)], 4),
        ("grpo", RELAX_ASYNC, [(8, 4, 1, 8), (8, 4, 1, 4)], 16),
        (
            "grpo",
            f"""{COLOCATED} --resource '{{"actor":[1,16],"rollout":[1,16]}}' --num-gpus-per-node 16
                --pipeline-model-parallel-size 2 --num-layers 40 --hidden-size 2048 --swiglu --use-clearml""",
            [(16, 4, 2, 8), (16, 4, 1, 8)],
            16,
        ),
        (
            "grpo",
            f"{COLOCATED} --num-gpus-per-node 8 --rollout-batch-size 16 --global-batch-size 128",
            [(8, 4, 1, 8)] * 2,
            8,
        ),
        (
            "grpo",
            f"{COLOCATED} {DENSE} Qwen/Qwen3.5-9B --num-gpus-per-node 4 --rollout-num-gpus-per-engine 4",
            [(4, 4, 1, 1)] * 2,
            4,
        ),
        (
            "grpo",
            f"{APART} {DENSE} Qwen/Qwen3-4B --actor-num-gpus-per-node 4 --rollout-num-gpus 4",
            [(4, 4, 1, 1)] * 2,
            8,
        ),
        (
            "grpo",
            f"{APART} --hf-checkpoint Qwen/Qwen3-30B-A3B --actor-num-gpus-per-node 8 --rollout-num-gpus 8",
            [(8, 4, 1, 8), (8, 4, 1, 4)],
            16,
        ),
    ],
    ids=["LoRA", "full", "async", "on 16", "on 8", "9B", "4B apart", "30B apart"],
)
def test_pasted_arguments_plan_their_job(job, arguments, roles, npus, capfd):
    plan = run(f"plan {job} --device npu --device-memory 64GB {arguments}")
    assert plan["fits"]
    assert plan["ray_resources"] == {"NPU": npus}
    layouts = [(role["ranks"], role["tensor"], role["pipeline"], role["expert"]) for role in plan["roles"]]
    assert layouts == roles
    (notice,) = [line for line in capfd.readouterr().err.splitlines() if "no meaning here" in line]
    assert "--recompute-method" in notice
    assert "--recompute-granularity" not in notice


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("--moe-router-bias-update-rate 0.001", "bias is never trained"),
        ("--optimizer sgd", "the optimizer is AdamW"),
        ("--hidden-dropout 0.1", "--hidden-dropout 0.1 would change the job"),
        ("--load elsewhere", "Megatron checkpoint"),
        ("--ref-load Qwen/Qwen3-4B", "another model than --model"),
        ("--num-layers 48", 'config.json has "num_hidden_layers": 40'),
        ("--colocate", "contradict each other"),
        ("--use-helth-check", "the nearest is --use-health-check"),
    ],
)
def test_what_would_change_the_result_is_refused_by_name(change, message):
    with pytest.raises(onefold.RefusedError, match=message):
        run(f"plan grpo {RELAX_ASYNC} {change}")


def test_the_arguments_of_ms_swift_train(model, tmp_path):
    row = {"query": "Who are you?", "response": "I am {{NAME}}, made by {{author}}."}
    filled = {"query": "Who are you?", "response": "I am my-robot, made by me."}
    for name in ("a.json", "b.json", "self-cognition.json"):
        write_rows(tmp_path / name, [row])
    run(f"sft {SWIFT_LORA.replace('#500', '#2')} --model {model} --tensor_model_parallel_size 1")
    onefold.sft(
        model=model,
        dataset=write_rows(tmp_path / "filled.json", [filled] * 6),
        system="Be helpful.",
        train_type="lora",
        global_batch_size=2,
        micro_batch_size=1,
        lr=1e-4,
        min_lr=1e-5,
        lr_warmup_fraction=0.05,
        output_dir="ours",
    )
    assert metrics_of(tmp_path / "out") == metrics_of(tmp_path / "ours")


def test_load_equal_to_save_resumes_and_a_health_check_restarts(grpo_options, tmp_path):
    del grpo_options["output_dir"]
    flags = " ".join(f"--{name}={value}" for name, value in grpo_options.items())
    assert run(f"grpo {flags} --save out --load ./out/ --exit-interval 1")["step"] == 1
    assert run(f"grpo {flags} --save out --load ./out/ --use-health-check")["step"] == 2
    assert yaml.safe_load((tmp_path / "out/config.yaml").read_text())["max_restarts"] == 3


@pytest.mark.parametrize("folder", ["models/team/tiny___1", "hub/models/team/tiny___1"])
def test_models_and_rows_come_from_modelscopes_cache(model, dataset, folder, tmp_path, monkeypatch):
    monkeypatch.setenv("MODELSCOPE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    (tmp_path / "cache" / folder).parent.mkdir(parents=True)
    (tmp_path / "cache" / folder).symlink_to(model)
    rows = tmp_path / "cache/datasets/team/rows"
    rows.mkdir(parents=True)
    (rows / "train.jsonl").write_bytes(dataset.read_bytes())
    (rows / "test.jsonl").write_text("not for training")
    (rows / "dataset_infos.json").write_text("{}")
    expected = onefold.score(model=model, dataset=f"{dataset}#3")
    assert onefold.score(model="team/tiny.1", dataset="team/rows#3", hub="modelscope") == expected
    with pytest.raises(onefold.RefusedError, match="pass --hub modelscope, whose cache has a copy"):
        onefold.score(model="team/tiny.1", dataset=dataset)


def test_modelscopes_client_is_asked_for_what_is_not_cached(model, dataset, tmp_path, monkeypatch):
    def download(repository, local_files_only, **_):
        if local_files_only:
            raise FileNotFoundError(repository)
        return str(model)

    client = Mock(**{"snapshot_download.side_effect": download})
    monkeypatch.setitem(sys.modules, "modelscope", client)
    monkeypatch.setenv("MODELSCOPE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(onefold.RefusedError, match="Hugging Face did not give it"):
        onefold.score(model="team/tiny", dataset=dataset)
    assert all(call.kwargs["local_files_only"] for call in client.snapshot_download.call_args_list)
    rows = onefold.score(model="team/tiny", dataset=dataset, hub="modelscope")
    assert rows == onefold.score(model=model, dataset=dataset)
    assert client.snapshot_download.call_args.args == ("team/tiny",)
