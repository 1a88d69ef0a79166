"""Post-trains a model on arithmetic word problems: SFT, then GRPO, with held-out accuracy after each."""

import argparse
import json
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import onefold
from onefold.data.hub import download_model
from onefold.recipes import arithmetic, calculator, shapes

RECIPES = Path(__file__).parent
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
SYSTEM = 'Solve it. End with "Answer:" and the number.'


def held_out_accuracy(recipe: Path, folder: Path, stage: str, **options: Any) -> float:
    print(f"\n== held-out accuracy {stage}", file=sys.stderr)
    answers = onefold.generate(
        config=recipe / "generate.yaml",
        prompt_data=folder / "data/test.jsonl",
        output=folder / f"answers-{stage.replace(' ', '-').lower()}.jsonl",
        **options,
    )
    share = statistics.fmean(answer["reward"] for answer in answers)
    print(f"{share:.1%} of {len(answers)} right", file=sys.stderr)
    return share


def post_train(
    recipe: Path,
    folder: Path,
    model: str | Path,
    seed: int,
    system: str,
    random_init: bool,
    tools: Path | None = None,
    **grpo_options: Any,
) -> list[float]:
    """Returns the accuracy before, after SFT and after GRPO. Run again, it resumes."""
    common: dict[str, Any] = {"seed": seed, "system": system}

    def accuracy(stage: str, **model_options: Any) -> float:
        return held_out_accuracy(recipe, folder, stage, tools=tools, **common, **model_options)

    before = accuracy("before", model=model, random_init=random_init)

    print("\n== SFT", file=sys.stderr)
    tuned = onefold.sft(
        config=recipe / "sft.yaml",
        model=model,
        random_init=random_init,
        dataset=folder / "data/sft.jsonl",
        output_dir=folder / "sft",
        resume=(folder / "sft").exists(),
        **common,
    )["final"]
    after_sft = accuracy("after SFT", model=tuned)

    print("\n== GRPO", file=sys.stderr)
    improved = onefold.grpo(
        config=recipe / "grpo.yaml",
        model=tuned,
        prompt_data=folder / "data/grpo.jsonl",
        tools=tools,
        output_dir=folder / "grpo",
        resume=(folder / "grpo").exists(),
        **common,
        **grpo_options,
    )["final"]
    return [before, after_sft, accuracy("after GRPO", model=improved)]


def run_smollm2(folder: Path, seed: int) -> list[float]:
    arithmetic.write_data(
        folder / "data", demonstrations=160, prompts=1000, held_out=200, largest=12, seed=seed
    )
    return post_train(RECIPES / "smollm2", folder, SMOLLM2, seed, SYSTEM, random_init=False)


def write_tiny_model(folder: Path, largest: int, **sizes: int) -> None:
    """Its config and tokenizer, without weights."""
    config = json.loads((RECIPES / "tiny/config.json").read_text()) | sizes
    config["vocab_size"] = arithmetic.write_tokenizer(folder, largest)
    (folder / "config.json").write_text(json.dumps(config))


def run_tiny(folder: Path, seed: int, **grpo_options: Any) -> list[float]:
    arithmetic.write_data(
        folder / "data", demonstrations=1500, prompts=2400, held_out=400, largest=6, seed=seed
    )
    write_tiny_model(folder / "model", largest=6)
    return post_train(
        RECIPES / "tiny", folder, folder / "model", seed, system="", random_init=True, **grpo_options
    )


