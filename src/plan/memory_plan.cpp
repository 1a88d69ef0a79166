#include "plan/memory_plan.h"

#include <c10/util/accumulate.h>

#include "model/decoder.h"
#include "parallel/redistribute.h"
#include "rollout/prefill_state.h"
#include "rollout/runner.h"
#include "train/portions.h"

namespace onefold {
namespace {

// Sizes that are chosen to fit leave the rest to fragmentation and to other processes.
constexpr int64_t kUsablePercent = 90;

Decoder outline_of(const Workload& workload, const Layout& layout) {
  const Trainable trainable = workload.lora ? Trainable::kAdapters : Trainable::kBase;
  return Decoder::outline(workload.spec, workload.lora, workload.trains ? trainable : Trainable::kNothing,
                          layout);
}

PassRows rows_with_prompts_of(int64_t prompt, const Workload& workload, int64_t tokens) {
  const int64_t samples = std::max<int64_t>(1, tokens / (prompt + workload.longest_answer));
  const bool shares_prompts = !workload.lora || workload.lora->dropout == 0;
  const int64_t repeated = shares_prompts ? samples - ceil_div(samples, workload.answers_per_prompt) : 0;
  const int64_t saved = std::max<int64_t>(0, prompt - (token_unit(workload.spec) - 1));
  return {tokens - (repeated * saved), tokens - (samples * prompt)};
}

}  // namespace

// Short prompts save the least by being shared, but a pass may hold just one answer to a long one.
PassRows rows_of(const Workload& workload, int64_t tokens) {
  if (workload.longest_answer == 0 || workload.longest_sample == 0) return {tokens, tokens};
  const int64_t longest = workload.longest_sample - workload.longest_answer;
  const PassRows of_long = rows_with_prompts_of(longest, workload, tokens);
  const PassRows of_short =
      rows_with_prompts_of(workload.shortest_prompt.value_or(longest), workload, tokens);
  return {std::max(of_long.computed, of_short.computed), std::max(of_long.scored, of_short.scored)};
}

int64_t total_of(const Purposes& purposes) {
  int64_t total = 0;
  for (const auto& purpose : purposes) total += purpose.second;
  return total;
}

MemoryPlan::MemoryPlan(Workload workload, DeviceProfile device)
    : workload_(std::move(workload)),
      device_(std::move(device)),
      element_size_(static_cast<int64_t>(c10::elementSize(device_.dtype))),
      stages_(stages_under(workload_.layout)) {
  const Stage whole = stages_under({}).front();
  parameters_ = whole.weights;
  trained_parameters_ = whole.trained;
  count_frozen();
  if (workload_.may_offload_frozen && device_.memory > 0) choose_offload(0, 0);
}

void MemoryPlan::count_frozen() {
  const Layout& layout = workload_.layout;
  for (const Workload::Frozen& model : workload_.frozen) {
    for (Stage& stage : stages_) stage.frozen.push_back(0);
    const Decoder outline = Decoder::outline(model.spec, std::nullopt, Trainable::kNothing, layout);
    for (const Parameter& parameter : outline.parameters()) {
      for (const int64_t stage : parameter.layout.stages)
        stages_[stage].frozen.back() +=
            c10::multiply_integers(parameter.shape) / parameter.layout.shards(parameter.shape, layout);
    }
  }
}

int64_t MemoryPlan::offloaded_frozen_bytes(int64_t ranks_per_host) const {
  if (!workload_.offloads_frozen) return 0;
  const Layout& layout = workload_.layout;
  Shape by_host(ceil_div(layout.ranks, ranks_per_host));
  for (int64_t rank = 0; rank < layout.ranks; ++rank) {
    const Shape& frozen = stages_[rank / (layout.ranks / layout.pipeline)].frozen;
    by_host[rank / ranks_per_host] += std::reduce(frozen.begin(), frozen.end());
  }
  return element_size_ * std::ranges::max(by_host);
}

std::vector<MemoryPlan::Stage> MemoryPlan::stages_under(const Layout& layout) const {
  std::vector<Stage> stages(layout.pipeline);
  auto layer = workload_.spec.layers.begin();
  for (auto stage = stages.begin();
       const int64_t count : layout.stage_layers(std::ssize(workload_.spec.layers))) {
    (stage++)->layers.assign(layer, layer + count);
    layer += count;
  }
  const Decoder outline = outline_of(workload_, layout);
  for (const Parameter& parameter : outline.parameters()) {
    const int64_t shards = parameter.layout.shards(parameter.shape, layout);
    const int64_t values = c10::multiply_integers(parameter.shape) / shards;
    const int64_t holders = std::ssize(parameter.layout.stages) * (layout.ranks / layout.pipeline) / shards;
    for (const int64_t index : parameter.layout.stages) {
      Stage& stage = stages[index];
      stage.weights += values;
      stage.has_tower |= is_of_vision(parameter.name);
      if (!parameter.is_trained) continue;
      if (is_of_vision(parameter.name))
        (is_of_a_merger(parameter.name) ? stage.trains_mergers : stage.trains_blocks) = true;
      stage.trained += values;
      stage.owned += values / holders;
      if (holders == 1) continue;
      stage.gradient_groups.insert(
          parameter.layout.holders(parameter.shape, layout, index * (layout.ranks / layout.pipeline)));
      stage.summed += values / holders;
      stage.summed_shards += values;
      stage.largest_summed_shard = std::max(stage.largest_summed_shard, values);
    }
  }
  return stages;
}

int64_t MemoryPlan::offloaded_bytes(int64_t ranks_per_host) const {
  if (!workload_.offloads_optimizer) return 0;
  const Layout& layout = workload_.layout;
  if (layout.ranks <= ranks_per_host) return optimizer_bytes();
  Shape by_host(ceil_div(layout.ranks, ranks_per_host));
  for (int64_t rank = 0; rank < layout.ranks; ++rank)
    by_host[rank / ranks_per_host] += stages_[rank / (layout.ranks / layout.pipeline)].owned;
  return 3 * kFp32Bytes * std::ranges::max(by_host);
}

void MemoryPlan::set_passes(int64_t pass_tokens, int64_t longest_sample) {
  workload_.pass_tokens = pass_tokens;
  workload_.longest_sample = longest_sample;
}

Footprint MemoryPlan::footprint(const Layout& layout) const {
  return {workload_.spec, {element_size_, layout.tensor, layout.context}};
}

int64_t MemoryPlan::most_working_bytes(const Footprint& footprint,
                                       const std::vector<LayerSpec>& layers) const {
  int64_t most = 0;
  for (const LayerSpec& layer : layers)
    most = std::max(most, footprint.working_bytes(layer, device_.fuses_delta_rule));
  return most;
}

// An image at either end of the tokens is encoded whole. The features are held, joined and spread out.
int64_t MemoryPlan::encoding_bytes(const ModelSpec& spec, int64_t tokens) const {
  if (!spec.vision || workload_.largest_image == 0) return 0;
  const int64_t largest = workload_.largest_image;
  const int64_t at_once = std::max(largest, std::min(tokens, ImageEmbedder::kTokensAtOnce));
  return (at_once * VisionTower::working_bytes(*spec.vision, element_size_)) +
         (((3 * tokens) + (2 * largest)) * spec.vision->outputs() * spec.hidden * element_size_);
}

int64_t MemoryPlan::training_image_bytes(size_t stage, int64_t tokens) const {
  const Stage& holdings = stages_[stage];
  const std::optional<VisionSpec>& vision = workload_.spec.vision;
  if (!vision || !holdings.has_tower) return 0;
  const int64_t own =
      std::min(tokens, ceil_div(tokens, workload_.layout.context) + (2 * workload_.largest_image));
  if (!holdings.trains_blocks && !holdings.trains_mergers) return encoding_bytes(workload_.spec, own);
  const auto in_flight = static_cast<int64_t>(stages_.size() - stage);
  return encoding_bytes(workload_.spec, own) +
         (own * (VisionTower::working_bytes(*vision, element_size_) +
                 (in_flight * VisionTower::kept_bytes(*vision, element_size_, holdings.trains_blocks,
                                                      workload_.recomputes))));
}

int64_t MemoryPlan::copy_bytes(const Layout& layout) const {
  if (layout.has_shards_of(workload_.layout)) return 0;
  const int64_t weights = stages_under(layout).front().weights * element_size_;
  return weights + std::min(2 * weights, kBucketBuffers * kBucketBytes);
}

// Those for activations are blocks of ranks, so there is one of each size.
int64_t MemoryPlan::communicators() const {
  const Layout& own = workload_.layout;
  std::set<int64_t> sizes{own.tensor, own.expert};
  if (workload_.trains) sizes.insert(own.ranks);
  if (const auto& sampling = workload_.sampling)
    sizes.insert({sampling->layout.tensor, sampling->layout.expert, sampling->layout.engine_ranks()});
  sizes.erase(1);
  const bool publishes = workload_.is_of_engines || workload_.engine_ranks > 0;
  return std::ssize(sizes) + (publishes ? 1 : 0) + (own.pipeline > 1 ? 1 : 0) + (own.context > 1 ? 1 : 0);
}

// Their pool holds what one step makes, apart from what prefill has cached; and the driver keeps each launch.
int64_t MemoryPlan::graph_bytes(const Workload::Sampling& sampling) const {
  constexpr int64_t kBytesPerLayerOfGraph = int64_t{256} << 10U;
  // Of attention, whose keys are split 16 ways at most, and of the libraries.
  constexpr int64_t kKeySplits = 16;
  constexpr int64_t kWorkspaceBytes = int64_t{64} << 20U;
  if (!device_.replays_graphs) return 0;
  const ModelSpec& spec = workload_.spec;
  const Layout& layout = sampling.layout;
  std::set<int64_t> sizes;
  for (int64_t rows = 1; rows <= sampling.sequences; ++rows)
    sizes.insert(Runner::padded_rows(rows, sampling.sequences, layout.tensor));
  const Footprint own = footprint(layout);
  const AttentionSpec& attention = spec.attention();
  const int64_t outputs = attention.heads * (attention.latent ? attention.latent->size : attention.head_size);
  const int64_t per_row = (own.step_bytes() * layout.engine_ranks() / layout.tensor) +
                          (kKeySplits * outputs * kFp32Bytes / layout.tensor);
  return (std::ssize(sizes) * std::ssize(spec.layers) * kBytesPerLayerOfGraph) + kWorkspaceBytes +
         (sampling.sequences * per_row) + (2 * own.head_bytes(sampling.sequences));
}

Purposes MemoryPlan::held(const Stage& stage) const {
  const bool optimizer_is_here = !workload_.offloads_optimizer || device_.is_host();
  const bool has_masters = device_.dtype != at::kFloat || workload_.offloads_optimizer;
  Purposes purposes{{"runtime", device_.runtime_bytes},
                    {"collective buffers",
                     (communicators() + std::ssize(stage.gradient_groups)) * device_.communicator_bytes},
                    {"weights", stage.weights * element_size_},
                    {"master weights", optimizer_is_here && has_masters ? stage.owned * kFp32Bytes : 0},
                    {"gradients", (stage.trained + stage.summed) * kFp32Bytes},
                    {"optimizer", optimizer_is_here ? 2 * stage.owned * kFp32Bytes : 0}};
  for (size_t i = 0; i < stage.frozen.size() && (!workload_.offloads_frozen || device_.is_host()); ++i)
    purposes.emplace_back(workload_.frozen[i].role, stage.frozen[i] * element_size_);
  if (&stage == &stages_.back()) {
    purposes.emplace_back("teacher's head", workload_.teacher_hidden * workload_.spec.vocabulary *
                                                element_size_ / workload_.layout.tensor);
  }
  return purposes;
}

Purposes MemoryPlan::passes(size_t stage, int64_t tokens) const {
  const Footprint own = footprint(workload_.layout);
  const Stage& holdings = stages_[stage];
  int64_t kept = 0;
  for (const LayerSpec& layer : holdings.layers)
    kept += workload_.recomputes ? own.input_bytes() : own.kept_bytes(layer);
  const int64_t in_flight = workload_.trains ? static_cast<int64_t>(stages_.size() - stage) : 0;
  const int64_t layers_at_work = workload_.recomputes ? 2 : 1;
  // Gloo copies a bucket once more.
  const int64_t buckets =
      std::min(holdings.summed_shards,
               holdings.largest_summed_shard + ((kBucketsInFlight - 1) * kGradientBucketValues));
  const auto [computed, scored] = rows_of(workload_, tokens);
  // Each answer has its own copy of a shared prompt's keys and values.
  const int64_t copied_keys = workload_.recomputes ? 0 : (tokens - computed) * own.copied_key_bytes();
  // A divergence has both models' log-probs, in fp32.
  const int64_t logits =
      workload_.teacher_hidden > 0
          ? (2 * own.trained_head_bytes(scored, /*fuses_logprobs=*/false)) +
                (scored * workload_.teacher_hidden * element_size_ / workload_.layout.context)
          : own.trained_head_bytes(scored, device_.fuses_logprobs);
  return {{"activations",
           copied_keys + (computed * ((in_flight * kept) +
                                      (layers_at_work * most_working_bytes(own, holdings.layers))))},
          {"images", training_image_bytes(stage, computed)},
          {"logits", stage + 1 == stages_.size() ? logits : 0},
          {"gradient buckets", buckets * kFp32Bytes * (device_.is_host() ? 2 : 1)}};
}

int64_t MemoryPlan::ring_tokens(const Workload::Sampling& sampling) const {
  const SchedulerLimits ample{.blocks = std::numeric_limits<BlockId>::max(),
                              .block_tokens = device_.kv_block_tokens,
                              .running_sequences = sampling.sequences,
                              .caches_prefixes = sampling.caches_prefixes};
  return ample.with_window_of(workload_.spec).pagings().back().blocks * ample.block_tokens;
}

Purposes MemoryPlan::sampling(const Workload::Sampling& sampling) const {
  const ModelSpec& spec = workload_.spec;
  const Footprint own = footprint(sampling.layout);

  // A layer's pages are gathered for a prefill and, without a paged kernel, a prompt's once for each answer.
  // The turns of episodes come with long pasts, which may fill the pool.
  const int64_t of_prefill = sampling.caches_prefixes ? 1 : 0;
  const int64_t gathered = device_.decodes_in_place ? of_prefill : sampling.answers_per_prompt;
  const int64_t attention_layers = std::max<int64_t>(1, spec.layers_with(Mixer::kAttention));
  const int64_t pool =
      own.kv_bytes(sampling.pool_tokens, std::min(sampling.pool_tokens, ring_tokens(sampling)));
  const int64_t spare_tokens = KvCache::spare_blocks(device_.kv_block_tokens) * device_.kv_block_tokens;
  const int64_t expanded =
      own.cost(spec.layers.front()).expanded_bytes *
      std::max(sampling.longest_sequence,
               std::min(PrefillState::kExpandedKeys, sampling.sequences * sampling.longest_sequence));
  // A prefill, or a step without its kernel, holds three copies of one layer's states.
  const SchedulerLimits limits{.running_sequences = sampling.sequences,
                               .caches_prefixes = sampling.caches_prefixes};
  const int64_t states = (limits.state_slots() + KvCache::kSpareSlots) * own.state_bytes_per_sequence();
  return {
      {"resharded weights", copy_bytes(sampling.layout)},
      {"KV pool", pool + own.kv_bytes(spare_tokens, spare_tokens) + (pool / attention_layers * gathered)},
      {"recurrent states", states + (3 * states / std::max<int64_t>(1, spec.layers_with(Mixer::kDeltaNet)))},
      {"prefill and logits", expanded + (sampling.prefill_tokens * most_working_bytes(own, spec.layers)) +
                                 (2 * own.head_bytes(sampling.sequences))},
      {"images", encoding_bytes(spec, sampling.prefill_tokens)},
      {"graphs", graph_bytes(sampling)}};
}

Purposes MemoryPlan::scoring(size_t stage, int64_t tokens) const {
  Purposes most;
  for (size_t i = 0; i < workload_.frozen.size(); ++i) {
    const auto& [role, spec] = workload_.frozen[i];
    const Footprint own(spec, {element_size_, workload_.layout.tensor, workload_.layout.context});
    const bool has_head = stage + 1 == stages_.size();
    const int64_t logits =
        has_head ? own.trained_head_bytes(rows_of(workload_, tokens).scored, device_.fuses_logprobs) : 0;
    const Purposes needed{{role, workload_.offloads_frozen ? stages_[stage].frozen[i] * element_size_ : 0},
                          {role + "'s pass", (tokens * most_working_bytes(own, spec.layers)) + logits +
                                                 (stage == 0 ? encoding_bytes(spec, tokens) : 0)}};
    if (total_of(needed) > total_of(most)) most = needed;
  }
  return most;
}

MemoryPlan::Usage MemoryPlan::usage() const {
  const Purposes of_sampling = workload_.sampling ? sampling(*workload_.sampling) : Purposes();
  Usage fullest;
  for (size_t stage = 0; stage < stages_.size(); ++stage) {
    Usage usage{held(stages_[stage]),
                workload_.pass_tokens > 0 ? passes(stage, workload_.pass_tokens) : Purposes(), of_sampling,
                scoring(stage, workload_.pass_tokens)};
    if (usage.peak() > fullest.peak()) fullest = std::move(usage);
  }
  for (Purposes* purposes : {&fullest.held, &fullest.passes, &fullest.sampling, &fullest.scoring}) {
    std::erase_if(*purposes, [](const auto& purpose) { return purpose.second == 0; });
  }
  return fullest;
}

int64_t MemoryPlan::spare_bytes(const Stage& stage) const {
  const int64_t ours = device_.free_memory > 0
                           ? std::min(device_.memory, device_.runtime_bytes + device_.free_memory)
                           : device_.memory;
  return (ours / 100 * kUsablePercent) - total_of(held(stage));
}

void MemoryPlan::choose_offload(int64_t pass_tokens, int64_t longest_sequence) {
  if (!workload_.may_offload_frozen || workload_.frozen.empty() || device_.is_host()) return;
  int64_t of_one_group = 0;
  if (auto group = workload_.sampling; group && longest_sequence > 0) {
    group->sequences = group->answers_per_prompt;
    group->pool_tokens = group->sequences * longest_sequence;
    of_one_group = total_of(sampling(*group));
  }
  for (size_t stage = 0; stage < stages_.size(); ++stage) {
    const int64_t of_passes = pass_tokens > 0 ? total_of(passes(stage, pass_tokens)) : 0;
    if (std::max(of_passes, of_one_group) > spare_bytes(stages_[stage])) workload_.offloads_frozen = true;
  }
}

void MemoryPlan::choose_recompute(int64_t pass_tokens) {
  for (size_t stage = 0; stage < stages_.size() && workload_.may_recompute; ++stage) {
    if (total_of(passes(stage, pass_tokens)) > spare_bytes(stages_[stage])) workload_.recomputes = true;
  }
}

int64_t MemoryPlan::fitting_pass_tokens() const {
  int64_t tokens = device_.batch_tokens * workload_.layout.context;
  for (size_t stage = 0; stage < stages_.size(); ++stage) {
    while (tokens > 1 && std::max(total_of(passes(stage, tokens)), total_of(scoring(stage, tokens))) >
                             spare_bytes(stages_[stage]))
      tokens = tokens * 7 / 8;
  }
  return tokens;
}

int64_t MemoryPlan::spare_for_sampling(const Workload::Sampling& sampling) const {
  int64_t least = device_.memory;
  for (const Stage& stage : stages_) least = std::min(least, spare_bytes(stage));
  return std::max<int64_t>(0, least - total_of(this->sampling(sampling)));
}

// Recurrent states may take half of the room, which leaves the other to the KV pool.
int64_t MemoryPlan::fitting_sequences(const Workload::Sampling& sampling) const {
  const int64_t state = footprint(sampling.layout).state_bytes_per_sequence();
  if (state == 0) return sampling.sequences;
  const int64_t room =
      spare_for_sampling({.layout = sampling.layout, .prefill_tokens = sampling.prefill_tokens});
  return std::clamp<int64_t>(room / (sampling.caches_prefixes ? 3 : 2) / state, 1, sampling.sequences);
}

// A token costs less once the rings of a window are all there, and nothing if every layer has them.
int64_t MemoryPlan::fitting_pool_tokens(Workload::Sampling sampling) const {
  const auto from = [&](int64_t tokens) {
    sampling.pool_tokens = tokens;
    const int64_t room = spare_for_sampling(sampling);
    const int64_t before = total_of(this->sampling(sampling));
    ++sampling.pool_tokens;
    const int64_t each = total_of(this->sampling(sampling)) - before;
    return tokens + (each == 0 && tokens > 0 ? 0 : room / std::max<int64_t>(1, each));
  };
  const int64_t tokens = from(0);
  return tokens > ring_tokens(sampling) ? from(ring_tokens(sampling)) : tokens;
}

}  // namespace onefold
