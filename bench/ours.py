"""Times Onefold on a workload, through its public API."""

import json
import statistics
from pathlib import Path
from typing import Any

import onefold
from workloads import REPEATS, Measurement, Workload, varied_reward


def measure(workload: Workload, folder: Path) -> Measurement:
    (folder / "config.json").write_text(json.dumps(workload.config))
    model: dict[str, Any] = {"model": folder / "config.json", "device": workload.device}
    sampling: dict[str, Any] = {
        "rollout_batch_size": workload.rows,
        "n_samples_per_prompt": workload.answers,
        "rollout_max_response_len": workload.new_tokens,
    }

    def sample() -> Measurement:
        result = onefold.bench(
            only="sampling",
            repeats=REPEATS["generate"] - 1,
            rollout_max_prompt_len=workload.length,
            **model,
            **sampling,
        )["sampling"]
        return Measurement(result["seconds"], result["seconds"] * result["share_of_ceiling"])

    if workload.job == "generate":
        return sample()

    rows = [{"input_ids": row} for row in workload.token_rows()]
    run: dict[str, Any] = {"random_init": True, "output_dir": folder / "run", "no_save_optim": True}
    if workload.job == "grpo":
        onefold.grpo(prompt_data=rows, reward=varied_reward, ignore_eos=True, **model, **run, **sampling)
    elif workload.job == "dpo":
        pairs = [{f"{name}_ids": ids for name, ids in pair.items()} for pair in workload.pairs()]
        onefold.dpo(dataset=pairs, global_batch_size=workload.rows, **model, **run)
    else:
        train_type = "lora" if workload.job == "lora" else "full"
        onefold.sft(
            dataset=rows,
            global_batch_size=workload.rows,
            train_type=train_type,
            lora_dropout=0,
            **model,
            **run,
        )
    steps = [json.loads(line) for line in (folder / "run/metrics.jsonl").read_text().splitlines()]
    last = steps[-1]
    briefly: dict[str, Any] = {
        "only": "training",
        "train_type": "lora",
        "global_batch_size": 1,
        "seq_length": 2,
    }
    least = last["perf/flops"] / onefold.bench(**model, **briefly)["ceilings"]["flops_per_s"]
    if workload.job == "grpo":
        least += sample().least_seconds
    # A step's share of the reference's one pass over the data counts too.
    seconds = statistics.median(step["perf/step_time"] for step in steps[1:])
    seconds += steps[0].get("perf/reference_time", 0) / len(steps)
    return Measurement(seconds, least, last["perf/peak_memory"])
