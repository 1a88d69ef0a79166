"""The recurrent form of the gated delta rule."""

import torch

from stand_ins.ascend.formulas import limits
from stand_ins.ascend.formulas.limits import require


def npu_recurrent_gated_delta_rule(
    query, key, value, state, beta, scale, actual_seq_lengths, ssm_state_indices, g
):
    (tokens, key_heads, key_size), (_, heads, value_size) = key.shape, value.shape
    limits.require_16_bits(query, key, value, beta)
    require(state.dtype == torch.bfloat16 or "fp32_states" in limits.ALLOWED, "the state is not bfloat16")
    require(g.dtype == torch.float32, "g is not float32")
    limits.require_int32(actual_seq_lengths, ssm_state_indices)
    limits.require_dense(state)
    require(query.shape == key.shape and beta.shape == g.shape == (tokens, heads), "wrong shapes")
    require(state.shape[1:] == (heads, value_size, key_size), "a state is [Nv, Dv, Dk]")
    require(heads % key_heads == 0 and max(heads, key_size, value_size) <= 256, "wrong heads")
    require(0 < tokens <= len(state), "there are fewer states than tokens")
    require(actual_seq_lengths.tolist() == [1] * tokens, "only one token a sequence is simulated")
    limits.require_within(ssm_state_indices, 0, len(state))

    query, key = (x.float().repeat_interleave(heads // key_heads, 1)[..., None] for x in (query, key))
    alpha, beta = g.exp()[..., None, None], beta.float()[..., None, None]
    kept = alpha * (torch.eye(key_size) - beta * key @ key.mT)
    new = state[ssm_state_indices].float() @ kept + beta * value.float()[..., None] @ key.mT
    state[ssm_state_indices] = new.to(state.dtype)
    return (new @ query)[..., 0] * scale
