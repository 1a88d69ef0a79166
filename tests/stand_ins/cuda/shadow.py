"""Enters CUDA's shadow, with formulas for the ops that have no CPU kernel."""

import os

import torch

from stand_ins.shadow import Shadow, by_name, gradients_of, load_driver
from stand_ins.traffic import size_of

aten = torch.ops.aten


def attention(
    query,
    key,
    value,
    query_starts,
    key_starts,
    is_causal,
    scale=None,
    window_size_left=None,
    window_size_right=None,
):
    """Of packed sequences, in fp32, with the mask aligned to the last key."""
    outputs = []
    for index in range(len(query_starts) - 1):
        queries, keys = (slice(*starts[index : index + 2].tolist()) for starts in (query_starts, key_starts))
        q, k, v = (part.float().transpose(0, 1) for part in (query[queries], key[keys], value[keys]))
        mask = torch.ones(q.shape[1], k.shape[1], dtype=torch.bool).tril(k.shape[1] - q.shape[1])
        if window_size_left is not None and window_size_left >= 0:
            assert window_size_right == 0
            mask = mask.triu(k.shape[1] - q.shape[1] - window_size_left)
        output = torch.nn.functional.scaled_dot_product_attention(
            q, k, v, mask if is_causal else None, scale=scale, enable_gqa=True
        )
        outputs.append(output.transpose(0, 1))
    return torch.cat(outputs)


def flash_attention(
    query, key, value, query_starts, key_starts, _q, _k, _dropout, is_causal, _mask, **settings
):
    return attention(query, key, value, query_starts, key_starts, is_causal, **settings)


def flash_attention_backward(gradient, query, key, value, *others, **settings):
    query_starts, key_starts, is_causal = others[2], others[3], others[7]
    return gradients_of(
        lambda *inputs: attention(*inputs, query_starts, key_starts, is_causal, **settings),
        (query, key, value),
        gradient,
    )


def rms_norm(x, _shape, weight, epsilon):
    inverse = (x.float().square().mean(-1, keepdim=True) + epsilon).rsqrt()
    return x * inverse * weight, inverse


def rms_norm_backward(gradient, x, _shape, inverse, weight, _wanted):
    unit, passed = x * inverse, gradient.float() * weight
    along_unit = unit * (passed * unit).mean(-1, keepdim=True)
    return inverse * (passed - along_unit), (gradient * unit).flatten(0, -2).sum(0)


def addmm_out(addend, left, right, _dtype, out, **factors):
    return out.copy_(torch.addmm(addend.float(), left.float(), right.float(), **factors))


FLASH = (aten._flash_attention_forward.default, aten._flash_attention_backward.default)
FORMULAS = {
    FLASH[0]: flash_attention,
    FLASH[1]: flash_attention_backward,
    aten._fused_rms_norm.default: rms_norm,
    aten._fused_rms_norm_backward.default: rms_norm_backward,
    aten.mm.dtype: lambda left, right, _dtype: left.float() @ right.float(),
    aten.addmm.dtype_out: addmm_out,
    aten.histc.default: lambda x, *bins: x.float().histc(*bins),
}


class CudaShadow(Shadow):
    device_type = "cuda"

    def current_stream(self):
        torch.cuda.init()
        return torch._C._cuda_getCurrentRawStream(torch._C._cuda_getDevice())

    def formula(self, op):
        return FORMULAS.get(op)

    def call_vendor(self, op, args, kwargs):
        """Flash attention takes no fp32. Here it does, so that a job can be compared with the CPU's."""
        if op not in FLASH or args[0].dtype != torch.float32:
            return op(*args, **kwargs)
        narrow = 3 if op is FLASH[0] else 5  # the leading arguments, which have the query's dtype
        results = op(*(tensor.bfloat16() for tensor in args[:narrow]), *args[narrow:], **kwargs)
        return tuple(tensor.float() if tensor.dtype == torch.bfloat16 else tensor for tensor in results)

    def traffic(self, op, args, kwargs, result):
        read, written = super().traffic(op, args, kwargs, result)
        if op is aten._grouped_mm.default and args[1].dim() == 3:  # an expert with no rows is not read
            ends = by_name(op, args, kwargs)["offs"]
            read[1] = size_of(args[1][0]) * int(ends.diff(prepend=ends.new_zeros(1)).count_nonzero())
        return read, written


if os.environ.get("CUDA_VISIBLE_DEVICES") != "":
    # For the bench's peers: there is no cuDNN here, and no formula for torch's other attention kernels.
    torch.backends.cudnn.enabled = False
    torch.backends.cuda.enable_cudnn_sdp(False)
    torch.backends.cuda.enable_flash_sdp(False)
    torch.backends.cuda.enable_mem_efficient_sdp(False)
    CudaShadow(load_driver("libcuda.so.1")).__enter__()
