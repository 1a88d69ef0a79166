"""Training and sampling with images, against transformers."""

import functools
import shutil
import sys
from pathlib import Path

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file

import onefold
from helpers import (
    assert_resumes_exactly,
    assert_same_samples,
    assert_same_training,
    edit_json,
    layout,
    load_model,
    metrics_of,
    read_rows,
    rollouts_of,
    weights_of,
)
from jobs_on_devices import ASYNC, EXACT, assert_same_gradients
from oracles import OPTIMIZER, assert_run_follows
from pictures import SEEING, Viewer, chat, pictured_rows

UNFROZEN = {"freeze_vit": False, "freeze_aligner": False}
STEPS = {"global_batch_size": 4, "shuffle": False, "lr_decay_style": "constant"} | OPTIMIZER


@pytest.fixture
def rows(tmp_path):
    return pictured_rows(tmp_path)


@pytest.fixture
def seeing_options(grpo_options, seeing, rows):
    return grpo_options | EXACT | {"model": seeing("qwen3_5"), "prompt_data": rows, "rollout_batch_size": 5}


def with_trained_parts(model, freeze_vit=True, freeze_aligner=True, **_):
    for name, parameter in model.named_parameters():
        if ".visual." in name:
            parameter.requires_grad_(not (freeze_aligner if "merger" in name else freeze_vit))
    return model


def sft_losses(folder, model, rows):
    viewer = Viewer(folder)
    inspected = onefold.inspect(model=folder, dataset=rows)
    for step in (slice(0, 4), slice(4, 5)):
        trained = [
            viewer.logprobs(model, ids["input_ids"], row["images"])[torch.tensor(ids["labels"][1:]) != -100]
            for row, ids in zip(rows[step], inspected[step], strict=True)
        ]
        yield -torch.cat(trained).mean()


@pytest.mark.parametrize("family", SEEING)
def test_ids_scores_and_samples_are_those_of_transformers(seeing, family, rows):
    folder = seeing(family)
    viewer, reference = Viewer(folder), load_model(folder).requires_grad_(False)
    for row, scored in zip(rows, onefold.score(model=folder, dataset=rows), strict=True):
        assert scored["input_ids"] == viewer.ids(row["messages"], row["images"])
        expected = viewer.logprobs(reference, scored["input_ids"], row["images"])
        assert scored["logprobs"] == pytest.approx(expected.tolist(), abs=1e-4)

    # Chunks end within images, and the pool is so small that answers are computed again.
    sizes = {"rollout_prefill_tokens": 17, "kv_pool_tokens": 192, "rollout_max_response_len": 40}
    answers = onefold.generate(
        model=folder, prompt_data=rows, n_samples_per_prompt=3, ignore_eos=True, **sizes
    )
    for answer in answers:
        row = rows[answer["prompt_index"]]
        assert answer["prompt_ids"] == viewer.ids(
            row["messages"][:-1], row["images"], add_generation_prompt=True
        )
        assert answer["logprobs"] == pytest.approx(viewer.of_answer(reference, answer).tolist(), abs=1e-4)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("qwen3_5", {}),
        ("qwen3_5", UNFROZEN),
        ("qwen3_vl", {"freeze_aligner": False}),
        ("qwen3_vl_moe", {"freeze_vit": False, "recompute_granularity": "full"}),
        ("qwen3_5_moe", UNFROZEN | layout(8, tensor=2, pipeline=2, expert=4, context=2)),
        ("qwen3_vl", UNFROZEN | layout(4, tensor=2, pipeline=2) | {"micro_batch_size": 1}),
        ("qwen3_vl", layout(4, tensor=2, context=2)),
    ],
    ids=[
        "frozen",
        "trained",
        "mergers",
        "blocks",
        "every axis",
        "deepstack over two stages",
        "frozen on ranks",
    ],
)
def test_sft_follows_transformers(seeing, family, options, rows, tmp_path):
    folder, run = seeing(family), tmp_path / "run"
    onefold.sft(model=folder, dataset=rows, output_dir=run, **STEPS, **options)
    reference = with_trained_parts(load_model(folder), **options)
    assert_run_follows(run, reference, sft_losses(folder, reference, rows), beta2=0.95)
    assert Viewer(run / "final").processor.to_dict() == Viewer(folder).processor.to_dict()


