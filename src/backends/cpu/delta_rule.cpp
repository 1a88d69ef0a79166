#include <numeric>
#include <span>

#include "backends/cpu/small_matrix.h"
#include "ops/autograd.h"

namespace onefold::cpu {

// The delta rule by chunks, with the formulas of ops/delta_chunks.cpp. A thread takes one head through a
// sequence and its branches, so that all of a chunk stays in its cache.
namespace {

using Column = SmallMatrix::Column;

Column times(Column left, const Column& right, float scale = 1) {
  for (size_t i = 0; i < left.size(); ++i) left[i] *= right[i] * scale;
  return left;
}

// One head's part of tensors [tokens, heads or key heads, size] or [tokens, heads].
struct ChunkPlace {
  float* first_of(const Tensor& x) const { return Rows(x).at(first_token, head / (heads / x.size(1))); }
  SmallMatrix rows_of(const Tensor& x) const { return {tokens, x.size(2), first_of(x), x.stride(0)}; }
  void put(const SmallMatrix& rows, const Tensor& x) const { rows.copy_to(first_of(x), x.stride(0)); }

  Column column_of(const Tensor& x) const {
    Column column(tokens);
    const float* first = first_of(x);
    for (int64_t i = 0, stride = x.stride(0); i < tokens; ++i) column[i] = first[i * stride];
    return column;
  }
  void put(const Column& column, const Tensor& x) const { put({tokens, 1, column.data(), 1}, x); }

  int64_t first_token;
  int64_t tokens;
  int64_t head;
  int64_t heads;
};

// Vectors scaled to one length.
struct Directions {
  Directions(const SmallMatrix& raw, float length)
      : factors(raw.row_products(raw)), vectors(0, 0), length(length) {
    for (float& factor : factors)
      factor = length / std::sqrt(factor + static_cast<float>(kUnitLengthEpsilon));
    vectors = raw.scaled(factors);
  }

  SmallMatrix raw_gradient(const SmallMatrix& gradient) const {
    SmallMatrix result = gradient.scaled(factors);
    result.add_scaled(vectors, times(vectors.row_products(gradient), factors, -1 / (length * length)));
    return result;
  }

  Column factors;
  SmallMatrix vectors;
  float length;
};

// One head of a chunk that starts from `state`. `x` is in the order of DeltaInputs.
class DeltaChunk {
 public:
  DeltaChunk(const Tensors& x, const ChunkPlace& place, const SmallMatrix& state)
      : place_(place),
        state_(state),
        query_(place.rows_of(x[0]), 1 / std::sqrt(static_cast<float>(x[0].size(2)))),
        key_(place.rows_of(x[1]), 1),
        value_(place.rows_of(x[2])),
        beta_(place.column_of(x[4])),
        decay_(decays_of(place.column_of(x[3]))),
        to_end_(decay_[place.tokens - 1], decay_[place.tokens]),
        key_columns_(key_.vectors.transposed()),
        attention_(query_.vectors.times(key_columns_).weighted(decay_)),
        overlaps_(key_.vectors.times(key_columns_).weighted(decay_)),
        mixing_(overlaps_.scaled(times(beta_, Column(place.tokens, -1)))),
        corrections_(value_.scaled(beta_)) {
    corrections_.add_product(key_.vectors.scaled(times(beta_, from_start_, -1)), state);
    // By substitution.
    for (int64_t i = 1; i < place.tokens; ++i)
      UnpackedProduct{{corrections_[i], 0}, {mixing_[i], 0}, {corrections_[0], value_.columns()}, 1, i,
                      value_.columns()}
          .add();
  }

  SmallMatrix output() const {
    SmallMatrix result = query_.vectors.scaled(from_start_).times(state_);
    result.add_product(attention_, corrections_);
    return result;
  }

  SmallMatrix next_state() const {
    SmallMatrix next = decayed(state_);
    next.add_product(key_columns_, corrections_.scaled(to_end_));
    return next;
  }

