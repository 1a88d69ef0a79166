#include <span>

#include "backends/cpu/kernels.h"
#include "backends/cpu/simd.h"

namespace onefold::cpu {
namespace {

// The convolution at each place of a layout.
class Taps {
 public:
  Taps(const Tensor& rows, const Tensor& weight, const ConvLayout& layout)
      : by_tap_(weight.squeeze(1).t().contiguous()), zeros_(rows.size(1)) {
    for (const int32_t row : std::span(indices_of(layout.sources), layout.sources.size(0)))
      inputs_.push_back(row < rows.size(0) ? Rows(rows).at(row) : zeros_.data());
    for (int64_t tap = 0; tap < weight.size(2); ++tap) weights_.push_back(Rows(by_tap_).at(tap));
  }

  int64_t width() const { return std::ssize(weights_); }
  const float* weights(int64_t tap) const { return weights_[tap]; }
  const float* inputs(int64_t place, int64_t tap) const { return inputs_[place + tap + 1 - width()]; }

  ONEFOLD_SIMD Lanes sum_at(int64_t place, Span span) const {
    Lanes sum{};
    for (int64_t tap = 0; tap < width(); ++tap)
      sum += span.load(inputs(place, tap)) * span.load(weights(tap));
    return sum;
  }

 private:
  Tensor by_tap_;
  std::vector<float> zeros_;
  std::vector<const float*> inputs_;
  std::vector<const float*> weights_;
};

}  // namespace

Tensor convolve(const Tensor& rows, const Tensor& weight, const ConvLayout& layout) {
  const Taps taps(rows, weight, layout);
  const int64_t channels = rows.size(1);
  Tensor output = rows.new_empty({layout.tokens, channels});
  for_each_row(layout.tokens, channels,
               [&, outputs = Rows(output), places = indices_of(layout.place_of_row)](int64_t token)
                   ONEFOLD_SIMD {
                     for_each_span(channels, [&](Span span) ONEFOLD_SIMD {
                       const Lanes sum = taps.sum_at(places[token], span);
                       span.store(outputs.at(token), sum * sigmoid(sum));
                     });
                   });
  return output;
}

// Threads divide the channels, so no two add to the same value.
Tensors conv_gradients(const Tensor& input, const Tensor& weight, const ConvLayout& layout,
                       const Tensor& output_gradient) {
  const Taps taps(input, weight, layout);
  const int64_t width = taps.width();
  const Tensors gradients{input.new_empty({layout.sources.size(0), input.size(1)}),
                          input.new_zeros({width, input.size(1)})};
  const Rows of_outputs(output_gradient);
  const Rows of_rows(gradients[0]);
  const Rows of_taps(gradients[1]);
  const std::span rows(indices_of(layout.row_of_place), layout.sources.size(0));
  at::parallel_for(0, input.size(1), /*grain_size=*/256, [&](int64_t first, int64_t last) ONEFOLD_SIMD {
    for (int64_t place = 0; place < std::ssize(rows); ++place) {
      std::fill(of_rows.at(rows[place]) + first, of_rows.at(rows[place]) + last, 0);
      if (rows[place] >= layout.tokens) continue;
      for_each_span(last - first, [&](Span span) ONEFOLD_SIMD {
        span.first += first;
        const Lanes of_sum = span.load(of_outputs.at(rows[place])) * silu_slope(taps.sum_at(place, span));
        for (int64_t tap = 0; tap < width; ++tap) {
          float* of_row = of_rows.at(rows[place + tap + 1 - width]);
          span.store(of_row, span.load(of_row) + (of_sum * span.load(taps.weights(tap))));
          span.store(of_taps.at(tap),
                     span.load(of_taps.at(tap)) + (of_sum * span.load(taps.inputs(place, tap))));
        }
      });
    }
  });
  return {gradients[0], gradients[1].t().unsqueeze(1)};
}

}  // namespace onefold::cpu