def test_lora_on_the_tower_is_pefts(seeing, rows, tmp_path):
    folder, run = seeing("qwen3_vl"), tmp_path / "run"
    options = {"model": folder, "dataset": rows, "train_type": "lora", "lora_dropout": 0} | STEPS | UNFROZEN
    start = onefold.sft(**options, output_dir=tmp_path / "start")["final"]
    assert {"attn.qkv", "merger.linear_fc2", "self_attn.q_proj"} <= {
        ".".join(name.split(".")[-4:-2]) for name in weights_of(tmp_path / "start/final")
    }
    onefold.sft(**options, adapter=start, output_dir=run)
    reference = peft.PeftModel.from_pretrained(load_model(folder), start, is_trainable=True)
    assert_run_follows(run, reference, sft_losses(folder, reference, rows), beta2=0.95)

    onefold.export(model=folder, adapter=run / "final", output_dir=tmp_path / "merged")
    onefold.export(load=run, merge_lora=True, output_dir=tmp_path / "from-checkpoint")
    expected = (
        peft.PeftModel.from_pretrained(load_model(folder), run / "final").merge_and_unload().state_dict()
    )
    for name in ("merged", "from-checkpoint"):
        torch.testing.assert_close(load_model(tmp_path / name).state_dict(), expected)


@pytest.mark.parametrize("options", [{}, {"freeze_aligner": False}, {"train_type": "lora"}], ids=str)
def test_sft_resumes_and_its_checkpoint_exports(seeing, options, rows, tmp_path):
    run = tmp_path / "run"
    options = options | {
        "model": seeing("qwen3_5"),
        "dataset": rows,
        "output_dir": run,
        "global_batch_size": 2,
    }
    onefold.sft(**options, packing=True, max_length=140, num_train_epochs=2)
    assert_resumes_exactly(
        functools.partial(onefold.sft, packing=True, max_length=140, num_train_epochs=2), options, 1
    )
    onefold.export(load=run, output_dir=tmp_path / "exported")
    torch.testing.assert_close(weights_of(tmp_path / "exported"), weights_of(run / "final"))


def test_dpo_follows_transformers(seeing, rows, tmp_path):
    folder, run = seeing("qwen3_5"), tmp_path / "run"
    pairs = [row | {"rejected_response": "No idea"} for row in rows]
    onefold.dpo(model=folder, dataset=pairs, output_dir=run, beta=0.3, **STEPS, **UNFROZEN)
    # At a gradient norm of 32, transformers' own rounding in fp32 moves a weight by more than the tolerance.
    viewer, model = Viewer(folder), load_model(folder, torch.float64)
    reference = load_model(folder, torch.float64).requires_grad_(False)
    inspected = onefold.inspect(model=folder, dataset=pairs)

    def reward(side, images):
        gain = viewer.logprobs(model, side["input_ids"], images) - viewer.logprobs(
            reference, side["input_ids"], images
        )
        return 0.3 * gain[torch.tensor(side["labels"][1:]) != -100].sum()

    def losses():
        for step in (slice(0, 4), slice(4, 5)):
            margins = [
                reward(pair["chosen"], row["images"]) - reward(pair["rejected"], row["images"])
                for row, pair in zip(rows[step], inspected[step], strict=True)
            ]
            yield -torch.nn.functional.logsigmoid(torch.stack(margins)).mean()

    assert_run_follows(run, model, losses(), beta2=0.95)


@pytest.mark.parametrize("options", [{}, UNFROZEN], ids=["frozen", "trained"])
def test_grpo_follows_transformers_also_where_it_samples_placeholders(seeing_options, options, tmp_path):
    folder, run = shutil.copytree(seeing_options["model"], tmp_path / "model"), seeing_options["output_dir"]
    viewer, weights = Viewer(folder), weights_of(folder)
    # Enough for it to be sampled. At 6, the second step magnifies the first one's rounding twentyfold.
    weights["lm_head.weight"][viewer.pad] *= 4
    save_file(weights, folder / "model.safetensors")
    onefold.grpo(**seeing_options | OPTIMIZER | options | {"model": folder})
    model = with_trained_parts(load_model(folder), **options)

    def losses():
        for number in (1, 2):
            lines = rollouts_of(run, number)
            assert any(viewer.pad in line["response_ids"] and "images" in line for line in lines)
            terms = []
            for line in lines:
                logprobs = viewer.of_answer(model, line)
                # After an update the two models' weights differ by rounding, which the large row magnifies.
                assert number > 1 or line["logprobs"] == pytest.approx(logprobs.tolist(), abs=1e-4)
                terms.append(-line["advantage"] * (logprobs - logprobs.detach()).exp().mean())
            yield torch.stack(terms).mean()

    assert_run_follows(run, model, losses())
    assert metrics_of(run)[1]["train/train_rollout_logprob_abs_diff"] < 1e-5


