#include "backends/cpu/kernels.h"
#include "backends/cpu/simd.h"

namespace onefold::cpu {

// DeltaNet for one token of each sequence, in place.
namespace {

ONEFOLD_SIMD float inverse_length(const float* vector, int64_t size) {
  return 1 / std::sqrt(dot(vector, vector, size) + static_cast<float>(kUnitLengthEpsilon));
}

float softplus(float x) { return x > 20 ? x : std::log1p(std::exp(x)); }

}  // namespace

Tensor conv_step(const Tensor& input, const Tensor& weight, const Tensor& windows, const Tensor& slots) {
  Tensor output = input.new_empty(input.sizes());
  const Tensor by_tap = weight.squeeze(1).t().contiguous();
  const int64_t window = windows.size(1);
  const int64_t channels = input.size(1);
  const Rows inputs(input);
  const Rows taps(by_tap);
  const Rows kept(windows);
  const Rows outputs(output);
  for_each_row(input.size(0), channels, [&, slot = indices_of(slots)](int64_t row) ONEFOLD_SIMD {
    for_each_span(channels, [&](Span span) ONEFOLD_SIMD {
      Lanes sum{};
      for (int64_t tap = 0; tap <= window; ++tap) {
        const Lanes x = span.load(tap < window ? kept.at(slot[row], tap) : inputs.at(row));
        sum += x * span.load(taps.at(tap));
        if (tap > 0) span.store(kept.at(slot[row], tap - 1), x);
      }
      span.store(outputs.at(row), sum * sigmoid(sum));
    });
  });
  return output;
}

// A line of a state is read once for both of its products, and stays in the cache until it is updated.
Tensor delta_step(const DeltaProjections& x, const Tensor& states, const Tensor& slots) {
  constexpr int64_t kValuesAhead = 1024;
  Tensor output = x.value.new_empty(x.value.sizes());
  const int64_t heads = x.value.size(1);
  const int64_t sharing = heads / x.key.size(1);
  const int64_t keys = x.key.size(2);
  const int64_t values = x.value.size(2);
  const std::array vectors{Rows(x.query), Rows(x.key), Rows(x.value), Rows(output), Rows(states)};
  const Rows betas(x.beta_logit);
  const Rows time_steps(x.time_step);
  for_each_row(
      output.size(0) * heads, keys * values, [&, slot = indices_of(slots)](int64_t task) ONEFOLD_SIMD {
        const int64_t row = task / heads;
        const int64_t head = task % heads;
        const float* query = vectors[0].at(row, head / sharing);
        const float* key = vectors[1].at(row, head / sharing);
        const float* value = vectors[2].at(row, head);
        float* read = vectors[3].at(row, head);
        float* line = vectors[4].at(slot[row], head);

        const float time_step = softplus(*time_steps.at(row, head) + values_of(x.time_step_bias)[head]);
        const float decay = std::exp(-std::exp(values_of(x.log_decay_rate)[head]) * time_step);
        const float beta = 1 / (1 + std::exp(-*betas.at(row, head)));
        const float key_scale = inverse_length(key, keys);
        const float query_scale = inverse_length(query, keys) / std::sqrt(static_cast<float>(keys));
        const float overlap = dot(query, key, keys);
        for (int64_t i = 0; i < values; ++i, line += keys) {
          Lanes by_key{};
          Lanes by_query{};
          for_each_span(keys, [&](Span span) ONEFOLD_SIMD {
            __builtin_prefetch(line + span.first + kValuesAhead);
            by_key += span.load(line) * span.load(key);
            by_query += span.load(line) * span.load(query);
          });
          const float correction = beta * (value[i] - (decay * key_scale * sum_of(by_key))) * key_scale;
          read[i] = ((decay * sum_of(by_query)) + (correction * overlap)) * query_scale;
          for_each_span(keys, [&](Span span) ONEFOLD_SIMD {
            span.store(line, (span.load(line) * decay) + (span.load(key) * correction));
          });
        }
      });
  return output;
}

}  // namespace onefold::cpu