def run_other_methods(folder: Path, seed: int) -> dict[str, float]:
    """Goes on from the models of `run_tiny`. Returns each method's held-out accuracy."""
    recipe, tuned = RECIPES / "tiny", folder / "sft/final"
    pairs, prompts = folder / "data/pairs.jsonl", folder / "data/grpo.jsonl"
    arithmetic.write_pairs(folder / "data", seed)
    write_tiny_model(
        folder / "student", largest=6, hidden_size=48, intermediate_size=96, num_attention_heads=3
    )

    def train(command: Callable[..., Any], **options: Any) -> Any:
        name = command.__name__
        print(f"\n== {name}", file=sys.stderr)
        run = folder / name
        return command(
            config=recipe / f"{name}.yaml", seed=seed, output_dir=run, resume=run.exists(), **options
        )

    preferred = train(onefold.dpo, model=tuned, dataset=pairs)["final"]
    judge = train(onefold.rm, model=tuned, dataset=pairs)
    teacher = folder / "grpo/final"
    student = train(
        onefold.distill,
        model=folder / "student",
        random_init=True,
        teacher_model=teacher,
        prompt_data=prompts,
    )["final"]
    return {
        "after SFT and DPO": held_out_accuracy(recipe, folder, "after DPO", model=preferred),
        "a smaller student": held_out_accuracy(recipe, folder, "of the student", model=student),
        "a reward model, on pairs": judge["metrics"]["eval/reward_accuracy"],
    }


def run_calculator(folder: Path, seed: int, offline: bool) -> list[float]:
    demonstrations = 12_000 if offline else 120
    calculator.write_data(folder / "data", demonstrations, prompts=100, held_out=100, seed=seed)
    if offline:
        calculator.write_tiny_model(folder / "model")
    else:
        calculator.write_model(folder / "model", download_model("auto", SMOLLM2, with_weights=True))
    recipe = calculator.FOLDER / ("tiny" if offline else "smollm2")
    system = "" if offline else SYSTEM
    return post_train(recipe, folder, folder / "model", seed, system, offline, calculator.FOLDER / "tool.py")


def run_shapes(folder: Path, seed: int, is_shuffled: bool = False) -> list[float]:
    shapes.write_data(folder / "data", seed, is_shuffled)
    shapes.write_model(folder / "model")
    return post_train(shapes.FOLDER, folder, folder / "model", seed, system="", random_init=True)


def smollm2_is_available() -> bool:
    try:
        download_model("auto", SMOLLM2, with_weights=True)
    except onefold.RefusedError as error:
        print(f"{SMOLLM2}: {error}.\nRunning the offline recipe instead.", file=sys.stderr)
        return False
    return True


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser("onefold quickstart", description=__doc__)
    parser.add_argument("--offline", action="store_true", help="train a tiny model from random weights")
    variant = parser.add_mutually_exclusive_group()
    variant.add_argument("--tools", action="store_true", help="teach it to call a calculator instead")
    variant.add_argument("--images", action="store_true", help="offline, with questions about drawn shapes")
    variant.add_argument(
        "--all-methods", action="store_true", help="offline, with DPO, a reward model and distillation too"
    )
    parser.add_argument("--seed", type=int, default=42)
    parser.add_argument("--output-dir", type=Path, help="default: runs/quickstart, with a suffix by variant")
    args = parser.parse_args(arguments)

    offline = args.offline or args.all_methods or args.images or not smollm2_is_available()
    suffix = "-images" if args.images else "-tools" * args.tools + "-offline" * offline
    folder = args.output_dir or Path(f"runs/quickstart{suffix}")
    start = time.monotonic()
    if args.tools:
        accuracies = run_calculator(folder, args.seed, offline)
    elif args.images:
        accuracies = run_shapes(folder, args.seed)
    else:
        accuracies = (run_tiny if offline else run_smollm2)(folder, args.seed)
    results = dict(zip(["before", "after SFT", "after GRPO"], accuracies, strict=True))
    if args.all_methods:
        results |= run_other_methods(folder, args.seed)
    name = "a tiny model from random weights (offline recipe)" if offline else SMOLLM2
    print(f"\nHeld-out accuracy of {name}")
    for stage, accuracy in results.items():
        print(f"  {stage:<{max(map(len, results)) + 2}}{accuracy:6.1%}")
    print(
        f"That took {(time.monotonic() - start) / 60:.1f} minutes. The model is in {folder / 'grpo/final'},"
        f"\nand {folder / 'grpo/report.html'} shows how it learnt."
    )


if __name__ == "__main__":
    try:
        main(sys.argv[1:])
    except onefold.OnefoldError as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit("stopped; run it again to resume")