def test_a_frozen_tower_encodes_an_image_once_in_a_round(seeing_options):
    """For the sampler, the reference and both steps, though every sample is a pass and images span chunks."""
    sizes = {"micro_batch_size": 1, "global_batch_size": 10, "rollout_prefill_tokens": 30}
    onefold.grpo(**seeing_options, **sizes, kl_loss_coef=0.1)
    steps = read_rows(seeing_options["output_dir"] / "metrics.jsonl")
    assert [step["perf/encoded_images"] for step in steps] == [5, 0, 5, 0]
    assert_resumes_exactly(onefold.grpo, seeing_options | sizes | {"kl_loss_coef": 0.1}, 1)

    page = (seeing_options["output_dir"] / "report.html").read_text()
    assert page.count('src="data:image/jpeg;base64,') >= 3


@pytest.mark.parametrize(
    "ranks",
    [
        layout(4, pipeline=2, context=2) | {"rollout_num_gpus_per_engine": 2},
        ASYNC | {"nproc_per_node": 3, "rollout_num_gpus": 1},
    ],
    ids=["resharded", "async"],
)
def test_grpo_is_the_same_on_ranks(seeing_options, ranks, rows, tmp_path):
    embedded = [row | {"images": [Path(path).read_bytes() for path in row["images"]]} for row in rows]
    options = seeing_options | UNFROZEN | {"prompt_data": embedded, "eval_prompt_data": embedded[:2]}
    onefold.grpo(**options | {"output_dir": tmp_path / "alone"})
    onefold.grpo(**options, **ranks)
    if "fully_async" not in ranks:
        assert_same_training(options["output_dir"], tmp_path / "alone")
    assert_same_samples(options["output_dir"], tmp_path / "alone", 2)
    assert_same_gradients(options["output_dir"], tmp_path / "alone")


def test_a_teacher_sees_the_images_with_its_own_tower_and_template(seeing, rows, tmp_path):
    student, teacher, run = seeing("qwen3_5"), seeing("qwen3_vl"), tmp_path / "run"
    options = {
        "rollout_batch_size": 5,
        "n_samples_per_prompt": 1,
        "rollout_max_response_len": 6,
        "num_rollout": 1,
    }
    onefold.distill(
        model=student,
        teacher_model=teacher,
        prompt_data=rows,
        output_dir=run,
        beta=1,
        save_rollouts=True,
        **options,
        **OPTIMIZER,
    )
    viewer, model, frozen = Viewer(student), with_trained_parts(load_model(student)), load_model(teacher)
    terms = []
    for line in rollouts_of(run, 1):
        row, answer = rows[line["prompt_index"]], line["response_ids"]
        prompt = Viewer(teacher).ids(row["messages"][:-1], row["images"], add_generation_prompt=True)
        assert prompt != line["prompt_ids"]
        ours = viewer.all_logprobs(model, line["prompt_ids"] + answer, row["images"])[-len(answer) :]
        theirs = viewer.all_logprobs(frozen, prompt + answer, row["images"])[-len(answer) :].detach()
        terms.append((ours.exp() * (ours - theirs)).sum(1))
    assert_run_follows(run, model, [torch.cat(terms).mean()], beta2=0.95)


def test_a_reward_model_tells_images_apart(seeing_options, rows, tmp_path):
    wide, twin = (row["images"] for row in rows[:2])
    pairs = [
        {"messages": chat("<image>Which?", right), "rejected_response": wrong, "images": images}
        for images, right, wrong in [(wide, "a", "b"), (twin, "b", "a")]
    ]
    options = {"dataset": pairs, "val_dataset": pairs, "train_iters": 30, "lr": 1e-2, "global_batch_size": 2}
    judge = onefold.rm(model=seeing_options["model"], output_dir=tmp_path / "rm", **options)
    assert judge["metrics"]["eval/reward_accuracy"] == 1

    prompts = [{"prompt": "<image>Which?", "images": images} for images in (wide, twin)]
    short = {"prompt_data": prompts, "rollout_batch_size": 2, "num_rollout": 1}
    onefold.grpo(**seeing_options | short, reward_model=judge["final"])
    assert all("reward_model" in line["rewards"] for line in rollouts_of(seeing_options["output_dir"], 1))


