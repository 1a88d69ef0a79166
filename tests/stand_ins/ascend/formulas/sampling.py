"""Top-k and top-p."""

import torch

from stand_ins.ascend.formulas import limits
from stand_ins.ascend.formulas.limits import require


def npu_top_k_top_p_sample(logits, top_k, top_p, is_need_logits, top_k_guess):
    """The likeliest word, and the logits with -inf for the words that are cut. Ties are cut by position."""
    del top_k_guess  # It changes only the speed.
    rows, words = logits.shape
    require(rows > 0 and 0 < words <= 1 << 20 and top_k.shape == top_p.shape == (rows,), "wrong shapes")
    limits.require_one_dtype(logits, top_p)
    limits.require_int32(top_k)

    ordered, order = logits.float().sort(descending=True, stable=True)
    top_k, top_p, rank = top_k[:, None], top_p.float()[:, None], torch.arange(words)
    ordered[(top_k >= 1) & (top_k <= 1024) & (rank >= top_k)] = -torch.inf  # Any other k is ignored.
    shares = ordered.softmax(1)
    ordered[(top_p < 1) & (rank > 0) & (shares.cumsum(1) - shares >= top_p)] = -torch.inf
    kept = torch.empty(rows, words).scatter_(1, order, ordered)
    return order[:, 0], kept if is_need_logits else limits.undefined(rows, words)
