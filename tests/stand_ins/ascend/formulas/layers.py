"""Norms, SwiGLU, rotary and scatter, and the ops of ATen that only the NPU has or that differ there."""

import torch

from stand_ins.ascend.faults import PLANTED
from stand_ins.ascend.formulas import limits
from stand_ins.ascend.formulas.limits import require
from stand_ins.shadow import gradients_of


def _normed(x, gamma, epsilon):
    require(x.numel() > 0 and x.dim() <= 8, "the norm takes up to 8 dimensions, none of them empty")
    require(gamma.shape == x.shape[-1:], "only a norm over the last dimension is simulated")
    inverse = (x.float().square().mean(-1, keepdim=True) + epsilon).rsqrt()
    return x * inverse * gamma, inverse


def npu_rms_norm(input, gamma, epsilon):
    require(input.dim() >= 2, "the norm takes 2 dimensions or more")
    require(gamma.dtype in (input.dtype, torch.float32), "the dtypes differ")
    return _normed(input, gamma, epsilon)


def npu_rms_norm_backward(dy, input, gamma, rstd):
    unit, passed = input * rstd, dy.float() * gamma
    of_gamma = (dy * unit).flatten(0, -2).sum(0) * ("norm_has_no_weight_gradient" not in PLANTED)
    return rstd * (passed - unit * (passed * unit).mean(-1, keepdim=True)), of_gamma


def npu_gemma_rms_norm(input, gamma, epsilon):
    require(input.dim() >= 2, "the norm takes 2 dimensions or more")
    limits.require_one_dtype(input, gamma)
    limits.require_dense(input, gamma)
    return _normed(input, 1 + gamma.float(), epsilon)


def npu_add_rms_norm(x1, x2, gamma, epsilon):
    require(x1.shape == x2.shape, "the terms have two shapes")
    limits.require_one_dtype(x1, x2, gamma)
    total = x1.float() + x2
    return *_normed(total, gamma, epsilon), total


def npu_swiglu(input, dim):
    require(input.numel() > 0 and input.shape[dim] % 2 == 0, "SwiGLU takes two halves that are not empty")
    limits.require_dense(input)
    first, second = input.float().chunk(2, dim)
    return first * first.sigmoid() * second


def npu_swiglu_backward(grad_output, input, dim):
    return gradients_of(lambda x: npu_swiglu(x, dim), [input], grad_output)


def npu_rotary_mul(input, r1, r2):
    require(input.dim() == 4, "rotary takes four dimensions")
    batch, tokens, heads, size = input.shape
    require(size % 2 == 0 and size < 896 and max(batch, heads) < 1000, "rotary's input is too large")
    require(r1.shape == r2.shape == (1, tokens, 1, size), "only tables that are 1S1D are simulated")
    limits.require_one_dtype(input, r1, r2)
    first, second = input.float().chunk(2, -1)
    return r1 * input.float() + r2 * torch.cat([-second, first], -1)


def npu_scatter_nd_update_(input, indices, updates):
    dtypes = (torch.float32, torch.float16, torch.bfloat16, torch.bool, torch.int8, torch.int64)
    require(input.dtype in dtypes, f"the scatter takes no {input.dtype}")
    limits.require_one_dtype(input, updates)
    require(indices.dim() >= 2 and indices.dtype in (torch.int32, torch.int64), "wrong indices")
    depth = indices.shape[-1]
    require(updates.shape == (*indices.shape[:-1], *input.shape[depth:]), "the updates have another shape")
    limits.require_within(indices, 0, torch.tensor(input.shape[:depth]))
    input[indices.unbind(-1)] = updates
    return input


def npu_gather_backward(grad, self_size, dim, index, **_):
    return torch.zeros(self_size).scatter_add_(dim, index, grad.float())


def matmul_backward(grad, self, other, mask):
    """A side that was broadcast is left for autograd to sum, unless it is a matrix on the right."""
    if other.dim() > 2:
        self, other = (x.expand(*grad.shape[:-2], *x.shape[-2:]) for x in (self, other))
    gradients = gradients_of(torch.matmul, (self, other), grad)
    return [gradient if is_wanted else None for gradient, is_wanted in zip(gradients, mask, strict=True)]
