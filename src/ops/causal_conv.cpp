#include "ops/causal_conv.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/silu.h>
#include <ATen/ops/silu_backward.h>
#include <ATen/ops/stack.h>

#include "device/backend.h"
#include "ops/autograd.h"
#include "ops/rows.h"

namespace onefold::ops {
namespace {

// As shifted multiply-adds, which every device has. There is a sum for each place after the first window.
struct Shifts {
  Shifts(const Tensor& rows, const Tensor& weight, const ConvLayout& layout)
      : table(padded_to(rows, layout.sources.size(0)).index_select(0, layout.sources).to(at::kFloat)),
        weights(weight.squeeze(1).t().to(at::kFloat).contiguous().unbind()),
        window(std::ssize(weights) - 1),
        sums(shifted(table, 0) * weights[0]) {
    for (int64_t tap = 1; tap <= window; ++tap) sums.addcmul_(shifted(table, tap), weights[tap]);
  }

  Tensor shifted(const Tensor& places, int64_t tap) const {
    return places.narrow(0, tap, places.size(0) - window);
  }

  Tensor table;
  Tensors weights;
  int64_t window;
  Tensor sums;
};

// A parent's last tokens also get the gradients of its branches' windows, summed in fp32.
Tensor of_tokens(const Tensor& by_row, const ConvLayout& layout) {
  if (layout.lent_rows.defined()) {
    const Tensor sums = by_row.index_select(0, layout.lent_rows).to(at::kFloat);
    sums.index_add_(0, layout.lender_of_window, by_row.slice(0, layout.tokens).to(at::kFloat));
    by_row.index_copy_(0, layout.lent_rows, sums.to(by_row.scalar_type()));
  }
  return by_row.narrow(0, 0, layout.tokens);
}

}  // namespace

Tensor causal_conv(const Tensor& input, const Tensor& weight, const ConvLayout& layout,
                   const Tensor& windows) {
  const auto convolve = backend().kernels().convolve.or_else(convolve_reference);
  if (windows.defined()) {
    const Tensor rows = at::cat({input, windows.flatten(0, 1)});
    windows.copy_(rows.index_select(0, layout.next_windows).view_as(windows));
    return convolve(rows, weight, layout);
  }
  return with_gradient(
      {input, weight}, [&] { return Forward{convolve(input, weight, layout), {input, weight}}; },
      [layout](const Tensors& saved, const Tensor& gradient) {
        const Tensors gradients = backend().kernels().conv_gradients.or_else(conv_gradients_reference)(
            saved[0], saved[1], layout, gradient.contiguous());
        return Tensors{of_tokens(gradients[0], layout), gradients[1]};
      });
}

Tensor convolve_reference(const Tensor& rows, const Tensor& weight, const ConvLayout& layout) {
  const Shifts shifts(rows, weight, layout);
  return at::silu(shifts.sums)
      .to(rows.scalar_type())
      .index_select(0, layout.place_of_row.narrow(0, 0, layout.tokens) - shifts.window);
}

Tensors conv_gradients_reference(const Tensor& input, const Tensor& weight, const ConvLayout& layout,
                                 const Tensor& output_gradient) {
  const Shifts shifts(input, weight, layout);
  const Tensor by_place = padded_to(output_gradient, layout.sources.size(0))
                              .index_select(0, layout.row_of_place.slice(0, shifts.window));
  const Tensor of_sums = at::silu_backward(by_place.to(at::kFloat), shifts.sums);
  const Tensor of_table = of_sums.new_zeros(shifts.table.sizes());
  Tensors of_taps;
  for (int64_t tap = 0; tap <= shifts.window; ++tap) {
    of_taps.push_back((of_sums * shifts.shifted(shifts.table, tap)).sum(0));
    shifts.shifted(of_table, tap).addcmul_(of_sums, shifts.weights[tap]);
  }
  return {of_table.to(input.scalar_type()).index_select(0, layout.place_of_row),
          at::stack(of_taps, 1).unsqueeze(1)};
}

}  // namespace onefold::ops
