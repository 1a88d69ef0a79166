#include "backends/cpu/kernels.h"
#include "backends/cpu/simd.h"

namespace onefold::cpu {

Tensor sum_choices(const Tensor& rows, const Tensor& places, const Tensor& weights) {
  const int64_t per_token = places.size(1);
  const int64_t hidden = rows.size(1);
  Tensor output = rows.new_empty({places.size(0), hidden});
  const Rows terms(rows);
  const Rows sums(output);
  const float* factors = weights.defined() ? values_of(weights) : nullptr;
  for_each_row(places.size(0), per_token * hidden,
               [&, place = indices_of(places)](int64_t token) ONEFOLD_SIMD {
                 for_each_span(hidden, [&](Span span) ONEFOLD_SIMD {
                   Lanes sum{};
                   for (int64_t choice = token * per_token; choice < (token + 1) * per_token; ++choice)
                     sum += span.load(terms.at(place[choice])) * (factors != nullptr ? factors[choice] : 1);
                   span.store(sums.at(token), sum);
                 });
               });
  return output;
}

Tensors choice_gradients(const Tensor& rows, const Tensor& places, const Tensor& weights,
                         const Tensor& output_gradient) {
  const int64_t per_token = places.size(1);
  const int64_t hidden = rows.size(1);
  Tensors gradients{rows.new_empty(rows.sizes()), weights.new_empty(weights.sizes())};
  const Rows terms(rows);
  const Rows of_sums(output_gradient);
  const Rows of_terms(gradients[0]);
  for_each_row(places.numel(), hidden,
               [&, place = indices_of(places), factors = values_of(weights),
                of_factors = values_of(gradients[1])](int64_t choice) ONEFOLD_SIMD {
                 const float* of_sum = of_sums.at(choice / per_token);
                 of_factors[choice] = dot(terms.at(place[choice]), of_sum, hidden);
                 for_each_span(hidden, [&](Span span) ONEFOLD_SIMD {
                   span.store(of_terms.at(place[choice]), span.load(of_sum) * factors[choice]);
                 });
               });
  return gradients;
}

}  // namespace onefold::cpu
