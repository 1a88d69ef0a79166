"""What a card would refuse, or answer with undefined values."""

import os

import torch

ALLOWED = set(os.environ.get("STAND_IN_ALLOWS", "").split(","))


def require(condition, rule):
    if not condition:
        raise RuntimeError(f"stand-in: {rule}")


def require_one_dtype(*tensors):
    require(len({tensor.dtype for tensor in tensors}) == 1, "the dtypes differ")


def require_16_bits(*tensors):
    require_one_dtype(*tensors)
    require(tensors[0].dtype == torch.bfloat16 or "fp32_inputs" in ALLOWED, "the op takes no float32")


def require_int32(*tensors):
    require(all(tensor.dtype == torch.int32 for tensor in tensors), "the indices are not int32")


def require_dense(*tensors):
    require(all(tensor.is_contiguous() for tensor in tensors), "the op takes contiguous tensors only")


def require_within(indices, begin, end):
    """No kernel checks this."""
    require(((begin <= indices) & (indices < end)).all(), "an index is out of range")


def undefined(*shape):
    return torch.full(shape, torch.nan)


def repeated(indices):
    """Those that occur twice or more. What a kernel writes there is undefined."""
    values, counts = indices.unique(return_counts=True)
    return values[counts > 1]
