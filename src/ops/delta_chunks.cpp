#include <bit>

#include <ATen/ops/bmm.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/stack.h>

#include "ops/autograd.h"
#include "ops/delta_rule.h"

namespace onefold::ops {

// The delta rule by chunks. Within one that starts from the state S, let D[i, j] be the decay from token j to
// token i, g the decays from its start, e those to its end, and let a vector scale the rows of a matrix:
//
//   U  = (I + A)^-1 beta (V - g K S)    the corrections, where A is beta K K^T * D below the diagonal
//   O  = g Q S + (Q K^T * D) U
//   S' = g[last] S + (e K)^T U
//
// S' is linear in S, so going from chunk to chunk takes one product. All else is done for all chunks at once.
namespace {

// The tile of an NPU's matrix unit.
constexpr int64_t kSmallestBlock = 16;

// (I + A)^-1 for the part A of `matrices` below the diagonal, by inverting ever larger diagonal blocks. That
// takes only products and, unlike the power series, stays accurate when keys repeat.
Tensor unit_lower_inverse(const Tensor& matrices) {
  const int64_t size = matrices.size(2);
  if (size > kSmallestBlock) {
    const auto quarter = [&](const Tensor& of, int64_t row, int64_t column) {
      return of.chunk(2, 1)[row].chunk(2, 2)[column];
    };
    const Tensors halves =
        unit_lower_inverse(at::cat({quarter(matrices, 0, 0), quarter(matrices, 1, 1)})).chunk(2);
    const Tensor inverse = matrices.new_zeros(matrices.sizes());
    for (const int64_t half : {0, 1}) quarter(inverse, half, half).copy_(halves[half]);
    quarter(inverse, 1, 0).sub_(halves[1].bmm(quarter(matrices, 1, 0)).bmm(halves[0]));
    return inverse;
  }
  // Small blocks stay in their matrix. Mask 0 is the diagonal, and mask n picks what joins blocks of 2^(n-1).
  const auto levels = static_cast<int64_t>(std::bit_width<uint64_t>(size));
  std::vector<float> values(levels * size * size);
  for (int64_t i = 0; i < size; ++i) {
    for (int64_t j = 0; j <= i; ++j) {
      const auto level = static_cast<int64_t>(std::bit_width(static_cast<uint64_t>(i ^ j)));
      values[(((level * size) + i) * size) + j] = level == 0 ? 1 : -1;
    }
  }
  const Tensors masks = to_tensor(values, matrices.device()).view({levels, size, size}).unbind();
  if (levels == 1) return masks[0].expand_as(matrices);
  const Tensor inverse = masks[0].addcmul(matrices, masks[1]);
  for (int64_t level = 2; level < levels; ++level)
    inverse.add_(inverse.bmm(matrices * masks[level]).bmm(inverse));
  return inverse;
}

Tensor row_products(const Tensor& left, const Tensor& right) {
  return (left * right).sum(-1, /*keepdim=*/true);
}

// Matrices are [chunks x heads, rows, columns], in fp32, and vectors are single columns.
class Chunks {
 public:
  // `inverse` is that of the forward pass, if there has been one.
  Chunks(const DeltaInputs& x, const ChunkBatches& layout, const Tensor& inverse = {})
      : layout_(layout),
        heads_(x.value.size(1)),
        dtype_(x.value.scalar_type()),
        query_scale_(1 / std::sqrt(static_cast<double>(x.key.size(2)))),
        value_(placed(x.value)) {
    const Tensor vectors = at::stack({x.query, x.key}).to(at::kFloat);
    inverse_lengths_ = row_products(vectors, vectors).add_(kUnitLengthEpsilon).rsqrt_();
    unit_vectors_ = vectors.mul_(inverse_lengths_);
    query_ = placed(unit_vectors_[0]);
    key_ = placed(unit_vectors_[1]);

    // Padding has no beta and no decay, so it leaves a state as it is.
    beta_ = without_padding(placed(x.beta.unsqueeze(2)));
    const Tensor log_decay = without_padding(placed(x.log_decay.unsqueeze(2)));
    // Summed afresh for each j, as a difference of running sums would lose digits.
    decay_ = log_decay.expand({-1, -1, layout.chunk_tokens}).tril(-1).cumsum(1).exp_().tril_();
    from_start_ = log_decay.cumsum(1).exp_();
    to_end_ = decay_.select(1, -1).unsqueeze(2);
    whole_decay_ = from_start_.narrow(1, -1, 1);

    overlaps_ = key_.bmm(key_.mT()).mul_(decay_);
    inverse_ = inverse.defined() ? inverse : unit_lower_inverse(overlaps_ * beta_);
    attention_ = query_.bmm(key_.mT()).mul_(decay_);
    recalls_ = inverse_.bmm(key_ * (from_start_ * beta_));
    writes_ = inverse_.bmm(value_ * beta_);
    keys_at_end_ = key_ * to_end_;
    // S' = (e K)^T writes - transition S
    transition_ = keys_at_end_.mT().bmm(recalls_);
    transition_.diagonal(0, 1, 2).sub_(whole_decay_.squeeze(2));
  }

