"""Times transformers, PEFT or TRL on a workload."""

import time
from collections.abc import Callable
from itertools import pairwise
from pathlib import Path
from typing import Any

import datasets
import peft
import tokenizers
import torch
import transformers
import trl

from workloads import REPEATS, Workload, varied_reward


def seconds_per_repeat(workload: Workload, folder: Path) -> list[float]:
    config = transformers.AutoConfig.for_model(**workload.config, eos_token_id=None, bos_token_id=None)
    dtype = torch.bfloat16 if workload.device == "cuda" else torch.float32
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).to(workload.device)
    if workload.job == "grpo":
        return _time_grpo(workload, model, folder)
    work = (_sampler if workload.job == "generate" else _trainer)(workload, model)
    times = [time.perf_counter()]
    for batch in torch.tensor(workload.token_rows(), device=workload.device).split(workload.rows):
        work(batch)
        if workload.device == "cuda":
            torch.cuda.synchronize()
        times.append(time.perf_counter())
    return [end - start for start, end in pairwise(times)]


def _trainer(workload: Workload, model: Any) -> Callable[[Any], None]:
    if workload.job == "lora":
        model = peft.get_peft_model(model, peft.LoraConfig(r=8, lora_alpha=32, target_modules="all-linear"))
    trained = [parameter for parameter in model.train().parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=1e-5, fused=True)
    forward = torch.compile(model) if workload.device == "cuda" else model

    def step(batch: Any) -> None:
        forward(input_ids=batch, labels=batch, use_cache=False).loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()

    return step


def _sampler(workload: Workload, model: Any) -> Callable[[Any], None]:
    settings = transformers.GenerationConfig(
        do_sample=True,
        top_k=0,
        max_new_tokens=workload.new_tokens,
        num_return_sequences=workload.answers,
        pad_token_id=0,
    )

    def sample(batch: Any) -> None:
        answers = model.eval().generate(
            batch, attention_mask=torch.ones_like(batch), generation_config=settings
        )
        assert answers[:, workload.length :].numel() == workload.tokens

    return sample


def _time_grpo(workload: Workload, model: Any, folder: Path) -> list[float]:
    words = tokenizers.models.WordLevel({str(index): index for index in range(model.config.vocab_size)}, "0")
    core = tokenizers.Tokenizer(words)
    core.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    samples = workload.rows * workload.answers
    config = trl.GRPOConfig(
        output_dir=str(folder),
        use_cpu=workload.device == "cpu",
        bf16=workload.device == "cuda",
        # On by default, and slower wherever memory allows.
        activation_checkpointing=False,
        per_device_train_batch_size=workload.answers,
        gradient_accumulation_steps=samples // workload.answers,
        num_generations=workload.answers,
        max_completion_length=workload.new_tokens,
        generation_kwargs={"min_new_tokens": workload.new_tokens},
        max_steps=REPEATS["grpo"],
        loss_type="grpo",
        optim="adamw_torch_fused",
        save_strategy="no",
        report_to=[],
    )
    times = []

    class Clock(transformers.TrainerCallback):  # type: ignore[misc]
        def on_step_end(self, *_: Any, **__: Any) -> None:
            times.append(time.perf_counter())

        on_train_begin = on_step_end

    trl.GRPOTrainer(
        model,
        varied_reward,
        config,
        datasets.Dataset.from_list([{"prompt": " ".join(map(str, row))} for row in workload.token_rows()]),
        processing_class=transformers.PreTrainedTokenizerFast(
            tokenizer_object=core, eos_token="0", pad_token="0"
        ),
        callbacks=[Clock()],
    ).train()
    return [end - start for start, end in pairwise(times)]