  // Fills its part of the inputs' `gradients`, and returns that of its state.
  SmallMatrix backward(const SmallMatrix& of_output, const SmallMatrix& of_next,
                       const Tensors& gradients) const {
    const SmallMatrix of_residuals = residuals_gradient(of_output, of_next);
    const SmallMatrix of_reads = of_output.scaled(from_start_);
    const SmallMatrix of_recalls = of_residuals.scaled(times(from_start_, beta_, -1));
    const SmallMatrix state_columns = state_.transposed();
    const SmallMatrix of_query = of_reads.times(state_columns);
    const SmallMatrix recalled = of_residuals.scaled(from_start_).times(state_columns);
    const SmallMatrix of_key = corrections_.scaled(to_end_).times(of_next.transposed());

    GateTerms terms{query_.vectors.row_products(of_query), key_.vectors.row_products(of_key),
                    of_residuals.row_products(value_)};
    const Column along_key = key_.vectors.row_products(recalled);
    for (int64_t i = 0; i < place_.tokens; ++i) {
      terms.from_start[i] -= beta_[i] * along_key[i];
      terms.of_beta[i] -= along_key[i];
    }
    const Column across = state_.row_products(of_next);
    terms.from_start.back() += from_start_.back() * std::reduce(across.begin(), across.end());
    of_key.add_scaled(recalled, times(beta_, Column(place_.tokens, -1)));

    const SmallMatrix correction_columns = corrections_.transposed();
    const SmallMatrix of_attention = of_output.times(correction_columns);
    const SmallMatrix of_mixing = of_residuals.times(correction_columns);
    const Column of_log_decay = pair_gradients(of_attention, of_mixing, terms);
    of_query.add_product(of_attention, key_.vectors);
    of_key.add_transposed_product(of_attention, query_.vectors);
    of_key.add_product(of_mixing, key_.vectors);

    place_.put(query_.raw_gradient(of_query), gradients[0]);
    place_.put(key_.raw_gradient(of_key), gradients[1]);
    place_.put(of_residuals.scaled(beta_), gradients[2]);
    place_.put(of_log_decay, gradients[3]);
    place_.put(terms.of_beta, gradients[4]);
    SmallMatrix of_state = decayed(of_next);
    of_state.add_transposed_product(query_.vectors, of_reads);
    of_state.add_product(key_columns_, of_recalls);
    return of_state;
  }

 private:
  // By token: the gradients of the logs of g and e, and of beta.
  struct GateTerms {
    Column from_start;
    Column to_end;
    Column of_beta;
  };

  // Also sets from_start_. What is far below any other term becomes 0, since subnormal numbers are slow.
  SmallMatrix decays_of(const Column& log_decay) {
    const auto kept = [](float x) { return x < 1e-20F ? 0 : x; };
    SmallMatrix decay = SmallMatrix::zeros(place_.tokens, place_.tokens);
    for (int64_t i = 0; i < place_.tokens; ++i) {
      const float factor = kept(std::exp(log_decay[i]));
      from_start_.push_back(kept(factor * (i == 0 ? 1 : from_start_.back())));
      for (int64_t j = 0; j < i; ++j) decay[i][j] = kept(decay[i - 1][j] * factor);
      decay[i][i] = 1;
    }
    return decay;
  }

  SmallMatrix decayed(const SmallMatrix& state) const {
    return state.scaled(Column(state.rows(), from_start_.back()));
  }

  SmallMatrix residuals_gradient(const SmallMatrix& of_output, const SmallMatrix& of_next) const {
    SmallMatrix result = key_.vectors.scaled(to_end_).times(of_next);
    result.add_transposed_product(attention_, of_output);
    for (int64_t i = place_.tokens - 2; i >= 0; --i) {
      UnpackedProduct{{result[i], 0},
                      {mixing_[i + 1] + i, place_.tokens},
                      {result[i + 1], result.columns()},
                      1,
                      place_.tokens - 1 - i,
                      result.columns(),
                      UnpackedProduct::Left::kTransposed}
          .add();
    }
    return result;
  }

  // Turns the two into the gradients of Q K^T and, made symmetric, of K K^T. Returns that of the log decays,
  // each of which is in every term that reaches from before its token to it or beyond.
  Column pair_gradients(const SmallMatrix& of_attention, const SmallMatrix& of_mixing,
                        GateTerms& terms) const {
    Column of_log_decay(place_.tokens);
    for (int64_t i = 0; i < place_.tokens; ++i) {
      float earlier = terms.from_start[i];
      for (int64_t j = 0; j < i; ++j) {
        of_log_decay[j] += earlier;
        const float of_beta = -of_mixing[i][j] * overlaps_[i][j];
        earlier += (of_attention[i][j] * attention_[i][j]) + (of_beta * beta_[i]);
        terms.of_beta[i] += of_beta;
        of_attention[i][j] *= decay_[i][j];
        of_attention[j][i] = 0;
        of_mixing[j][i] = of_mixing[i][j] *= -decay_[i][j] * beta_[i];
      }
      of_log_decay[i] += earlier;
      of_mixing[i][i] = 0;
    }
    float written = 0;
    for (int64_t i = 0; i < place_.tokens; written += terms.to_end[i++]) of_log_decay[i] += written;
    return of_log_decay;
  }

  ChunkPlace place_;
  const SmallMatrix& state_;
  Directions query_;
  Directions key_;
  SmallMatrix value_;
  Column beta_;
  Column from_start_;
  SmallMatrix decay_;
  Column to_end_;
  SmallMatrix key_columns_;
  SmallMatrix attention_;
  SmallMatrix overlaps_;
  SmallMatrix mixing_;  // -A, below the diagonal
  SmallMatrix corrections_;
};

class DeltaWalker {
 public:
  DeltaWalker(const Tensors& inputs, const ChunkChains& layout)
      : inputs_(inputs),
        chains_(static_cast<const Chain*>(layout.chains.data_ptr()), layout.chains.size(0)),
        spans_(indices_of(layout.spans)),
        heads_(inputs[2].size(1)),
        keys_(inputs[1].size(2)),
        values_(inputs[2].size(2)) {}

