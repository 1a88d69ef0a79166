"""The two rewards that ms-swift's examples name most. Being classes, they are given plain text."""

import re
from typing import Any

_ANSWER = re.compile("<answer>(.*?)</answer>", re.DOTALL)
_THOUGHT_AND_ANSWER = re.compile(r"<think>.*</think>\s*<answer>.*</answer>", re.DOTALL)


class Accuracy:
    """1 if Math-Verify finds the solution within <answer> tags or, without them, in a box."""

    def __call__(self, completions: list[str], label: list[Any], solution: Any = None) -> list[float]:
        truths = solution or label
        if None in truths:
            raise KeyError("solution")
        return [float(_is_right(text, str(truth))) for text, truth in zip(completions, truths, strict=True)]


class Format:
    def __call__(self, completions: list[str]) -> list[float]:
        return [float(bool(_THOUGHT_AND_ANSWER.fullmatch(text))) for text in completions]


def _is_right(text: str, truth: str) -> bool:
    import math_verify

    def parsed(whole: str, **rules: Any) -> Any:
        tagged = _ANSWER.search(whole)
        return math_verify.parse(
            tagged[1].strip() if tagged else whole, extraction_mode="first_match", **({} if tagged else rules)
        )

    anchored = math_verify.LatexExtractionConfig(boxed_match_priority=0, try_extract_without_anchor=False)
    return bool(math_verify.verify(parsed(truth), parsed(text, extraction_config=[anchored])))


accuracy = Accuracy
format = Format
