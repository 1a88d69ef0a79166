
#include "backends/cpu/kernels.h"
#include "backends/cpu/simd.h"
#include "ops/autograd.h"

namespace onefold::cpu {

// What lies between a layer's products, each in one pass over its rows.
namespace {

Tensor normalized(const Tensor& input, const Tensor& weight, double epsilon) {
  Tensor output = input.new_empty(input.sizes());
  const int64_t width = weight.numel();
  for_each_row(input.numel() / width, width,
               [=, xs = values_of(input), w = values_of(weight), ys = values_of(output)](int64_t row)
                   ONEFOLD_SIMD {
                     const float* x = xs + (row * width);
                     const float scale = inverse_rms(x, width, epsilon);
                     for_each_span(width, [&](Span span) ONEFOLD_SIMD {
                       span.store(ys + (row * width), span.load(x) * scale * span.load(w));
                     });
                   });
  return output;
}

// The weight's is summed in fixed groups of rows, so that it does not depend on the threads.
Tensors norm_gradients(const Tensor& input, const Tensor& weight, const Tensor& gradient, double epsilon) {
  constexpr int64_t kGroupRows = 32;
  const int64_t width = weight.numel();
  const int64_t rows = input.numel() / width;
  const Tensor of_input = input.new_empty(input.sizes());
  const Tensor of_weight = input.new_zeros({ceil_div(rows, kGroupRows), width});
  for_each_row(of_weight.size(0), kGroupRows * width, [&, w = values_of(weight)](int64_t group) ONEFOLD_SIMD {
    float* dw = values_of(of_weight) + (group * width);
    for (int64_t row = group * kGroupRows; row < std::min(rows, (group + 1) * kGroupRows); ++row) {
      const float* x = values_of(input) + (row * width);
      const float* dy = values_of(gradient) + (row * width);
      float* dx = values_of(of_input) + (row * width);
      const float scale = inverse_rms(x, width, epsilon);
      Lanes along{};
      for_each_span(width, [&](Span span) ONEFOLD_SIMD {
        const Lanes term = span.load(dy) * span.load(x) * scale;
        span.store(dw, span.load(dw) + term);
        along += term * span.load(w);
      });
      const float share = sum_of(along) * scale / static_cast<float>(width);
      for_each_span(width, [&](Span span) ONEFOLD_SIMD {
        span.store(dx, ((span.load(dy) * span.load(w)) - (span.load(x) * share)) * scale);
      });
    }
  });
  return {of_input, of_weight.sum(0)};
}

Tensor gated(const Tensor& input) {
  const int64_t width = input.size(1) / 2;
  Tensor output = input.new_empty({input.size(0), width});
  for_each_row(
      input.size(0), 2 * width, [=, xs = values_of(input), ys = values_of(output)](int64_t row) ONEFOLD_SIMD {
        const float* x = xs + (2 * row * width);
        for_each_span(width, [&](Span span) ONEFOLD_SIMD {
          span.store(ys + (row * width), span.load(x) * sigmoid(span.load(x)) * span.load(x + width));
        });
      });
  return output;
}

Tensor gating_gradient(const Tensor& input, const Tensor& gradient) {
  const int64_t width = gradient.size(1);
  Tensor result = input.new_empty(input.sizes());
  for_each_row(input.size(0), 2 * width,
               [=, xs = values_of(input), dys = values_of(gradient), dxs = values_of(result)](int64_t row)
                   ONEFOLD_SIMD {
                     const float* x = xs + (2 * row * width);
                     float* dx = dxs + (2 * row * width);
                     for_each_span(width, [&](Span span) ONEFOLD_SIMD {
                       const Lanes gate = span.load(x);
                       const Lanes open = sigmoid(gate);
                       const Lanes passed = span.load(dys + (row * width)) * open;
                       span.store(dx, passed * span.load(x + width) * (1 + (gate * (1 - open))));
                       span.store(dx + width, passed * gate);
                     });
                   });
  return result;
}

}  // namespace

Tensor rms_norm(const Tensor& input, const Tensor& weight, double epsilon) {
  const auto forward = [&] {
    const Tensors dense{input.contiguous(), weight.contiguous()};
    return ops::Forward{normalized(dense[0], dense[1], epsilon), dense};
  };
  return ops::with_gradient({input, weight}, forward,
                            [epsilon](const Tensors& saved, const Tensor& gradient) {
                              return norm_gradients(saved[0], saved[1], gradient.contiguous(), epsilon);
                            });
}

// The weight's is summed by token, so that it does not depend on the threads.
Tensors gated_norm_gradients(const Tensor& input, const Tensor& gate, const Tensor& weight, double epsilon,
                             const Tensor& output_gradient) {
  const int64_t heads = input.size(1);
  const int64_t size = input.size(2);
  const Tensors gradients{input.new_empty(input.sizes()), input.new_empty(input.sizes()),
                          input.new_zeros({input.size(0), size})};
  const std::array all{Rows(input),        Rows(gate),         Rows(output_gradient),
                       Rows(gradients[0]), Rows(gradients[1]), Rows(gradients[2])};
  for_each_row(input.size(0), heads * size, [&, w = values_of(weight)](int64_t token) ONEFOLD_SIMD {
    float* dw = all[5].at(token);
    for (int64_t head = 0; head < heads; ++head) {
      const float* x = all[0].at(token, head);
      float* dx = all[3].at(token, head);
      const float scale = inverse_rms(x, size, epsilon);
      for_each_span(size, [&](Span span) ONEFOLD_SIMD {
        const Lanes z = span.load(all[1].at(token, head));
        const Lanes dy = span.load(all[2].at(token, head)) * scale;
        const Lanes passed = dy * z * sigmoid(z);
        span.store(dw, span.load(dw) + (passed * span.load(x)));
        span.store(dx, passed * span.load(w));
        span.store(all[4].at(token, head), dy * span.load(x) * span.load(w) * silu_slope(z));
      });
      const float share = dot(dx, x, size) * scale * scale / static_cast<float>(size);
      for_each_span(size,
                    [&](Span span) ONEFOLD_SIMD { span.store(dx, span.load(dx) - (span.load(x) * share)); });
    }
  });
  return {gradients[0], gradients[1], gradients[2].sum(0)};
}

Tensor swiglu(const Tensor& gate_and_up) {
  const Tensor dense = gate_and_up.contiguous();
  return ops::with_gradient(
      {dense}, [&] { return ops::Forward{gated(dense), {dense}}; },
      [](const Tensors& saved, const Tensor& gradient) {
        return Tensors{gating_gradient(saved[0], gradient.contiguous())};
      });
}

Tensor rotary(const Tensor& input, const Tensor& cos, const Tensor& sin) {
  const Tensor rows = with_dense_rows(input);
  Tensor output = input.new_empty(input.sizes());
  const int64_t heads = input.size(1);
  const int64_t size = input.size(2);
  const int64_t pairs = cos.size(2) / 2;
  for_each_row(input.size(0), heads * size, [&](int64_t token) ONEFOLD_SIMD {
    const float* c = values_of(cos) + (token * cos.stride(0));
    const float* s = values_of(sin) + (token * sin.stride(0));
    const float* x = values_of(rows) + (token * rows.stride(0));
    float* y = values_of(output) + (token * heads * size);
    for (int64_t head = 0; head < heads; ++head, x += rows.stride(1), y += size) {
      rotate(x, c, s, pairs, size, y);
    }
  });
  return output;
}

}  // namespace onefold::cpu