  // `states`, if there are any, get the one before each chunk.
  void forward(const Tensor& output, const Tensor& starts, const Tensor& states) const {
    for_each_family([&](int64_t trunk, int64_t end, int64_t head) {
      const auto walk = [&](int64_t sequence, SmallMatrix state) {
        for (int64_t chunk = chains_[sequence].first; chunk < chains_[sequence].end; ++chunk) {
          if (states.defined()) state.copy_to(Rows(states).at(chunk, head), values_);
          const DeltaChunk own(inputs_, place_of(chunk, head), state);
          place_of(chunk, head).put(own.output(), output);
          state = own.next_state();
        }
        if (starts.defined()) state.copy_to(Rows(starts).at(sequence, head), values_);
        return state;
      };
      const SmallMatrix fork =
          walk(trunk, starts.defined() ? state_in(starts, trunk, head) : SmallMatrix::zeros(keys_, values_));
      for (int64_t branch = trunk + 1; branch < end; ++branch) walk(branch, fork.copy());
    });
  }

  void backward(const Tensor& of_output, const Tensor& states, const Tensors& gradients) const {
    for_each_family([&](int64_t trunk, int64_t end, int64_t head) {
      const auto walk_back = [&](int64_t sequence, SmallMatrix of_state) {
        for (int64_t chunk = chains_[sequence].end - 1; chunk >= chains_[sequence].first; --chunk) {
          const ChunkPlace place = place_of(chunk, head);
          const SmallMatrix state = state_in(states, chunk, head);
          of_state =
              DeltaChunk(inputs_, place, state).backward(place.rows_of(of_output), of_state, gradients);
        }
        return of_state;
      };
      SmallMatrix of_fork = SmallMatrix::zeros(keys_, values_);
      for (int64_t branch = trunk + 1; branch < end; ++branch)
        of_fork.add_scaled(walk_back(branch, SmallMatrix::zeros(keys_, values_)), Column(keys_, 1));
      walk_back(trunk, std::move(of_fork));
    });
  }

 private:
  struct Chain {
    int32_t first;
    int32_t end;
    int32_t parent;
  };

  ChunkPlace place_of(int64_t chunk, int64_t head) const {
    return {spans_[2 * chunk], spans_[(2 * chunk) + 1], head, heads_};
  }
  SmallMatrix state_in(const Tensor& all, int64_t index, int64_t head) const {
    return {keys_, values_, Rows(all).at(index, head), values_};
  }

  // use(a sequence that is no branch, one past its last branch, a head)
  void for_each_family(const std::function<void(int64_t, int64_t, int64_t)>& use) const {
    Shape trunks;
    for (int64_t i = 0; i <= std::ssize(chains_); ++i) {
      if (i == std::ssize(chains_) || chains_[i].parent < 0) trunks.push_back(i);
    }
    share_tasks((std::ssize(trunks) - 1) * heads_, [&] {
      return [&](int64_t task) { use(trunks[task / heads_], trunks[(task / heads_) + 1], task % heads_); };
    });
  }

  const Tensors& inputs_;
  std::span<const Chain> chains_;
  const int32_t* spans_;
  int64_t heads_;
  int64_t keys_;
  int64_t values_;
};

}  // namespace

Tensor delta_rule(const DeltaInputs& x, const ChunkLayout& layout, const Tensor& states) {
  const Tensors inputs{with_dense_rows(x.query), with_dense_rows(x.key), with_dense_rows(x.value),
                       x.log_decay, x.beta};
  const bool has_backward = c10::GradMode::is_enabled();
  const auto forward = [&] {
    ops::Forward result{x.value.new_empty(x.value.sizes()), inputs};
    const Shape of_states{layout.by_sequence.spans.size(0), x.value.size(1), x.key.size(2), x.value.size(2)};
    result.saved.push_back(has_backward ? x.value.new_empty(of_states) : Tensor());
    DeltaWalker(inputs, layout.by_sequence).forward(result.output, states, result.saved.back());
    return result;
  };
  return ops::with_gradient(
      inputs, forward, [chains = layout.by_sequence](const Tensors& saved, const Tensor& gradient) {
        // Each value head has its own term of its key head's gradients.
        const Tensor terms = gradient.new_empty({2, gradient.size(0), gradient.size(1), saved[1].size(2)});
        Tensors gradients{terms[0], terms[1]};
        for (size_t i = 2; i < 5; ++i) gradients.push_back(gradient.new_empty(saved[i].sizes()));
        DeltaWalker(saved, chains).backward(with_dense_rows(gradient), saved.back(), gradients);
        for (size_t i = 0; i < 2 && saved[1].size(1) < gradient.size(1); ++i)
          gradients[i] = gradients[i].unflatten(1, {saved[1].size(1), -1}).sum(2);
        return gradients;
      });
}

}  // namespace onefold::cpu
