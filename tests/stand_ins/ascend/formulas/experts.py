"""Choosing experts, sorting rows by expert, the experts' products, and the weighted sum of their rows."""

import itertools

import torch

from stand_ins.ascend.formulas import limits
from stand_ins.ascend.formulas.limits import require

_ALONG_ROWS, _ALONG_DEPTH = 0, 2
_COUNTS = 1


def group_ends(group_list, group_list_type):
    return (group_list.cumsum(0) if group_list_type == _COUNTS else group_list).tolist()


def npu_moe_gating_top_k_softmax_v2(x, k, renorm):
    require(0 < k <= min(x.shape[-1], 1024) and renorm in (0, 1), "k or renorm is out of range")
    scores, experts = (x.float() if renorm else x.float().softmax(-1)).sort(descending=True, stable=True)
    return scores[..., :k].softmax(-1) if renorm else scores[..., :k], experts[..., :k]


def npu_moe_gating_top_k(
    x, k, bias, k_group, group_count, group_select_mode, norm_type, routed_scaling_factor, eps
):
    size = x.shape[1] // group_count
    require(group_select_mode == norm_type == 1, "only sigmoids in groups of their two best are simulated")
    require(size > 2 and size * group_count == x.shape[1] <= 2048, "the groups do not divide the experts")
    require(k_group <= group_count and 1 <= k <= k_group * size, "k or k_group is out of range")
    limits.require_one_dtype(x, bias)
    scores = x.float().sigmoid()
    biased = (scores + bias).view(len(x), group_count, size)
    for row, order in enumerate(biased.topk(2).values.sum(2).argsort(descending=True, stable=True)):
        biased[row, order[k_group:]] = -torch.inf
    experts = biased.flatten(1).argsort(descending=True, stable=True)[:, :k]
    weights = scores.gather(1, experts)
    return weights / (weights.sum(1, keepdim=True) + eps) * routed_scaling_factor, experts


def npu_moe_init_routing_v2(
    x,
    expert_idx,
    active_num,
    expert_num,
    expert_tokens_num_type,
    expert_tokens_num_flag,
    quant_mode,
    active_expert_range,
):
    """Entries count row by row through `expert_idx`, and each gets its place among the sorted rows, or -1."""
    first, end = active_expert_range or (0, expert_num)
    limits.require_int32(expert_idx)
    require(x.dim() == expert_idx.dim() == 2 and len(x) == len(expert_idx), "wrong shapes")
    require(0 <= first < end <= expert_num <= 10240, "the experts are out of range")
    require(quant_mode == -1 and active_num in (-1, 0, expert_idx.numel()), "only plain rows are simulated")
    require(expert_tokens_num_flag and expert_tokens_num_type == _COUNTS, "only counts are simulated")
    limits.require_within(expert_idx, 0, expert_num)

    experts = expert_idx.flatten()
    order = experts.argsort(stable=True)
    order = order[(first <= experts[order]) & (experts[order] < end)]
    rows = limits.undefined(len(experts), x.shape[1])
    rows[: len(order)] = x[order // expert_idx.shape[1]]
    places = torch.full((len(experts),), -1)
    places[order] = torch.arange(len(order))
    return rows, places, experts.bincount(minlength=expert_num)[first:end]


def npu_grouped_matmul(x, weight, group_list, split_item, group_type, group_list_type):
    (x,), (weight,) = x, weight
    require(split_item in (2, 3) and group_type in (_ALONG_ROWS, _ALONG_DEPTH), "that is not simulated")
    require(group_list.dtype == torch.int64 and len(group_list) <= 1024, "wrong group list")
    require(group_list_type != _COUNTS or len(group_list) > 1, "a list of counts may not have one entry")
    require(
        x.numel() > 0 and max(weight.shape[-2:] if group_type == 0 else [len(x)]) < 1 << 16, "wrong sizes"
    )
    limits.require_one_dtype(x, weight)
    ends = group_ends(group_list, group_list_type)
    require([0, *ends] == sorted([0, *ends]), "a group has fewer than no rows")
    groups = [slice(*pair) for pair in itertools.pairwise([0, *ends])]

    if group_type == _ALONG_ROWS:
        require(x.is_contiguous(), "x may not be transposed")
        require(ends[-1] <= len(x), "the groups have more rows than x")
        output = limits.undefined(len(x), weight.shape[2])
        for rows, matrix in zip(groups, weight, strict=True):
            output[rows] = x[rows].float() @ matrix.float()
        return output
    require(x.T.is_contiguous() and weight.is_contiguous(), "x must be transposed, and the weight not")
    require(ends[-1] == len(weight), "the groups do not cover the rows")
    output = limits.undefined(len(groups), len(x), weight.shape[1])
    for index, rows in enumerate(groups):
        if rows.stop > rows.start:
            output[index] = x[:, rows].float() @ weight[rows].float()
    return output


def npu_grouped_matmul_add_(input, x, weight, group_list):
    require(input.dtype == torch.float32 and x.dtype in (torch.bfloat16, torch.float16), "wrong dtypes")
    require(group_list.dtype == torch.int64 and len(group_list) <= 1024, "wrong group list")
    require(
        input.shape == (len(group_list), x.shape[1], weight.shape[1]) and len(x) == len(weight),
        "wrong shapes",
    )
    require(x.numel() > 0 and max(input.shape[1:]) < 1 << 16, "wrong sizes")
    limits.require_one_dtype(x, weight)
    ends = [0, *group_list.tolist()]
    require(ends == sorted(ends) and ends[-1] <= len(x), "the groups do not lie within the rows")
    for matrix, (begin, end) in zip(input, itertools.pairwise(ends), strict=True):
        matrix += x[begin:end].float().T @ weight[begin:end].float()
    return input


def npu_moe_finalize_routing(expanded_permuted_rows, skip1, scales, expanded_src_to_dst_row, drop_pad_mode):
    rows, places = expanded_permuted_rows, expanded_src_to_dst_row
    drops, is_by_row = drop_pad_mode in (1, 3), drop_pad_mode in (2, 3)
    require(rows.dim() == 2 + drops, "the rows are [E, C, H] where some may be dropped, and else 2-D")
    require(places.shape == (scales.numel(),), "wrong shapes")
    limits.require_one_dtype(rows, scales, *[] if skip1 is None else [skip1])
    limits.require_int32(places)
    rows = rows.flatten(0, -2).float()
    limits.require_within(places, -1 if drops else 0, len(rows))

    places = places.view(scales.shape) if is_by_row else places.view(scales.T.shape).T
    total = (rows[places] * scales[..., None]).where(places[..., None] >= 0, 0).sum(1)
    return total if skip1 is None else total + skip1
