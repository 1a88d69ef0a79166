#include "rollout/scheduler.h"

#include <algorithm>

#include "base/error.h"

namespace onefold {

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
  int64_t listed_blocks = 0;
  for (Sequence& sequence : waiting_) {
    // One that was just preempted waits until the host has all its tokens.
    if (sequence.in_flight > 0 || sequence.finished) break;
    // A pass gathers each sequence's keys, shared or not, and has memory for one pool of them.
    listed_blocks += ceil_div(sequence.length(), limits_.block_tokens);
    if (budget == 0 || listed_blocks > limits_.blocks) break;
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

  const int64_t blocks = ceil_div(sequence.length(), limits_.block_tokens);
  const int64_t wanted = blocks - (hit.tokens / limits_.block_tokens) + answers;
  while (pool_.free_blocks() < wanted && cache_.size() > (hit.tokens > 0 ? 1 : 0)) cache_.evict();
  if (running_answers > 0 && pool_.free_blocks() < wanted) return false;

  if (hit.tokens > 0) continue_from(hit, sequence, plan);
  if (hit.tokens == 0 || !has_states_) sequence.slot = allocate(slots_);
  while (std::ssize(sequence.blocks) < blocks) sequence.blocks.push_back(allocate(pool_));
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
  sequence.blocks.assign(entry.blocks.begin(),
                         entry.blocks.begin() + ceil_div(hit.tokens, limits_.block_tokens));
  pool_.share(sequence.blocks);
  if (entry.slot) slots_.share({sequence.slot = *entry.slot});
  std::vector<uint16_t>& routes = sequence.trajectory.routes;
  if (const int64_t end = std::ssize(entry.routes) / std::ssize(tokens) * hit.tokens;
      std::ssize(routes) < end)
    routes.insert(routes.end(), entry.routes.begin() + std::ssize(routes), entry.routes.begin() + end);

  // An episode takes back what it left, and then has nothing to copy.
  if (entry.request == sequence.trajectory.request && hit.tokens == std::ssize(tokens))
    cache_.erase(hit.entry);
  if (has_states_) unshare(slots_, sequence.slot, plan.slot_copies);
  if (hit.tokens % limits_.block_tokens != 0) unshare(pool_, sequence.blocks.back(), plan.copies);
}

BlockId Scheduler::allocate(BlockPool& pool) {
  while (pool.free_blocks() == 0 && cache_.size() > 0) cache_.evict();
  return pool.allocate();
}

void Scheduler::unshare(BlockPool& pool, BlockId& block, std::vector<StepPlan::BlockCopy>& copies) {
  while (pool.is_shared(block) && pool.free_blocks() == 0 && cache_.size() > 0) cache_.evict();
  if (!pool.is_shared(block)) return;
  copies.push_back({block, pool.allocate()});
  pool.release(std::exchange(block, copies.back().to));
}

// Its next token starts a block, or goes into a block that it still shares.
bool Scheduler::needs_block(const Sequence& sequence) const {
  return sequence.computed == std::ssize(sequence.blocks) * limits_.block_tokens ||
         pool_.is_shared(sequence.blocks.back());
}

StepPlan Scheduler::plan_decode() {
  StepPlan plan;
  int64_t listed_blocks = 0;
  for (Sequence& sequence : running_) {
    if (!sequence.needs_a_token()) continue;
    listed_blocks += ceil_div(sequence.length(), limits_.block_tokens);
    if (counts_shared_blocks_ && listed_blocks > limits_.blocks) break;
    while (needs_block(sequence) && pool_.free_blocks() == 0) {
      if (cache_.evict()) continue;
      const bool is_youngest = &sequence == &running_.back();
      preempt_youngest();
      if (is_youngest) return plan;
    }
    if (sequence.computed == std::ssize(sequence.blocks) * limits_.block_tokens)
      sequence.blocks.push_back(pool_.allocate());
    unshare(pool_, sequence.blocks.back(), plan.copies);
    plan.chunks.push_back({&sequence, 1});
  }
  return plan;
}

void Scheduler::release(Sequence& sequence) {
  pool_.release(sequence.blocks);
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
    pool_.share(sequence.blocks);
    Sequence& other = running_.emplace_back(sequence);
    other.trajectory.sample += sample;
    other.trajectory.request += sample;
    other.trajectory.cached_tokens = sequence.length();
    other.slot = allocate(slots_);
    answers.push_back(&other);
  }
  return answers;
}

void Scheduler::cache(const Sequence& sequence, BlockId slot, std::optional<int64_t> request) {
  const auto blocks = sequence.blocks.begin();
  cache_.keep(std::span(sequence.trajectory.tokens).first(sequence.computed),
              {.blocks = {blocks, blocks + ceil_div(sequence.computed, limits_.block_tokens)},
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
  const BlockId slot = allocate(slots_);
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
