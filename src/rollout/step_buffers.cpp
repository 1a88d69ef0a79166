#include "rollout/step_buffers.h"

#include <bit>

#include <ATen/ops/zeros.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include "device/backend.h"
#include "model/batch.h"

namespace onefold {
namespace {

// Each pool has the last two. The block tables follow them.
enum Field : uint8_t {
  kToken,
  kSource,
  kPosition,
  kStateSlot,
  kNoiseKey,
  kColdness,
  kTopP,
  kTopK,
  kGreedy,
  kLength,
  kKeySlot
};

int64_t of_pool(Field field, size_t pool) { return field + (2 * static_cast<int64_t>(pool)); }

// In values, so that a field starts as a tensor of its own would.
constexpr int64_t kFieldAlignment = 128;

int32_t bits_of(double value) { return std::bit_cast<int32_t>(static_cast<float>(value)); }

}  // namespace

StepInputs::StepInputs(const KvCache& cache, int64_t most_rows, int64_t longest_sequence)
    : cache_(cache),
      padding_{.trajectory = {.tokens = {0}},
               .blocks = cache.for_padding().blocks,
               .slot = cache.for_padding().slot},
      field_stride_(round_up(most_rows, kFieldAlignment)),
      host_lengths_(cache.pagings().size()) {
  int64_t size = of_pool(kLength, cache.pagings().size()) * field_stride_;
  for (const Paging& paging : cache.pagings()) {
    table_starts_.push_back(round_up(size, kFieldAlignment));
    table_widths_.push_back(paging.blocks_for(std::max(longest_sequence, KvCache::kProbeTokens)));
    size = table_starts_.back() + (most_rows * table_widths_.back());
  }
  on_device_ = at::zeros({size}, backend().options().dtype(at::kInt));
  for (Tensor& buffer : on_host_)
    buffer = staging_for(backend().device(), on_device_.sizes(), at::kInt).zero_();
}

void StepInputs::write_row(int32_t* buffer, int64_t row, const Sequence& sequence) const {
  const auto set = [&](int64_t field, int64_t value) {
    buffer[(field * field_stride_) + row] = static_cast<int32_t>(value);
  };
  const int64_t position = sequence.length() - 1;
  set(kToken, sequence.in_flight > 0 ? -1 : sequence.trajectory.tokens.back());
  set(kSource, sequence.drawn_row);
  set(kPosition, position - position_lag(sequence.trajectory.images, position));
  set(kStateSlot, sequence.slot);
  for (size_t pool = 0; const Paging& paging : cache_.pagings()) {
    set(of_pool(kLength, pool), paging.held(sequence.length()));
    set(of_pool(kKeySlot, pool), paging.key_slot(sequence.blocks[pool], position));
    std::ranges::copy(sequence.blocks[pool], buffer + table_starts_[pool] + (row * table_widths_[pool]));
    ++pool;
  }

  const ops::SamplingRule& rule = sequence.rule;
  set(kNoiseKey, (sequence.key / sequence.trajectory.sample / sequence.length()).bits32());
  set(kColdness, bits_of(rule.is_greedy() ? 1 : 1 / rule.temperature));
  set(kTopP, bits_of(rule.truncates() ? rule.top_p : 1));
  set(kTopK, rule.truncates() ? std::clamp<int64_t>(rule.top_k, 0, std::numeric_limits<int32_t>::max()) : 0);
  set(kGreedy, rule.is_greedy() ? 1 : 0);
}

void StepInputs::upload(std::span<Sequence* const> sequences, int64_t rows) {
  std::swap(on_host_[0], on_host_[1]);
  for (int64_t row = 0; row < rows; ++row)
    write_row(on_host_[0].data_ptr<int32_t>(), row, row < std::ssize(sequences) ? *sequences[row] : padding_);
  for (size_t pool = 0; pool < host_lengths_.size(); ++pool) {
    Shape& lengths = host_lengths_[pool];
    lengths.assign(rows, 0);
    for (size_t row = 0; row < sequences.size(); ++row)
      lengths[row] = cache_.pagings()[pool].held(sequences[row]->length());
    // Attention over no key at all may be captured as other launches.
    if (sequences.empty()) lengths[0] = 1;
  }
  const int64_t used = table_starts_.back() + (rows * table_widths_.back());
  on_device_.narrow(0, 0, used).copy_(on_host_[0].narrow(0, 0, used), /*non_blocking=*/true);
}

StepTensors StepInputs::tensors(int64_t rows, const DrawNeeds& needs) const {
  const auto field = [&](int64_t which) { return on_device_.narrow(0, which * field_stride_, rows); };
  StepTensors all{.tokens = field(kToken),
                  .sources = field(kSource),
                  .positions = field(kPosition),
                  .state_slots = field(kStateSlot),
                  .rules = {field(kNoiseKey), field(kColdness).view(at::kFloat),
                            field(kTopP).view(at::kFloat), field(kTopK), field(kGreedy), needs}};
  for (size_t pool = 0; pool < host_lengths_.size(); ++pool) {
    const Tensor tables =
        on_device_.narrow(0, table_starts_[pool], rows * table_widths_[pool]).view({rows, -1});
    all.key_slots.push_back(field(of_pool(kKeySlot, pool)));
    all.paged.push_back({tables, field(of_pool(kLength, pool)), host_lengths_[pool]});
  }
  return all;
}

void StepResults::wait() const {
  if (arrival) arrival->synchronize();
}

StepOutputs::StepOutputs(int64_t most_rows, int64_t choices_per_token)
    : on_device_{at::zeros({most_rows, ops::kDrawnColumns}, backend().options().dtype(at::kFloat)),
                 at::empty({most_rows, choices_per_token}, backend().options().dtype(at::kInt))} {
  const at::Device device = backend().device();
  for (StepResults& results : on_host_) {
    results = {staging_for(device, drawn().sizes(), at::kFloat),
               staging_for(device, routes().sizes(), at::kInt),
               device.is_cpu() ? nullptr : std::make_shared<c10::Event>(device.type())};
  }
}

StepResults StepOutputs::download(int64_t rows, bool with_routes) {
  std::swap(on_host_[0], on_host_[1]);
  const auto copied = [&](const Tensor& to, const Tensor& from) {
    return to.narrow(0, 0, rows).copy_(from.narrow(0, 0, rows), /*non_blocking=*/true);
  };
  const StepResults& host = on_host_[0];
  StepResults results{copied(host.drawn, drawn()), with_routes ? copied(host.routes, routes()) : Tensor(),
                      host.arrival};
  const at::Device device = backend().device();
  if (results.arrival) results.arrival->record(c10::impl::VirtualGuardImpl(device.type()).getStream(device));
  return results;
}

}  // namespace onefold
