"""Packed attention for training, paged attention for decoding, and the store into its pages."""

import itertools

import torch
from torch.nn.functional import scaled_dot_product_attention

from stand_ins.ascend.faults import PLANTED
from stand_ins.ascend.formulas import limits
from stand_ins.ascend.formulas.limits import require
from stand_ins.shadow import gradients_of

_FROM_TOP_LEFT, _FROM_BOTTOM_RIGHT, _BAND = 2, 3, 4


def _packed(query, key, value, query_ends, key_ends, is_masked, sparse_mode, band, scale):
    spans = ([slice(*pair) for pair in itertools.pairwise([0, *ends])] for ends in (query_ends, key_ends))
    scale = 1.0 if "scale_is_1" in PLANTED else scale
    outputs = []
    for queries, keys in zip(*spans, strict=True):
        q, k, v = (x.float().transpose(0, 1)[None] for x in (query[queries], key[keys], value[keys]))
        rows, columns = torch.arange(q.shape[2])[:, None], torch.arange(k.shape[2])
        seen = columns <= rows + (len(columns) - len(rows) if sparse_mode == _FROM_BOTTOM_RIGHT else 0)
        if sparse_mode == _BAND:
            ahead = columns - rows - (len(columns) - len(rows))
            seen = (-band[0] <= ahead) & (ahead <= band[1])
        if "mask_ends_at_512" in PLANTED:
            seen |= (columns > 512) & (rows >= 512)
        output = scaled_dot_product_attention(
            q, k, v, seen if is_masked else None, scale=scale, enable_gqa=True
        )
        outputs.append(output[0].transpose(0, 1))
    return torch.cat(outputs)


def npu_fusion_attention(
    query,
    key,
    value,
    head_num,
    input_layout,
    atten_mask,
    scale,
    actual_seq_qlen,
    actual_seq_kvlen,
    sparse_mode,
    pre_tockens,
    next_tockens,
):
    require(input_layout == "TND" and head_num == query.shape[1], "only the layout TND is simulated")
    limits.require_one_dtype(query, key, value)
    require(head_num <= 256 and query.shape[2] <= 768, "too many heads, or too large ones")
    require(len(actual_seq_qlen) == len(actual_seq_kvlen) <= 1024, "too many sequences")
    require(actual_seq_qlen[0] > 0, "the lengths have no leading 0")
    require((actual_seq_qlen[-1], actual_seq_kvlen[-1]) == (len(query), len(key)), "wrong lengths")
    is_masked = atten_mask is not None
    if is_masked:
        is_causal = sparse_mode in (_FROM_TOP_LEFT, _FROM_BOTTOM_RIGHT, _BAND)
        require(is_causal and atten_mask.shape == (2048, 2048), "the mask is not compressed")
        require(atten_mask[0, 1] and not atten_mask[1, :2].any(), "true means masked")
    band = (pre_tockens, next_tockens)
    return _packed(query, key, value, actual_seq_qlen, actual_seq_kvlen, is_masked, sparse_mode, band, scale)


def npu_fusion_attention_grad(
    query,
    key,
    value,
    dy,
    atten_mask,
    scale_value,
    actual_seq_qlen,
    actual_seq_kvlen,
    sparse_mode,
    pre_tockens,
    next_tockens,
    **_saved,
):
    band = (pre_tockens, next_tockens)
    settings = (actual_seq_qlen, actual_seq_kvlen, atten_mask is not None, sparse_mode, band, scale_value)
    return gradients_of(lambda *inputs: _packed(*inputs, *settings), (query, key, value), dy)


def npu_fused_infer_attention_score(
    query,
    key,
    value,
    actual_seq_lengths_kv,
    block_table,
    num_heads,
    scale,
    input_layout,
    num_key_value_heads,
    block_size,
    query_rope,
    key_rope,
):
    kv_heads = num_key_value_heads or num_heads
    size = query.shape[-1] // num_heads
    blocks = [-(-length // block_size) for length in actual_seq_lengths_kv]
    require(input_layout == "BSH" and query.shape[1] == 1, "only decoding in the layout BSH is simulated")
    limits.require_16_bits(query, key, value)
    limits.require_int32(block_table)
    limits.require_dense(query, key, value, block_table)
    require(num_heads <= 256 and size <= 512, "too many heads, or too large ones")
    require(
        num_heads % kv_heads == 0 and (num_heads // kv_heads <= 64 or query_rope is not None),
        "too many heads share their keys",
    )
    require(key.shape == value.shape == (len(key), block_size, kv_heads * size), "the pool has another shape")
    require(block_size % 16 == 0 and block_size <= 512, "a block has a multiple of 16 tokens, up to 512")
    require(key.shape[2] < 1 << 16 and key.numel() < 1 << 31, "the pool is too large")
    require(len(block_table) == len(blocks) == len(query), "each row needs a table and a length")
    require(
        min(actual_seq_lengths_kv) >= 0 and max(blocks) <= block_table.shape[1], "a length is out of range"
    )
    require(sum(blocks) <= len(key), "the pool has fewer blocks than the sequences have together")
    require((query_rope is None) == (key_rope is None), "the rotary parts come together")
    if query_rope is not None:
        limits.require_16_bits(query, query_rope, key_rope)
        limits.require_dense(query_rope, key_rope)
        require(num_heads in (32, 64, 128) and kv_heads == 1, "latents need 32, 64 or 128 heads")
        sizes = (size, query_rope.shape[2] / num_heads, key_rope.shape[2])
        require(sizes == (512, 64, 64), "a latent has 512 dimensions, and 64 rotary ones")

    output = torch.zeros(query.shape)
    for row, length in enumerate(actual_seq_lengths_kv):
        if length == 0:
            continue
        table = block_table[row, : blocks[row]]
        limits.require_within(table, 0, len(key))
        # It reads whole blocks, so a NaN beyond a row's length spreads.
        keys, values = (pool[table].float().view(-1, kv_heads, size) for pool in (key, value))
        scores = query[row].float().view(kv_heads, -1, size) @ keys.permute(1, 2, 0) * scale
        if query_rope is not None:
            scores += query_rope[row].float().view(-1, 64) @ key_rope[table].float().view(-1, 64).T * scale
        if not ("decode_reads_on_after_512" in PLANTED and length > 512):
            scores[..., length:] = -torch.inf
        output[row] = (scores.softmax(2) @ values.transpose(0, 1)).flatten()
    return output


def npu_scatter_pa_kv_cache(key, value, key_cache, value_cache, slot_mapping, cache_mode):
    require(cache_mode in (None, "Norm"), "the caches are not in the NZ format")
    limits.require_one_dtype(key, value, key_cache, value_cache)
    limits.require_dense(key, value, key_cache, value_cache, slot_mapping)
    require(slot_mapping.dtype in (torch.int32, torch.int64), "the slots are not integers")
    for rows, cache in ((key, key_cache), (value, value_cache)):
        require(cache.dim() == 4 and rows.shape == (*slot_mapping.shape, *cache.shape[2:]), "wrong shapes")
        slots = cache.flatten(0, 1)
        limits.require_within(slot_mapping, 0, len(slots))
        slots[slot_mapping] = rows
        slots[limits.repeated(slot_mapping)] = torch.nan
