"""The bytes that the vendor's ops read and write, where they touch only a part of an operand."""

import itertools

from stand_ins.ascend.formulas.experts import group_ends
from stand_ins.traffic import size_of


def npu_fused_infer_attention_score(query, key, actual_seq_lengths_kv, **_):
    keys = sum(actual_seq_lengths_kv) * size_of(key[0, 0])
    return [size_of(query), keys, keys], [size_of(query)]


def npu_scatter_pa_kv_cache(key, value, slot_mapping, **_):
    return [size_of(key), size_of(value), size_of(slot_mapping)], [size_of(key), size_of(value)]


def npu_scatter_nd_update_(indices, updates, **_):
    return [size_of(indices), size_of(updates)], [size_of(updates)]


def npu_recurrent_gated_delta_rule(query, key, value, state, **_):
    states = len(query) * size_of(state[0])
    return [size_of(query), size_of(key), size_of(value), states], [size_of(value), states]


def npu_grouped_matmul(x, weight, group_list, group_type, group_list_type=0, **_):
    (x,), (weight,) = x, weight
    if group_type != 0:
        return None
    ends = group_ends(group_list, group_list_type)
    used = sum(end > begin for begin, end in itertools.pairwise([0, *ends]))
    return [ends[-1] * size_of(x[0]), used * size_of(weight[0])], [ends[-1] * size_of(weight[0, 0])]
