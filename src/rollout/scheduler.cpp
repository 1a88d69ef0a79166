#include "rollout/scheduler.h"

#include <algorithm>

#include "base/error.h"

namespace onefold {

void Scheduler::add(Sequence sequence) {
  if (sequence.max_length > limits_.most_tokens()) {
    fail("a sequence of up to {} tokens cannot fit a KV pool that holds {}", sequence.max_length,
         limits_.most_tokens());
  }
  waiting_.push_back(std::move(sequence));
}

StepPlan Scheduler::plan() {
  StepPlan prefill = plan_prefill();
  return prefill.chunks.empty() ? plan_decode() : prefill;
}

StepPlan Scheduler::plan_prefill() {
  StepPlan plan{.is_prefill = true};
  int64_t budget = limits_.prefill_tokens;
  int64_t running_answers = std::ssize(running_);
  for (Sequence& sequence : waiting_) {
    // One that was just preempted waits until the host has all its tokens.
    if (sequence.in_flight > 0 || sequence.finished) break;
    if (budget == 0 || (sequence.blocks.empty() && !admit(sequence, running_answers))) break;
    plan.chunks.push_back({&sequence, std::min(budget, sequence.length() - sequence.computed)});
    budget -= plan.chunks.back().tokens;
    running_answers += sequence.answers;
  }
  return plan;
}

// Leaves a spare block for every answer, or the newcomer would be preempted at once.
bool Scheduler::admit(Sequence& sequence, int64_t running_answers) {
  const int64_t blocks = ceil_div(sequence.length(), limits_.block_tokens);
  const int64_t answers = running_answers + sequence.answers;
  if (running_answers > 0 &&
      (answers > limits_.running_sequences || blocks + answers > pool_.free_blocks())) {
    return false;
  }
  while (std::ssize(sequence.blocks) < blocks) sequence.blocks.push_back(pool_.allocate());
  sequence.slot = slots_.allocate();
  return true;
}

// Its next token starts a block, or goes into a block that its group still shares.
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
      const bool is_youngest = &sequence == &running_.back();
      preempt_youngest();
      if (is_youngest) return plan;
    }
    if (needs_block(sequence)) {
      const BlockId fresh = pool_.allocate();
      if (sequence.computed % limits_.block_tokens != 0) {
        plan.copies.push_back({sequence.blocks.back(), fresh});
        pool_.release(sequence.blocks.back());
        sequence.blocks.pop_back();
      }
      sequence.blocks.push_back(fresh);
    }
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
  if (!waiting_.empty() && &sequence == &waiting_.front())
    running_.splice(running_.end(), waiting_, waiting_.begin());

  std::vector<Sequence*> answers{&sequence};
  const int64_t count = std::exchange(sequence.answers, 1);
  for (int64_t sample = 1; sample < count; ++sample) {
    pool_.share(sequence.blocks);
    answers.push_back(&running_.emplace_back(sequence));
    answers.back()->trajectory.sample += sample;
    answers.back()->slot = slots_.allocate();
  }
  return answers;
}

void Scheduler::restart_prefill() {
  if (waiting_.empty() || waiting_.front().blocks.empty()) return;
  Sequence& sequence = waiting_.front();
  release(sequence);
  sequence.computed = 0;
  if (sequence.trajectory.response_length() == 0) sequence.trajectory.routes.clear();
}

std::vector<Trajectory> Scheduler::take_finished() {
  std::vector<Trajectory> finished;
  const auto take_from = [&](std::list<Sequence>& sequences) {
    // Among the waiting, only the preempted have sampled anything, and they come first.
    for (auto next = sequences.begin(); next != sequences.end() && next->trajectory.response_length() > 0;) {
      const auto sequence = next++;
      if (!sequence->finished || sequence->in_flight > 0) continue;
      if (!sequence->blocks.empty()) release(*sequence);
      finished.push_back(std::move(sequence->trajectory));
      sequences.erase(sequence);
    }
  };
  take_from(running_);
  take_from(waiting_);
  return finished;
}

}  // namespace onefold
