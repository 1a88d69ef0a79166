"""Post-training for language models. Each function is the command of the same name.

Options are keyword arguments: `onefold.sft(model="Qwen/Qwen3-0.6B", dataset="train.jsonl", lr=1e-4)`.
"""

from onefold.api import (
    bench,
    chat,
    compare,
    distill,
    doctor,
    dpo,
    export,
    generate,
    grade,
    grpo,
    inspect,
    plan,
    report,
    rm,
    score,
    serve,
    sft,
)
from onefold.errors import FailedError, Interrupted, OnefoldError, RefusedError

__version__ = "0.1.0"
__all__ = [
    "FailedError",
    "Interrupted",
    "OnefoldError",
    "RefusedError",
    "bench",
    "chat",
    "compare",
    "distill",
    "doctor",
    "dpo",
    "export",
    "generate",
    "grade",
    "grpo",
    "inspect",
    "plan",
    "report",
    "rm",
    "score",
    "serve",
    "sft",
]
