#pragma once

#include <array>

#include <c10/core/Event.h>

#include "rollout/kv_cache.h"

namespace onefold {

// A step's inputs on the device. Each is [rows], int32.
struct StepTensors {
  Tensor tokens;   // as the host knows them, or else -1
  Tensor sources;  // then the row of the step before that drew it
  Tensor positions;
  Tensor state_slots;
  DrawRules rules;
  // One for each pool of the cache.
  Tensors key_slots;
  std::vector<PagedRows> paged;
};

// A step's inputs, in one buffer that never moves and is filled by one copy. The host has two, so that it can
// fill one while the device has yet to read the other.
class StepInputs {
 public:
  StepInputs(const KvCache& cache, int64_t most_rows, int64_t longest_sequence);

  // A row for each sequence's last token and the drawing of its next, and then padding up to `rows`.
  void upload(std::span<Sequence* const> sequences, int64_t rows);
  // For each pool.
  const std::vector<Shape>& host_lengths() const { return host_lengths_; }
  // Views of the first rows.
  StepTensors tensors(int64_t rows, const DrawNeeds& needs) const;

 private:
  void write_row(int32_t* buffer, int64_t row, const Sequence& sequence) const;

  const KvCache& cache_;
  Sequence padding_;
  int64_t field_stride_;
  Shape table_starts_;  // by pool
  Shape table_widths_;
  Tensor on_device_;
  std::array<Tensor, 2> on_host_;
  std::vector<Shape> host_lengths_;
};

// What a step has drawn, on its way to the host.
struct StepResults {
  void wait() const;

  Tensor drawn;   // [rows, ops::kDrawnColumns]
  Tensor routes;  // [rows, choices per token], int32; undefined unless the step recorded them
  std::shared_ptr<c10::Event> arrival;  // none on the CPU
};

// Where a step leaves its results. The next one reads its tokens from there.
class StepOutputs {
 public:
  StepOutputs(int64_t most_rows, int64_t choices_per_token);

  const Tensor& drawn() const { return on_device_.drawn; }
  const Tensor& routes() const { return on_device_.routes; }
  // Does not wait. The results last until the next call but one.
  StepResults download(int64_t rows, bool with_routes);

 private:
  StepResults on_device_;
  std::array<StepResults, 2> on_host_;
};

}  // namespace onefold
