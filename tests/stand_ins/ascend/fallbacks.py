"""Finds the work in a trace that would not run on the AI cores of a 910B or 910C."""

import math
import re

from stand_ins.trace import Event

_INTEGERS = {"i8", "i16", "i32", "i64", "u8", "bool"}
_ALL = _INTEGERS | {"f16", "bf16", "f32"}
# Kernels, without "aclnn" and "Inplace", and the dtypes of their first tensor that CANN 9.1 gives to the AI
# CPU: a few general cores, many times slower. From the dispatch in its ops-math and ops-nn.
_BY_FIRST_DTYPE = {
    r"(Left|Right)Shifts?|SearchSorteds?|Bincount|TriangularSolve|Inverse|Multinomial\w*|Unique\w*": _ALL,
    r"Sort|Argsort|Topk|Kthvalue": _INTEGERS,
    r"Scatter(Add|Value)?": {"i16", "i64", "bool"},
    r"MaskedFill(Scalar|Tensor)": {"i16", "i64", "u8"},
    r"BitwiseNot": {"i8", "i32", "i64", "u8"},
    r"Bitwise(And|Or|Xor)(Scalar|Tensor)": {"i8", "u8"},
    r"FloorDivides?|DivMods?|PowTensor(Scalar|Tensor)": {"i16", "i64"},
    r"IndexAdd(V2)?": {"i8", "i64", "u8", "bool"},
    r"IndexCopy": {"i8", "i16", "u8", "bool"},
    r"Gather": {"bool"},
    r"ArgM(ax|in)": {"i8", "i16", "u8"},
}
_TENSOR = re.compile(r"(\w+)\[([\d,]*)\]")
# A result that the host asked for. Any other op that copies to the host goes on there.
_READS = re.compile(r"aten\.(copy_|_to_copy|to|_local_scalar_dense|equal)\.")


def _count(sizes):
    return math.prod(map(int, filter(None, sizes.split(","))))


def _is_on_ai_cpu(kernel, operands):
    name = kernel.removeprefix("aclnn").removeprefix("Inplace")
    tensors = _TENSOR.findall(operands)
    if not tensors:
        return False
    (first, sizes), (last, _) = tensors[0], tensors[-1]
    if name in ("Cumsum", "CumsumV2"):
        return last not in ("f16", "bf16", "f32", "i32")
    if name in ("Index", "IndexPutImpl"):
        indices = _TENSOR.findall(re.search(r"\{.*\}", operands)[0])
        indices = {(dtype, shape) for dtype, shape in indices if shape != "0"}
        return len({shape for _, shape in indices}) > 1 or any(dtype == "bool" for dtype, _ in indices)
    if name == "Gather" and first in ("i8", "u8", "i16", "i64"):  # Only the other dtypes take any size.
        return _count(sizes) * int(first[1:]) // 8 > 3000 << 10 and _count(tensors[1][1]) > 2000
    return any(first in dtypes and re.fullmatch(names, name) for names, dtypes in _BY_FIRST_DTYPE.items())


def with_fallbacks(events):
    """The same, with a `fallback` event after each such kernel or copy."""
    result, op = [], None
    for event in events:
        result.append(event)
        if event.kind in ("op", "done"):
            op = event.name if event.kind == "op" else None
        elif event.kind == "kernel" and _is_on_ai_cpu(event.name, event.detail):
            result.append(Event("fallback", "ai_cpu", 0, f"{event.name} {event.detail}"))
        elif (event.kind, event.name) == ("copy", "to_host") and op and not _READS.match(op):
            result.append(Event("fallback", "host", 0, op))
    return result
