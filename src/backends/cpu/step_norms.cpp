#include "backends/cpu/kernels.h"
#include "backends/cpu/simd.h"

namespace onefold::cpu {

// The norms of a decode step, each with what comes before or after it.
namespace {

class RowNorm {
 public:
  explicit RowNorm(const NormWeight& norm)
      : weight_(norm.weight.defined() ? values_of(norm.weight) : nullptr),
        offset_(norm.zero_centered ? 1 : 0),
        epsilon_(norm.epsilon) {}

  // Without a weight it copies.
  ONEFOLD_SIMD void operator()(const float* x, int64_t width, float* y) const {
    if (weight_ == nullptr) {
      std::copy_n(x, width, y);
      return;
    }
    const float scale = inverse_rms(x, width, epsilon_);
    for_each_span(width, [&](Span span) ONEFOLD_SIMD {
      span.store(y, span.load(x) * scale * (span.load(weight_) + offset_));
    });
  }

 private:
  const float* weight_;
  float offset_;
  double epsilon_;
};

}  // namespace

Tensors add_norm(const Tensor& residual, const Tensor& branch, const NormWeight& norm) {
  Tensors results{residual.new_empty(residual.sizes()), residual.new_empty(residual.sizes())};
  const int64_t width = residual.size(1);
  for_each_row(residual.size(0), width,
               [=, left = Rows(residual), right = Rows(branch), sums = Rows(results[0]),
                norms = Rows(results[1]), normalize = RowNorm(norm)](int64_t row) ONEFOLD_SIMD {
                 for_each_span(width, [&](Span span) ONEFOLD_SIMD {
                   span.store(sums.at(row), span.load(left.at(row)) + span.load(right.at(row)));
                 });
                 normalize(sums.at(row), width, norms.at(row));
               });
  return results;
}

Tensor gated_norm(const Tensor& input, const Tensor& gate, const Tensor& weight, double epsilon) {
  Tensor output = input.new_empty(input.sizes());
  const int64_t heads = input.size(1);
  const int64_t size = input.size(2);
  const Rows inputs(input);
  const Rows gates(gate);
  const Rows outputs(output);
  const RowNorm normalize({weight, epsilon});
  for_each_row(input.size(0) * heads, size, [&](int64_t task) ONEFOLD_SIMD {
    const float* z = gates.at(task / heads, task % heads);
    float* y = outputs.at(task / heads, task % heads);
    normalize(inputs.at(task / heads, task % heads), size, y);
    for_each_span(size, [&](Span span) ONEFOLD_SIMD {
      span.store(y, span.load(y) * span.load(z) * sigmoid(span.load(z)));
    });
  });
  return output;
}

Tensor store_keys(const AttentionInputs& inputs, const KvPages& pages, const Tensor& slots) {
  Tensor output = inputs.query.new_empty(inputs.query.sizes());
  const int64_t heads = output.size(1);
  const int64_t kv_heads = inputs.key.size(1);
  const int64_t size = output.size(2);
  const int64_t pairs = inputs.cos.size(2) / 2;
  const std::array from{Rows(inputs.query), Rows(inputs.key), Rows(inputs.value)};
  const std::array to{Rows(output), Rows(pages.keys.flatten(0, 1)), Rows(pages.values.flatten(0, 1))};
  const std::array norms{RowNorm(inputs.query_norm), RowNorm(inputs.key_norm)};
  const Rows cos(inputs.cos);
  const Rows sin(inputs.sin);
  for_each_row(output.size(0), heads * size, [&, slot = indices_of(slots)](int64_t row) ONEFOLD_SIMD {
    const auto turn = [&](size_t kind, int64_t head, float* y) ONEFOLD_SIMD {
      norms[kind](from[kind].at(row, head), size, y);
      rotate(y, cos.at(row), sin.at(row), pairs, size, y);
    };
    for (int64_t head = 0; head < heads; ++head) turn(0, head, to[0].at(row, head));
    for (int64_t head = 0; head < kv_heads; ++head) {
      turn(1, head, to[1].at(slot[row], head));
      std::copy_n(from[2].at(row, head), size, to[2].at(slot[row], head));
    }
  });
  return output;
}

}  // namespace onefold::cpu
