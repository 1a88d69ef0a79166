"""Following a run step by step in PyTorch, with TRL's losses or with ones worked by hand."""

import datasets
import peft
import pytest
import torch
import trl
from torch.nn.utils.rnn import pad_sequence

from helpers import all_logprobs, load_model, metrics_of, rollouts_of, weights_of

TEMPERATURE = 0.8
# An epsilon above every gradient makes the update nearly proportional to the gradient, so that the weights
# show its direction and size.
OPTIMIZER = {"lr": 0.3, "adam_eps": 1.0, "weight_decay": 0, "clip_grad": 0}
ON_CPU = {"use_cpu": True, "bf16": False, "activation_checkpointing": False, "report_to": []}


def make_trl_trainer(model, tokenizer, folder, **settings):
    config = trl.GRPOConfig(
        output_dir=folder,
        temperature=TEMPERATURE,
        epsilon=0.1,
        use_bias_correction_kl=False,
        **ON_CPU | {"loss_type": "grpo", "epsilon_high": 0.15} | settings,
    )
    prompts = datasets.Dataset.from_list([{"prompt": "unused"}] * 8)
    trainer = trl.GRPOTrainer(model, lambda completions, **_: [], config, prompts, processing_class=tokenizer)
    trainer.current_gradient_accumulation_steps = 1
    return trainer


def trl_inputs(samples, policy, reference):
    def padded(values, side="right"):
        return pad_sequence([torch.as_tensor(row) for row in values], batch_first=True, padding_side=side)

    def logprobs_under(model):
        with torch.no_grad():
            return padded([response_logprobs(model, sample)[0] for sample in samples])

    return {
        "prompt_ids": padded([sample["prompt_ids"] for sample in samples], "left"),
        "prompt_mask": padded([[1] * len(sample["prompt_ids"]) for sample in samples], "left"),
        "completion_ids": padded([sample["response_ids"] for sample in samples]),
        "completion_mask": padded([[1] * len(sample["response_ids"]) for sample in samples]),
        "advantages": torch.tensor([sample["advantage"] for sample in samples]),
        "old_per_token_logps": logprobs_under(policy),
        "ref_per_token_logps": logprobs_under(reference),
    }


def response_logprobs(model, sample):
    """Of the sampled tokens, and of every word."""
    response = sample["response_ids"]
    every = all_logprobs(model, sample["prompt_ids"] + response, TEMPERATURE)[-len(response) :]
    return every.gather(1, torch.tensor(response)[:, None])[:, 0], every


def gradient_norm(model):
    return torch.cat([p.grad.flatten() for p in model.parameters() if p.requires_grad]).norm().item()


def with_adapter(model, folder, **settings):
    """One that is far from zero."""
    torch.manual_seed(0)
    config = peft.LoraConfig(lora_alpha=16, target_modules="all-linear", init_lora_weights=False, **settings)
    model = peft.get_peft_model(model, config)
    model.save_pretrained(folder)
    return model


def steps_of_rounds(run, size):
    """For each round, the samples of each of its steps."""
    for number in sorted({step["rollout/round"] for step in metrics_of(run)}):
        samples = rollouts_of(run, number)
        yield [samples[begin : begin + size] for begin in range(0, len(samples), size)]


def assert_run_follows(run, model, losses, lr=OPTIMIZER["lr"], beta2=0.98, final="final"):
    """`losses` gives each step's, once `model` has taken the steps before it."""
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr, (0.9, beta2), 1.0, weight_decay=0)
    for step, loss in zip(metrics_of(run), losses, strict=True):
        loss.backward()
        assert step["train/loss"] == pytest.approx(loss.item(), rel=1e-4, abs=1e-4)
        assert step["train/grad_norm"] == pytest.approx(gradient_norm(model), rel=1e-4)
        assert step["train/grad_norm"] > 0.01
        optimizer.step()
        optimizer.zero_grad()
    is_adapter = isinstance(model, peft.PeftModel)
    expected = peft.get_peft_model_state_dict(model) if is_adapter else model.state_dict()
    ours = weights_of(run / final)
    # transformers saves experts one by one, and holds them fused.
    if any(".experts.0." in name for name in ours):
        ours = load_model(run / final).state_dict()
    assert set(expected) - set(ours) <= {"lm_head.weight"}
    torch.testing.assert_close(
        ours, {name: expected[name] for name in ours}, atol=2e-5, rtol=0, check_dtype=False
    )
