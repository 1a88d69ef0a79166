#include "rl/round.h"

#include <ranges>

namespace onefold {
namespace {

Trajectory for_training(const Trajectory& whole, bool with_routes) {
  return {.group = whole.group,
          .sample = whole.sample,
          .tokens = whole.tokens,
          .loss_mask = whole.loss_mask,
          .routes = with_routes ? whole.routes : std::vector<uint16_t>(),
          .logprobs = whole.logprobs,
          .cutoffs = whole.cutoffs,
          .advantage = whole.advantage,
          .images = whole.images};
}

bool are_of_one_episode(const Experience& left, const Experience& right) {
  return left.trajectory.group == right.trajectory.group && left.trajectory.sample == right.trajectory.sample;
}

}  // namespace

// A run may resume with a term of the loss that it lacked, so that samples without an advantage need passes
// after all. Their old log-probs were not measured, and count for nothing.
Round::Round(const Rules& rules, const Mesh& mesh, const MicroBatchLimit& limit,
             std::vector<Experience> saved)
    : experiences_(std::move(saved)), rules_(rules), mesh_(mesh), limit_(limit) {
  number_samples(0);
  for (const int64_t i : trained(first_of_later_steps(), size())) {
    std::vector<float>& old = experiences_[i].streams[stream::kOldLogprobs];
    if (old.empty()) old = experiences_[i].trajectory.logprobs;
  }
}

void Round::add(const std::vector<AnswerGroup>& groups) {
  const int64_t first = std::ssize(experiences_);
  for (const AnswerGroup& group : groups) {
    for (const Trajectory& whole : group) {
      whole.for_each_branch([&](const Trajectory& branch) {
        Trajectory own = for_training(branch, /*with_routes=*/true);
        own.finish_reason = whole.finish_reason;
        own.raw_reward = rules_.needs_rewards || whole.episode.has_failed ? whole.raw_reward : 0;
        experiences_.push_back({std::move(own)});
      });
    }
  }
  number_samples(first);
}

void Round::number_samples(int64_t first_experience) {
  for (auto first = experiences_.begin() + first_experience; first != experiences_.end();) {
    const auto end = std::find_if_not(first, experiences_.end(), [&](const Experience& other) {
      return are_of_one_episode(*first, other);
    });
    first_branches_.push_back(first - experiences_.begin());
    int64_t targets = 0;
    for (auto branch = first; branch != end; ++branch) targets += std::ssize(branch->trajectory.logprobs);
    for (; first != end; ++first)
      first->other_branches_targets = targets - std::ssize(first->trajectory.logprobs);
  }
}

void Round::set_advantages(const std::vector<AnswerGroup>& groups) {
  auto experience = experiences_.rbegin();
  for (const AnswerGroup& group : groups | std::views::reverse) {
    for (const Trajectory& whole : group | std::views::reverse)
      whole.for_each_branch(
          [&](const Trajectory& /*branch*/) { (experience++)->trajectory.advantage = whole.advantage; });
  }
}

int64_t Round::sample_of(int64_t experience) const {
  return std::ranges::upper_bound(first_branches_, experience) - first_branches_.begin() - 1;
}

std::vector<Experience*> Round::select(const Shape& numbers) {
  std::vector<Experience*> selected;
  for (const int64_t i : numbers) selected.push_back(&experiences_[i]);
  return selected;
}

Shape Round::trained(int64_t first_sample, int64_t end) const {
  Shape numbers = rewarded(first_sample, end);
  if (rules_.mask_truncated)
    std::erase_if(numbers, [&](int64_t i) { return experiences_[i].trajectory.truncated(); });
  return numbers;
}

Shape Round::rewarded(int64_t first_sample, int64_t end) const {
  Shape numbers;
  const auto start_of = [&](int64_t sample) {
    return sample < size() ? first_branches_[sample] : std::ssize(experiences_);
  };
  for (int64_t i = start_of(first_sample); i < start_of(end) && mesh_.world().leads(); ++i) {
    if (experiences_[i].trajectory.raw_reward) numbers.push_back(i);
  }
  return numbers;
}

bool Round::has_gradient(int64_t sample) const {
  return !rules_.advantage_only || experiences_[sample].trajectory.advantage != 0;
}

Shape Round::needing_passes(const Shape& trained, bool needs_metrics) const {
  Shape numbers;
  std::ranges::copy_if(trained, std::back_inserter(numbers), [&](int64_t i) { return has_gradient(i); });
  if (!numbers.empty() || !needs_metrics) return numbers;
  std::ranges::copy_if(trained, std::back_inserter(numbers), [&](int64_t i) {
    return experiences_[i].trajectory.group == experiences_[trained.front()].trajectory.group;
  });
  return numbers;
}

std::vector<Sample> Round::samples_of(const Shape& numbers) const {
  std::vector<Sample> samples;
  for (const int64_t i : numbers) samples.push_back(experiences_[i].sample());
  return samples;
}

std::vector<Hand> Round::hands_of(const Shape& numbers) const {
  std::vector<Hand> hands = deal(samples_of(numbers), limit_, mesh_.layout().data());
  for (Hand& hand : hands) {
    for (int64_t& sample : hand.samples) sample = numbers[sample];
  }
  return hands;
}

Dealt Round::copy_of(const Hand& hand, bool with_routes) const {
  Dealt dealt{.pass_sizes = hand.pass_sizes};
  for (const int64_t i : hand.samples) {
    const auto& [whole, streams, other_targets, teacher_prompt] = experiences_[i];
    dealt.experiences.push_back({for_training(whole, with_routes), streams, other_targets, teacher_prompt});
  }
  return dealt;
}

void Round::measure(const Shape& numbers, const std::vector<std::string>& streams, bool with_routes,
                    const Score& score) {
  const std::vector<Hand> hands = hands_of(numbers);
  const Dealt own = mesh_.to_replicas([&](int64_t replica) { return copy_of(hands[replica], with_routes); });
  if (own.pass_sizes.empty()) return;
  const Tensor scores = score(own);
  for (int64_t row = 0; row < std::ssize(streams); ++row) {
    const std::vector<float> values = mesh_.world().to_leader(
        mesh_.speaks_for_replica() ? to_vector<float>(scores[row]) : std::vector<float>());
    auto next = values.begin();
    for (const Hand& hand : hands) {
      for (const int64_t i : hand.samples) {
        const auto end = next + experiences_[i].sample().targets();
        experiences_[i].streams[streams[row]].assign(std::exchange(next, end), end);
      }
    }
  }
}

Shape Round::passed_in_later_steps() const {
  Shape numbers;
  for (int64_t first = first_of_later_steps(); first < size(); first += rules_.samples_per_step)
    std::ranges::copy(needing_passes(trained(first, first + rules_.samples_per_step), /*needs_metrics=*/true),
                      std::back_inserter(numbers));
  return numbers;
}

Round::Step Round::step(int64_t index, bool needs_metrics, int64_t first_sample) const {
  const Shape numbers =
      trained(std::max(first_sample, index * rules_.samples_per_step), (index + 1) * rules_.samples_per_step);
  const Shape passed = needing_passes(numbers, needs_metrics);

  const std::vector<Sample> samples = samples_of(numbers);
  const int64_t episodes = std::ranges::count_if(
      numbers, [&](int64_t i) { return std::ranges::binary_search(first_branches_, i); });
  Step common{.totals = {episodes, count_targets(samples), count_tokens(samples),
                         count_targets(samples_of(passed)), count_tokens(samples_of(passed)),
                         !passed.empty() && has_gradient(passed.front())}};
  for (const int64_t i : numbers) {
    const std::vector<float>& logprobs = experiences_[i].trajectory.logprobs;
    if (!std::ranges::binary_search(passed, i))
      common.totals.other_surprise -= std::reduce(logprobs.begin(), logprobs.end(), 0.0);
  }
  if (!samples.empty()) {
    const Sample& probe = *std::ranges::max_element(samples, {}, &Sample::targets);
    common.probe.tokens.assign(probe.tokens.begin(), probe.tokens.end());
    common.probe.is_target.assign(probe.is_target.begin(), probe.is_target.end());
    common.probe.images.assign(probe.images.begin(), probe.images.end());
  }
  const std::vector<Hand> hands = hands_of(passed);
  return mesh_.to_replicas([&](int64_t replica) {
    return Step{copy_of(hands[replica], /*with_routes=*/true), common.totals, common.probe};
  });
}

}  // namespace onefold
