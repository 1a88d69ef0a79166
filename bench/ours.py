"""Times Onefold on a workload, through its public API."""

import json
import time
from pathlib import Path
from typing import Any

import onefold
from workloads import REPEATS, Workload, varied_reward


def seconds_per_repeat(workload: Workload, folder: Path) -> list[float]:
    config, data, run = folder / "config.json", folder / "rows.jsonl", folder / "run"
    config.write_text(json.dumps(workload.config))
    data.write_text("".join(json.dumps({"input_ids": row}) + "\n" for row in workload.token_rows()))
    model: dict[str, Any] = {"model": config, "random_init": True, "device": workload.device}
    training: dict[str, Any] = {"output_dir": run, "report_to": "none", "no_save_optim": True}
    sampling: dict[str, Any] = {
        "n_samples_per_prompt": workload.answers,
        "rollout_max_response_len": workload.new_tokens,
        "ignore_eos": True,
    }

    if workload.job == "generate":
        # Each call also makes its random weights, which the peer does before its clock starts. A call that
        # samples one token of one short prompt measures that, to be taken off.
        def seconds(**options: Any) -> float:
            start = time.perf_counter()
            onefold.generate(**model, **options)
            return time.perf_counter() - start

        (folder / "short.jsonl").write_text('{"input_ids": [1]}')
        whole = [
            seconds(prompt_data=f"{data}#{workload.rows}", **sampling) for _ in range(REPEATS["generate"])
        ]
        start_up = seconds(prompt_data=folder / "short.jsonl", rollout_max_response_len=1)
        return [total - start_up for total in whole]

    if workload.job == "grpo":
        onefold.grpo(
            prompt_data=data,
            reward=varied_reward,
            rollout_batch_size=workload.rows,
            **model,
            **training,
            **sampling,
        )
    else:
        train_type = "lora" if workload.job == "lora" else "full"
        onefold.sft(
            dataset=data,
            global_batch_size=workload.rows,
            train_type=train_type,
            lora_dropout=0,
            **model,
            **training,
        )
    return [json.loads(line)["perf/step_time"] for line in (run / "metrics.jsonl").read_text().splitlines()]