def test_a_frozen_model_without_a_tower_is_refused(seeing_options, model):
    with pytest.raises(onefold.RefusedError, match="for --teacher-model the model reads only text"):
        onefold.grpo(**seeing_options, teacher_model=model)


AGENT = """
import json, os, urllib.request
messages = json.load(open(os.environ["RELAX_INPUT_JSON"]))["messages"]
for _ in range(2):
    body = json.dumps({"messages": messages, "max_tokens": 4}).encode()
    key = {"Authorization": "Bearer " + os.environ["OPENAI_API_KEY"]}
    request = urllib.request.Request(os.environ["OPENAI_BASE_URL"] + "/chat/completions", body, key)
    messages.append(json.load(urllib.request.urlopen(request))["choices"][0]["message"])
    messages.append({"role": "user", "content": "Is <image> text here?"})
"""


def test_turns_go_on_from_the_cache_of_their_own_image(seeing, rows, tmp_path):
    (tmp_path / "agent.py").write_text(AGENT)
    folder = seeing("qwen3_vl")
    viewer, reference = Viewer(folder), load_model(folder).requires_grad_(False)
    command = f"{sys.executable} {tmp_path / 'agent.py'}"
    lines = onefold.generate(
        model=folder, prompt_data=rows[:2], agent_command=command, n_samples_per_prompt=2
    )
    assert [line["turns"] for line in lines] == [2] * 4
    for line in lines:
        expected = viewer.of_answer(reference, line) * torch.tensor(line["loss_mask"])
        assert line["logprobs"] == pytest.approx(expected.tolist(), abs=1e-4)


def test_the_published_layout_of_qwen3_vls_experts_is_read_and_kept(seeing, rows, tmp_path):
    folder = shutil.copytree(seeing("qwen3_vl_moe"), tmp_path / "model")
    held = load_model(folder).state_dict()
    published = {
        name: (x.transpose(1, 2) if ".experts." in name else x).contiguous() for name, x in held.items()
    }
    save_file(published, folder / "model.safetensors")
    onefold.sft(model=folder, dataset=rows, output_dir=tmp_path / "run", lr=0, **layout(2, expert=2))
    torch.testing.assert_close(weights_of(tmp_path / "run/final"), published)
    scored = onefold.score(model=folder, dataset=rows[:1])[0]
    expected = Viewer(folder).logprobs(load_model(folder), scored["input_ids"], rows[0]["images"])
    assert scored["logprobs"] == pytest.approx(expected.tolist(), abs=1e-4)


def test_a_job_without_images_needs_no_tower(seeing, rows, tmp_path):
    folder = shutil.copytree(seeing("qwen3_5"), tmp_path / "model")
    weights = load_file(folder / "model.safetensors")
    save_file(
        {name: x for name, x in weights.items() if ".visual." not in name}, folder / "model.safetensors"
    )
    edit_json(folder / "preprocessor_config.json", resample=2)
    onefold.sft(model=folder, dataset=rows[2:3], output_dir=tmp_path / "run")
    assert "perf/encoded_images" not in read_rows(tmp_path / "run/metrics.jsonl")[0]
    with pytest.raises(onefold.RefusedError, match='"resample" is 2'):
        onefold.sft(model=folder, dataset=rows, output_dir=tmp_path / "other")
    with pytest.raises(onefold.RefusedError, match="no row has an image"):
        onefold.sft(
            model=seeing("qwen3_5"), dataset=rows[2:3], output_dir=tmp_path / "third", freeze_vit=False
        )


def test_plan_counts_the_tower_and_the_largest_image(seeing):
    folder = seeing("qwen3_vl")
    text, small, large, trained = (
        onefold.plan("sft", model=folder, max_length=8192, **options)
        for options in ({}, {"max_pixels": 6400}, {"max_pixels": 320_000}, {"max_pixels": 6400} | UNFROZEN)
    )
    sizes = {name: parameter.numel() for name, parameter in load_model(folder).named_parameters()}
    of_text = sum(size for name, size in sizes.items() if ".visual." not in name)
    assert [text["parameters"], small["trained_parameters"]] == [of_text] * 2
    assert [small["parameters"], trained["trained_parameters"]] == [sum(sizes.values())] * 2
    assert [plan["largest_image"] for plan in (text, small, large)] == [0, 100, 5000]
    assert "images" not in text["memory"]["training"]
    bytes_of = [plan["memory"]["training"]["images"] for plan in (small, large, trained)]
    assert bytes_of == sorted(set(bytes_of))