  const Tensor& inverse() const { return inverse_; }

  // The state before each chunk. Any `starts` are replaced by the sequences' last states.
  Tensor states(const Tensor& starts) const {
    const int64_t chunks = layout_.previous.size(0);
    const Tensor after = new_states();
    starts.defined() ? after.slice(0, chunks).copy_(starts) : after.slice(0, chunks).zero_();
    Tensor written = part(after, 0, chunks);
    at::bmm_out(written, keys_at_end_.mT(), writes_);
    for (const auto& [first, count, first_before] : layout_.batches) {
      if (first == 0 && !starts.defined()) continue;
      const Tensor before =
          first_before ? part(after, *first_before, count)
                       : after.index_select(0, layout_.previous.narrow(0, first, count)).flatten(0, 1);
      part(after, first, count).baddbmm_(transition(first, count), before, 1, -1);
    }
    if (starts.defined()) starts.copy_(after.index_select(0, layout_.last_chunks));
    return after.index_select(0, layout_.previous).flatten(0, 1);
  }

  Tensor output(const Tensor& states) const {
    const Tensor read = query_.bmm(states).mul_(from_start_);
    return by_token(read.baddbmm_(attention_, corrections(states), query_scale_, query_scale_), dtype_);
  }

  // In the order of DeltaInputs.
  Tensors gradients(const Tensor& states, const Tensor& output_gradient) const {
    const Tensor of_output = without_padding(placed(output_gradient), query_scale_);
    const Tensor of_corrections = attention_.mT().bmm(of_output);
    const Tensor of_next_states = state_gradients(
        (query_ * from_start_).mT().bmm(of_output).baddbmm_(recalls_.mT(), of_corrections, 1, -1));
    // Of beta (V - g K S).
    const Tensor of_residuals = inverse_.mT().bmm(of_corrections.baddbmm_(keys_at_end_, of_next_states));

    // Through the states.
    const Tensor corrected = corrections(states);
    const Tensor of_query = of_output.bmm(states.mT()).mul_(from_start_);
    const Tensor recalled = of_residuals.bmm(states.mT()).mul_(from_start_);
    const Tensor of_key = corrected.bmm(of_next_states.mT()).mul_(to_end_);
    const Tensor along_key = row_products(key_, recalled);
    const Tensor start_terms = row_products(query_, of_query).addcmul_(along_key, beta_, -1);
    const Tensor end_terms = row_products(key_, of_key);
    of_key.addcmul_(recalled, beta_, -1);

    // Within the chunk. The first is minus the gradient of A.
    const Tensor of_mixing = of_residuals.bmm(corrected.mT()).tril_(-1);
    const Tensor of_attention = of_output.bmm(corrected.mT());
    const Tensor pair_terms = of_mixing * overlaps_;
    const Tensor of_beta =
        row_products(of_residuals, value_).sub_(along_key).sub_(pair_terms.sum(2, /*keepdim=*/true));
    pair_terms.mul_(beta_).addcmul_(of_attention, attention_, -1).tril_(-1);
    of_mixing.mul_(decay_).mul_(beta_);
    of_query.baddbmm_(of_attention.mul_(decay_), key_);
    of_key.baddbmm_(of_attention.mT(), query_).baddbmm_(of_mixing + of_mixing.mT(), key_, 1, -1);

    // A token's decay is in every term that reaches from before it to it or beyond.
    const Tensor steps =
        (pair_terms.sum(2) - pair_terms.sum(1)).unsqueeze(2).add_(end_terms).sub_(start_terms);
    const Tensor across = (states * of_next_states).sum({1, 2}, /*keepdim=*/true).mul_(whole_decay_);
    const Tensor of_log_decay =
        steps.cumsum(1).sub_(steps).add_(across.add_(start_terms.sum(1, /*keepdim=*/true)));

    const Tensor of_units = at::stack({by_key_head(of_query), by_key_head(of_key)});
    of_units.addcmul_(unit_vectors_, row_products(unit_vectors_, of_units), -1).mul_(inverse_lengths_);
    const Tensor of_vectors = of_units.to(dtype_);
    return {of_vectors[0], of_vectors[1], by_token(of_residuals.mul_(beta_), dtype_),
            by_token(of_log_decay, at::kFloat).squeeze(2), by_token(of_beta, at::kFloat).squeeze(2)};
  }

