#include "rollout/scheduler.h"

#include <algorithm>

#include "base/error.h"

namespace onefold {

SchedulerLimits SchedulerLimits::with_window_of(const ModelSpec& spec) const {
  SchedulerLimits limits = *this;
  limits.window = spec.window();
  limits.every_layer_slides =
      limits.window > 0 && spec.sliding_layers() == spec.layers_with(Mixer::kAttention);
  return limits;
}

std::vector<Paging> SchedulerLimits::pagings() const {
  const Paging plain{blocks, block_tokens};
  if (window == 0) return {plain};
  // No sequence has more than its ring, and a spare block when it is admitted.
  const Paging rings{std::min(blocks, state_slots() * (ceil_div(window, block_tokens) + 1)), block_tokens,
                     window};
  return every_layer_slides ? std::vector{rings} : std::vector{plain, rings};
}

void Scheduler::add(Sequence sequence) {
  if (sequence.max_length > limits_.most_tokens()) {
    fail("a sequence of up to {} tokens cannot fit a KV pool that holds {}", sequence.max_length,
         limits_.most_tokens());
  }
  // Keys can be shared up to any token, and a state only where it was kept.
  if (!has_states_ && sequence.shared_tokens > 0) sequence.shared_tokens = sequence.length();
  waiting_.push_back(std::move(sequence));
}

void Scheduler::abort(int64_t request) {
  cache_.erase_request(request);
  for (std::list<Sequence>* sequences : {&running_, &waiting_}) {
    const auto found = std::ranges::find_if(
        *sequences, [&](const Sequence& sequence) { return sequence.trajectory.request == request; });
    if (found == sequences->end()) continue;
    if (found->answers > 1) {
      // The group's other answers still need the prompt.
      --found->answers;
      ++found->trajectory.request;
      ++found->trajectory.sample;
    } else if (found->in_flight > 0) {
      found->finished = found->is_aborted = true;
    } else {
      if (!found->blocks.empty()) release(*found);
      sequences->erase(found);
    }
  }
}

StepPlan Scheduler::plan() {
  StepPlan prefill = plan_prefill();
  return prefill.chunks.empty() ? plan_decode() : prefill;
}

StepPlan Scheduler::plan_prefill() {
  StepPlan plan{.is_prefill = true};
  int64_t budget = limits_.prefill_tokens;
  int64_t running_answers = std::ssize(running_);
  Shape listed_blocks;
  for (Sequence& sequence : waiting_) {
    // One that was just preempted waits until the host has all its tokens.
    if (sequence.in_flight > 0 || sequence.finished) break;
    // A pass gathers each sequence's keys, shared or not, and has memory for one pool of them.
    if (budget == 0 || !pools_.can_list(sequence.length(), listed_blocks)) break;
    if (sequence.blocks.empty() && !admit(sequence, running_answers, plan)) break;
    const int64_t end =
        sequence.computed < sequence.shared_tokens ? sequence.shared_tokens : sequence.length();
    plan.chunks.push_back({&sequence, std::min(budget, end - sequence.computed)});
    budget -= plan.chunks.back().tokens;
    running_answers += sequence.answers;
  }
  return plan;
}

// Leaves a spare block for every answer, or the newcomer would be preempted at once.
bool Scheduler::admit(Sequence& sequence, int64_t running_answers, StepPlan& plan) {
  const int64_t answers = running_answers + sequence.answers;
  if (running_answers > 0 && answers > limits_.running_sequences) return false;
  // The last token is computed in any case, for its logits.
  const PrefixCache::Hit hit =
      cache_.find(std::span(sequence.trajectory.tokens).first(sequence.length() - 1));
  if (is_about_to_be_cached(sequence, hit.tokens, plan)) return false;

  const auto fits = [&] {
    return pools_.can_write({}, {hit.tokens, sequence.length() - hit.tokens}, answers);
  };
  while (!fits() && cache_.size() > (hit.tokens > 0 ? 1 : 0)) cache_.evict();
  if (running_answers > 0 && !fits()) return false;

  if (hit.tokens > 0) continue_from(hit, sequence, plan);
  if (hit.tokens == 0 || !has_states_) sequence.slot = allocate_slot();
  make_room(sequence);
  pools_.make_writable(sequence.blocks, sequence.uncomputed(), plan.copies);
  sequence.is_stale = false;
  if (sequence.trajectory.logprobs.empty()) sequence.trajectory.cached_tokens = hit.tokens;
  return true;
}

// Waiting a step for another's prefix costs less than computing it twice.
bool Scheduler::is_about_to_be_cached(const Sequence& sequence, int64_t cached, const StepPlan& plan) const {
  constexpr int64_t kLeastGain = 16;
  return std::ranges::any_of(plan.chunks, [&](const StepPlan::Chunk& chunk) {
    const Sequence& other = *chunk.sequence;
    if (other.computed >= other.shared_tokens) return false;
    const int64_t common = std::min(
        other.shared_tokens, common_prefix_length(other.trajectory.tokens, sequence.trajectory.tokens));
    return common >= cached + kLeastGain && (!has_states_ || common == other.shared_tokens);
  });
}

void Scheduler::continue_from(const PrefixCache::Hit& hit, Sequence& sequence, StepPlan& plan) {
  const auto& [tokens, entry] = *hit.entry;
  sequence.computed = hit.tokens;
  sequence.blocks = pools_.first_blocks(entry.blocks, hit.tokens);
  pools_.share(sequence.blocks);
  if (entry.slot) slots_.share({sequence.slot = *entry.slot});
  std::vector<uint16_t>& routes = sequence.trajectory.routes;
  if (const int64_t end = std::ssize(entry.routes) / std::ssize(tokens) * hit.tokens;
      std::ssize(routes) < end)
    routes.insert(routes.end(), entry.routes.begin() + std::ssize(routes), entry.routes.begin() + end);

  // An episode takes back what it left, and then has nothing to copy.
  if (entry.request == sequence.trajectory.request && hit.tokens == std::ssize(tokens))
    cache_.erase(hit.entry);
  if (has_states_) unshare_slot(sequence.slot, plan);
}

BlockId Scheduler::allocate_slot() {
  while (slots_.free_blocks() == 0 && cache_.size() > 0) cache_.evict();
  return slots_.allocate();
}

void Scheduler::unshare_slot(BlockId& slot, StepPlan& plan) {
  while (slots_.is_shared(slot) && slots_.free_blocks() == 0 && cache_.size() > 0) cache_.evict();
  if (!slots_.is_shared(slot)) return;
  plan.slot_copies.push_back({slot, slots_.allocate()});
  slots_.release(std::exchange(slot, plan.slot_copies.back().to));
}

bool Scheduler::make_room(const Sequence& sequence) {
  while (!pools_.can_write(sequence.blocks, sequence.uncomputed())) {
    if (!cache_.evict()) return false;
  }
  return true;
}

StepPlan Scheduler::plan_decode() {
  StepPlan plan;
  Shape listed_blocks;
  for (Sequence& sequence : running_) {
    if (!sequence.needs_a_token()) continue;
    if (counts_shared_blocks_ && !pools_.can_list(sequence.length(), listed_blocks)) break;
    while (!make_room(sequence)) {
      const bool is_youngest = &sequence == &running_.back();
      preempt_youngest();
      if (is_youngest) return plan;
    }
    pools_.make_writable(sequence.blocks, sequence.uncomputed(), plan.copies);
    plan.chunks.push_back({&sequence, 1});
  }
  return plan;
}

void Scheduler::release(Sequence& sequence) {
  pools_.release(sequence.blocks);
  slots_.release(sequence.slot);
}

void Scheduler::preempt_youngest() {
  release(running_.back());
  running_.back().computed = 0;
  waiting_.splice(waiting_.begin(), running_, std::prev(running_.end()));
  ++preemptions_;
}

std::vector<Sequence*> Scheduler::advance(const StepPlan::Chunk& chunk) {
  Sequence& sequence = *chunk.sequence;
  sequence.computed += chunk.tokens;
  if (sequence.computed < sequence.length()) return {};
  // Those that are being prefilled come first.
  for (auto place = waiting_.begin(); place != waiting_.end() && !place->blocks.empty(); ++place) {
    if (&*place != &sequence) continue;
    running_.splice(running_.end(), waiting_, place);
    break;
  }

  std::vector<Sequence*> answers{&sequence};
  const int64_t count = std::exchange(sequence.answers, 1);
  for (int64_t sample = 1; sample < count; ++sample) {
    pools_.share(sequence.blocks);
    Sequence& other = running_.emplace_back(sequence);
    other.trajectory.sample += sample;
    other.trajectory.request += sample;
    other.trajectory.cached_tokens = sequence.length();
    other.slot = allocate_slot();
    answers.push_back(&other);
  }
  return answers;
}

void Scheduler::cache(const Sequence& sequence, BlockId slot, std::optional<int64_t> request) {
  cache_.keep(std::span(sequence.trajectory.tokens).first(sequence.computed),
              {.blocks = pools_.first_blocks(sequence.blocks, sequence.computed),
               .slot = has_states_ ? std::optional(slot) : std::nullopt,
               .routes = sequence.trajectory.routes,
               .request = request});
}

std::optional<BlockId> Scheduler::cache_prompt(const Sequence& sequence) {
  // One that is computed again has routes for more than its prompt.
  if (sequence.computed != sequence.shared_tokens || !sequence.trajectory.logprobs.empty())
    return std::nullopt;
  if (!has_states_) {
    cache(sequence, 0, std::nullopt);
    return std::nullopt;
  }
  const BlockId slot = allocate_slot();
  cache(sequence, slot, std::nullopt);
  slots_.release(slot);
  return slot;
}

void Scheduler::on_new_weights() {
  cache_.clear();
  for (Sequence& sequence : running_) sequence.is_stale = true;
  for (Sequence& sequence : waiting_) {
    if (sequence.blocks.empty()) continue;
    release(sequence);
    sequence.computed = 0;
    if (sequence.trajectory.response_length() == 0) sequence.trajectory.routes.clear();
  }
}

std::vector<Trajectory> Scheduler::take_finished() {
  std::vector<Trajectory> finished;
  const auto take_from = [&](std::list<Sequence>& sequences) {
    // Among the waiting, only the preempted can have finished, and they come first.
    for (auto next = sequences.begin();
         next != sequences.end() && (next->finished || next->trajectory.response_length() > 0);) {
      const auto sequence = next++;
      if (!sequence->finished || sequence->in_flight > 0) continue;
      if (!sequence->blocks.empty()) {
        if (limits_.caches_prefixes && !sequence->is_stale && !sequence->is_aborted)
          cache(*sequence, sequence->slot, sequence->trajectory.request);
        release(*sequence);
      }
      if (!sequence->is_aborted) finished.push_back(std::move(sequence->trajectory));
      sequences.erase(sequence);
    }
  };
  take_from(running_);
  take_from(waiting_);
  return finished;
}

}  // namespace onefold
