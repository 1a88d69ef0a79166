#include "rollout/scheduler.h"

#include <algorithm>

#include "base/error.h"

namespace onefold {

void Scheduler::add(Sequence sequence) {
  if (sequence.max_length > limits_.blocks * limits_.block_tokens) {
    fail("a sequence of up to {} tokens cannot fit a KV pool of {}", sequence.max_length,
         limits_.blocks * limits_.block_tokens);
  }
  waiting_.push_back(std::move(sequence));
}

StepPlan Scheduler::plan() {
  StepPlan prefill = plan_prefill();
  return prefill.chunks.empty() ? plan_decode() : prefill;
}

StepPlan Scheduler::plan_prefill() {
  StepPlan plan;
  int64_t budget = limits_.prefill_tokens;
  int64_t running_answers = std::ssize(running_);
  for (Sequence& sequence : waiting_) {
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
  return sequence.computed % limits_.block_tokens == 0 || pool_.is_shared(sequence.blocks.back());
}

StepPlan Scheduler::plan_decode() {
  StepPlan plan;
  for (Sequence& sequence : running_) {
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
    answers.back()->trajectory.sample = sample;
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
  for (Sequence& sequence : running_) {
    if (!sequence.finished) continue;
    release(sequence);
    finished.push_back(std::move(sequence.trajectory));
  }
  running_.remove_if([](const Sequence& sequence) { return sequence.finished; });
  return finished;
}

}  // namespace onefold