 private:
  // From [tokens, heads or key heads, size], and back.
  Tensor placed(const Tensor& x) const {
    const Tensor rows = x.index_select(0, layout_.token_of_place).unflatten(0, {-1, layout_.chunk_tokens});
    const Tensor result = rows.new_empty(
        {rows.size(0), x.size(1), heads_ / x.size(1), layout_.chunk_tokens, x.size(2)}, at::kFloat);
    return result.copy_(rows.transpose(1, 2).unsqueeze(2)).flatten(0, 2);
  }
  Tensor by_token(const Tensor& x, DType dtype) const {
    const Tensor rows = x.unflatten(0, {layout_.previous.size(0), -1}).transpose(1, 2);
    return rows.new_empty(rows.sizes(), dtype)
        .copy_(rows)
        .flatten(0, 1)
        .index_select(0, layout_.place_of_token);
  }
  Tensor by_key_head(const Tensor& x) const {
    return by_token(x.unflatten(0, {-1, heads_ / unit_vectors_.size(2)}).sum(1), at::kFloat);
  }
  Tensor without_padding(const Tensor& x, double scale = 1) const {
    x.unflatten(0, {-1, heads_}).mul_(scale == 1 ? layout_.is_token : layout_.is_token * scale);
    return x;
  }

  // One after each chunk, and then one before each sequence: [chunks + sequences, heads, key size, value
  // size].
  Tensor new_states() const {
    return key_.new_empty(
        {layout_.previous.size(0) + layout_.last_chunks.size(0), heads_, key_.size(2), value_.size(2)});
  }
  static Tensor part(const Tensor& states, int64_t first, int64_t count) {
    return states.narrow(0, first, count).flatten(0, 1);
  }
  Tensor transition(int64_t first, int64_t count) const {
    return transition_.narrow(0, first * heads_, count * heads_);
  }
  Tensor corrections(const Tensor& states) const { return writes_.baddbmm(recalls_, states, 1, -1); }

  // Of the state after each chunk, given what each chunk's own outputs add to that of the state before it.
  Tensor state_gradients(const Tensor& of_outputs) const {
    const Tensor after =
        new_states().zero_().index_add_(0, layout_.previous, of_outputs.unflatten(0, {-1, heads_}));
    for (size_t i = layout_.batches.size() - 1; i > 0; --i) {
      const auto& [first, count, first_before] = layout_.batches[i];
      const Tensor back = transition(first, count).mT();
      if (first_before) {
        part(after, *first_before, count).baddbmm_(back, part(after, first, count), 1, -1);
      } else {
        after.index_add_(0, layout_.previous.narrow(0, first, count),
                         back.bmm(part(after, first, count)).neg_().unflatten(0, {-1, heads_}));
      }
    }
    return part(after, 0, layout_.previous.size(0));
  }

  const ChunkBatches& layout_;
  int64_t heads_;
  DType dtype_;
  double query_scale_;
  Tensor value_, query_, key_, beta_;
  Tensor unit_vectors_, inverse_lengths_;  // [2, tokens, key heads, size or 1], of the queries and the keys
  Tensor decay_, from_start_, to_end_, whole_decay_;
  Tensor overlaps_, inverse_, attention_;
  Tensor recalls_, writes_;  // U = writes - recalls S
  Tensor keys_at_end_, transition_;
};

}  // namespace

Tensor delta_rule_by_chunks(const DeltaInputs& inputs, const ChunkLayout& layout, const Tensor& states) {
  const Tensors all{inputs.query, inputs.key, inputs.value, inputs.log_decay, inputs.beta};
  const auto forward = [&] {
    const Chunks chunks(inputs, layout.by_number);
    Tensors saved = all;
    saved.insert(saved.end(), {chunks.inverse(), chunks.states(states)});
    return Forward{chunks.output(saved.back()), saved};
  };
  return with_gradient(all, forward, [batches = layout.by_number](const Tensors& x, const Tensor& gradient) {
    return Chunks({x[0], x[1], x[2], x[3], x[4]}, batches, x[5]).gradients(x[6], gradient);
  });
}

}  // namespace onefold::ops
