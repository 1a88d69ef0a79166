"""Times transformers, PEFT or TRL on a workload."""

import statistics
import time
from collections.abc import Callable
from itertools import pairwise
from pathlib import Path
from typing import Any

import peft
import tokenizers
import torch
import transformers

from workloads import REPEATS, Measurement, Workload, varied_reward


def _model_of(workload: Workload) -> Any:
    config = transformers.AutoConfig.for_model(**workload.config, eos_token_id=None, bos_token_id=None)
    dtype = torch.bfloat16 if workload.device == "cuda" else torch.float32
    with torch.device(workload.device):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)


def _after_warming_up(times: list[float]) -> Measurement:
    return Measurement(statistics.median(end - start for start, end in pairwise(times[1:])))


def _timed(workload: Workload, work: Callable[[Any], None]) -> Measurement:
    times = [time.perf_counter()]
    for batch in torch.tensor(workload.token_rows(), device=workload.device).split(workload.rows):
        work(batch)
        if workload.device == "cuda":
            torch.cuda.synchronize()
        times.append(time.perf_counter())
    return _after_warming_up(times)


def train(workload: Workload, _folder: Path) -> Measurement:
    model = _model_of(workload)
    if workload.job == "lora":
        model = peft.get_peft_model(model, peft.LoraConfig(r=8, lora_alpha=32, target_modules="all-linear"))
    trained = [parameter for parameter in model.train().parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=1e-5, fused=True)
    forward = torch.compile(model) if workload.device == "cuda" else model

    def step(batch: Any) -> None:
        parts = batch.split(workload.peer_rows or workload.rows)
        for part in parts:
            (forward(input_ids=part, labels=part, use_cache=False).loss / len(parts)).backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()

    return _timed(workload, step)


def _sampling(workload: Workload, **more: int) -> Any:
    return transformers.GenerationConfig(
        do_sample=True, top_k=0, max_new_tokens=workload.new_tokens, pad_token_id=0, **more
    )


def generate(workload: Workload, _folder: Path) -> Measurement:
    model = _model_of(workload).eval()
    settings = _sampling(workload, num_return_sequences=workload.answers)

    def sample(batch: Any) -> None:
        answers = model.generate(batch, attention_mask=torch.ones_like(batch), generation_config=settings)
        assert answers[:, workload.length :].numel() == workload.tokens

    return _timed(workload, sample)


def generate_batch(workload: Workload, _folder: Path) -> Measurement:
    model = _model_of(workload).eval()
    settings = _sampling(workload, eos_token_id=-1)
    # Left to itself it takes most of the memory, and on a CPU spends its time clearing that.
    sequences, page = workload.rows * workload.answers, 64
    pages = sequences * ((workload.length + workload.new_tokens) // page + 2)
    on_cpu = transformers.ContinuousBatchingConfig(page_size=page, num_blocks=pages, max_batch_tokens=512)
    batching = on_cpu if workload.device == "cpu" else None

    def sample(batch: Any) -> None:
        prompts = batch.repeat_interleave(workload.answers, dim=0).tolist()
        results = model.generate_batch(prompts, settings, batching, persistent_manager=False)
        assert sum(len(result.generated_tokens) for result in results.values()) == workload.tokens

    return _timed(workload, sample)


def _tokenizer_of(workload: Workload) -> Any:
    """Each id is a word."""
    words = {str(index): index for index in range(workload.config["vocab_size"])}
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "0"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="0", pad_token="0")


def _as_text(ids: list[int]) -> str:
    return "".join(f"{token} " for token in ids)


def _trl_settings(workload: Workload, folder: Path) -> dict[str, Any]:
    return {
        "output_dir": str(folder),
        "use_cpu": workload.device == "cpu",
        "bf16": workload.device == "cuda",
        # On by default, and slower wherever memory allows.
        "activation_checkpointing": False,
        "max_steps": REPEATS[workload.job],
        "optim": "adamw_torch_fused",
        "save_strategy": "no",
        "report_to": [],
    }


def _timed_steps(trainer: Any) -> Measurement:
    times = []

    class Clock(transformers.TrainerCallback):  # type: ignore[misc]
        def on_step_end(self, *_: Any, **__: Any) -> None:
            times.append(time.perf_counter())

        on_train_begin = on_step_end

    trainer.add_callback(Clock())
    trainer.train()
    return _after_warming_up(times)


def grpo(workload: Workload, folder: Path) -> Measurement:
    # Only here, so that a host without them still measures the other peers.
    import datasets
    import trl

    config = trl.GRPOConfig(
        per_device_train_batch_size=workload.answers,
        gradient_accumulation_steps=workload.rows,
        num_generations=workload.answers,
        max_completion_length=workload.new_tokens,
        generation_kwargs={"min_new_tokens": workload.new_tokens},
        loss_type="grpo",
        **_trl_settings(workload, folder),
    )
    prompts = datasets.Dataset.from_list([{"prompt": _as_text(row)} for row in workload.token_rows()])
    return _timed_steps(
        trl.GRPOTrainer(
            _model_of(workload), varied_reward, config, prompts, processing_class=_tokenizer_of(workload)
        )
    )


def dpo(workload: Workload, folder: Path) -> Measurement:
    import datasets
    import trl

    at_once = min(workload.peer_rows or workload.rows, workload.rows)
    config = trl.DPOConfig(
        per_device_train_batch_size=at_once,
        gradient_accumulation_steps=workload.rows // at_once,
        max_length=None,
        **_trl_settings(workload, folder),
    )
    # It adds the end token itself.
    rows = [
        {name: _as_text(ids if name == "prompt" else ids[:-1]) for name, ids in pair.items()}
        for pair in workload.pairs()
    ]
    models = _model_of(workload), _model_of(workload)
    pairs = datasets.Dataset.from_list(rows)
    return _timed_steps(
        trl.DPOTrainer(*models, config, train_dataset=pairs, processing_class=_tokenizer_of(workload))
    )
