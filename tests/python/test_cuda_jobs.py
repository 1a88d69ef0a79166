"""Whole jobs on the CUDA stand-in, where our own kernels run in the emulator, against the CPU."""

import pytest

import onefold
from helpers import assert_same_samples
from jobs_on_devices import (
    EXACT,
    FAMILY_JOBS,
    IMAGE_JOBS,
    MOE,
    TWINS,
    assert_graphs_replayed,
    assert_nothing_fell_back,
    assert_same_gradients,
    check_episodes,
    check_family,
    check_family_by_default,
    check_further_objectives,
    check_images,
    check_offload_is_pinned_and_overlapped,
    check_quickstart_grpo,
    check_twin_by_default,
    check_twin_in_fp32,
    events_of,
    run_on,
)

OF_EVERY_STEP = {"AddNorm", "StoreKeys", "MergeSplits", "Draw"}
OF_THE_HYBRID = OF_EVERY_STEP | {"ConvStep", "DeltaStep", "GatedNorm", "ChooseExperts", "ExpertsDown"}
OF_ITS_TRAINING = {"Convolve", "ConvGradients", "GatedNormGradients", "SumRows", "ChoiceGradients"}


def own_kernels_of(cuda):
    names = (event.name for event in events_of(cuda, "kernel"))
    return {name.split("_")[1] for name in names if name.startswith("onefold_")}


@pytest.mark.parametrize("twin", [pytest.param("async", marks=pytest.mark.thorough), "colocated"])
def test_the_35b_jobs_twin_gives_the_cpus_samples_and_gradients(cuda, model_of, grpo_options, twin):
    check_twin_in_fp32(cuda, twin, grpo_options | {"model": model_of(MOE)})
    assert own_kernels_of(cuda) >= OF_THE_HYBRID | OF_ITS_TRAINING


@pytest.mark.parametrize("twin", TWINS)
def test_the_35b_jobs_twin_runs_in_bf16_by_default(cuda, model_of, grpo_options, twin):
    check_twin_by_default(cuda, twin, grpo_options | {"model": model_of(MOE)})
    assert own_kernels_of(cuda) >= OF_THE_HYBRID | OF_ITS_TRAINING


def test_graphs_follow_an_adapter_with_top_p(cuda, grpo_options, tmp_path):
    # At temperature 1 a random model is so flat that rounding can move a word across the cut-off.
    sampling = {"rollout_top_p": 0.9, "rollout_temperature": 0.5, "rollout_max_response_len": 6}
    options = grpo_options | EXACT | sampling | {"train_type": "lora"}
    onefold.grpo(**options | {"output_dir": tmp_path / "cpu"})
    assert_nothing_fell_back(cuda, run_on(cuda, "grpo", options).stderr)
    assert_graphs_replayed(cuda, 1)
    assert own_kernels_of(cuda) >= OF_EVERY_STEP
    assert_same_samples(tmp_path / "run", tmp_path / "cpu", 2)
    assert_same_gradients(tmp_path / "run", tmp_path / "cpu")


def test_offload_is_pinned_and_memory_comes_in_expandable_segments(cuda, model, tmp_path):
    check_offload_is_pinned_and_overlapped(cuda, model, tmp_path)
    assert "pages" in {event.detail for event in events_of(cuda, "allocate")}


@pytest.mark.thorough
def test_the_offline_quickstarts_grpo(cuda, tmp_path):
    check_quickstart_grpo(cuda, tmp_path)


def test_further_objectives_give_the_cpus_gradients(cuda, grpo_options, model_of):
    check_further_objectives(cuda, grpo_options, model_of(MOE))


def test_episodes_of_a_hybrid_give_the_cpus_samples(cuda, model_of, tmp_path):
    check_episodes(cuda, model_of(MOE), tmp_path)


@pytest.mark.parametrize(("family", "changes", "options", "layout"), FAMILY_JOBS)
def test_a_family_gives_the_cpus_samples_and_gradients(cuda, grpo_options, family, changes, options, layout):
    check_family(cuda, family, changes, grpo_options | options, layout)


@pytest.mark.thorough
@pytest.mark.parametrize(("family", "changes", "options"), [job.values[:3] for job in FAMILY_JOBS])
def test_a_family_runs_in_bf16_by_default(cuda, grpo_options, family, changes, options):
    check_family_by_default(cuda, family, changes, grpo_options | options)


@pytest.mark.parametrize(("family", "layout"), IMAGE_JOBS)
def test_images(cuda, reward_file, family, layout, tmp_path):
    check_images(cuda, tmp_path, reward_file, family, layout)
