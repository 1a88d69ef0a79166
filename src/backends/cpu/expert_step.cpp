#include <span>

#include "backends/cpu/kernels.h"
#include "backends/cpu/simd.h"

namespace onefold::cpu {

// The experts of a decode step. Each has few rows, so the time goes into reading its weights.
namespace {

// The choices that fall on a range of experts, expert after expert.
struct GroupedChoices {
  GroupedChoices(const ExpertChoice& choice, const ExpertRange& range) {
    const std::span experts(indices_of(choice.experts), choice.experts.numel());
    std::vector<Shape> by_expert(range.count());
    for (int64_t i = 0; i < std::ssize(experts); ++i) {
      if (const int64_t own = experts[i] - range.first; own >= 0 && own < range.count())
        by_expert[own].push_back(i);
    }
    for (const Shape& choices : by_expert) {
      for (const int64_t i : choices) {
        rows.push_back(i / choice.experts.size(1));
        weights.push_back(values_of(choice.weights)[i]);
      }
      ends.push_back(static_cast<int32_t>(rows.size()));
    }
  }

  Shape rows;
  std::vector<float> weights;
  std::vector<int32_t> ends;
};

// A tile's 12 sums and its 3 vectors of weights leave one of AVX2's registers for an input.
constexpr int64_t kLinesOfWeights = 3;
constexpr int64_t kMostInputRows = 4;

// result [kRows, lines] = inputs [kRows, depth] x weights [lines, depth] transposed.
template <int64_t kRows>
ONEFOLD_SIMD void multiply_lines(const float* inputs, const float* weights, int64_t lines, int64_t depth,
                                 float* result, int64_t result_stride) {
  std::array<Lanes, kRows * kLinesOfWeights> sums{};
  const float* next_tile = weights + (kLinesOfWeights * depth);
  for_each_span(depth, [&](Span span) ONEFOLD_SIMD {
    __builtin_prefetch(next_tile + (span.first * kLinesOfWeights));
    __builtin_prefetch(next_tile + (span.first * kLinesOfWeights) + 16);
#pragma GCC unroll 12
    for (int64_t i = 0; i < kRows * kLinesOfWeights; ++i) {
      sums[i] += span.load(inputs + (i / kLinesOfWeights * depth)) *
                 span.load(weights + (std::min(i % kLinesOfWeights, lines - 1) * depth));
    }
  });
#pragma GCC unroll 12
  for (int64_t i = 0; i < kRows * kLinesOfWeights; ++i) {
    if (i % kLinesOfWeights < lines)
      result[(i / kLinesOfWeights * result_stride) + (i % kLinesOfWeights)] = sum_of(sums[i]);
  }
}

Tensor streamed_product(const Tensor& input, const Tensor& matrices, const std::vector<int32_t>& ends) {
  constexpr std::array kByRows{multiply_lines<1>, multiply_lines<2>, multiply_lines<3>, multiply_lines<4>};
  const int64_t outputs = matrices.size(1);
  const int64_t depth = matrices.size(2);
  Tensor result = input.new_empty({input.size(0), outputs});
  const Rows inputs(input);
  const Rows weights(matrices);
  const Rows results(result);
  // Threads divide each expert's lines, so they have equal work however the rows fall.
  at::parallel_for(0, ceil_div(outputs, kLinesOfWeights), /*grain_size=*/8, [&](int64_t first, int64_t last) {
    for (int64_t expert = 0, begin = 0; expert < std::ssize(ends); begin = ends[expert++]) {
      for (int64_t line = first * kLinesOfWeights; line < last * kLinesOfWeights; line += kLinesOfWeights) {
        for (int64_t row = begin; row < ends[expert]; row += kMostInputRows) {
          kByRows[std::min(kMostInputRows, ends[expert] - row) - 1](inputs.at(row), weights.at(expert, line),
                                                                    std::min(kLinesOfWeights, outputs - line),
                                                                    depth, results.at(row) + line, outputs);
        }
      }
    }
  });
  return result;
}

}  // namespace

// On the CPU an index_add has a fixed order.
Tensor run_experts(const Tensor& input, const ExpertChoice& choice, const ExpertRange& range) {
  const GroupedChoices grouped(choice, range);
  const Tensor rows = to_tensor(grouped.rows, at::kCPU);
  const Tensor activations =
      swiglu(streamed_product(input.index_select(0, rows), range.gate_and_up, grouped.ends));
  const Tensor terms = streamed_product(activations, range.down, grouped.ends)
                           .mul_(to_tensor(grouped.weights, at::kCPU).unsqueeze(1));
  return terms.new_zeros(input.sizes()).index_add_(0, rows, terms);
}

}  // namespace onefold::cpu
