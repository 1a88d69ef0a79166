#include "rl/round.h"

#include "train/scorer.h"

namespace onefold {
namespace {

Sample sample_of(const Trajectory& trajectory) {
  return {.tokens = trajectory.tokens,
          .is_target = trajectory.loss_mask,
          .cutoffs = trajectory.cutoffs,
          .routes = trajectory.routes,
          .identity = (RandomKey(trajectory.group) / trajectory.sample).bits32()};
}

Trajectory for_training(const Trajectory& whole, bool with_routes) {
  return {.group = whole.group,
          .sample = whole.sample,
          .tokens = whole.tokens,
          .loss_mask = whole.loss_mask,
          .routes = with_routes ? whole.routes : std::vector<uint16_t>(),
          .logprobs = whole.logprobs,
          .cutoffs = whole.cutoffs,
          .advantage = whole.advantage};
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
  for (const int64_t i : trained(rules.samples_per_step, size())) {
    if (experiences_[i].old_logprobs.empty())
      experiences_[i].old_logprobs = experiences_[i].trajectory.logprobs;
  }
}

void Round::add(const std::vector<AnswerGroup>& groups) {
  const int64_t first = std::ssize(experiences_);
  for (const AnswerGroup& group : groups) {
    for (const Trajectory& whole : group) {
      whole.for_each_branch([&](const Trajectory& branch) {
        Trajectory own = for_training(branch, /*with_routes=*/true);
        own.finish_reason = whole.finish_reason;
        own.raw_reward = whole.raw_reward;
        own.advantage = whole.advantage;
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

Passes Round::Dealt::passes() const {
  Passes result{.sizes = pass_sizes};
  for (const Experience& experience : experiences) result.samples.push_back(sample_of(experience.trajectory));
  return result;
}

Shape Round::trained(int64_t first, int64_t end) const {
  Shape numbers;
  const auto start_of = [&](int64_t sample) {
    return sample < size() ? first_branches_[sample] : std::ssize(experiences_);
  };
  for (int64_t i = start_of(first); i < start_of(end) && mesh_.world().leads(); ++i) {
    const Trajectory& trajectory = experiences_[i].trajectory;
    if (trajectory.raw_reward && (!rules_.mask_truncated || !trajectory.truncated())) numbers.push_back(i);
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
  for (const int64_t i : numbers) samples.push_back(sample_of(experiences_[i].trajectory));
  return samples;
}

std::vector<Hand> Round::hands_of(const Shape& numbers) const {
  std::vector<Hand> hands = deal(samples_of(numbers), limit_, mesh_.layout().data());
  for (Hand& hand : hands) {
    for (int64_t& sample : hand.samples) sample = numbers[sample];
  }
  return hands;
}

Round::Dealt Round::copy_of(const Hand& hand, bool with_routes) const {
  Dealt dealt{.pass_sizes = hand.pass_sizes};
  for (const int64_t i : hand.samples) {
    const auto& [whole, old_logprobs, reference_logprobs, other_targets] = experiences_[i];
    dealt.experiences.push_back(
        {for_training(whole, with_routes), old_logprobs, reference_logprobs, other_targets});
  }
  return dealt;
}

void Round::measure(const Shape& numbers, std::vector<float> Experience::* field,
                    const std::function<Tensor(const Passes&)>& score) {
  const std::vector<Hand> hands = hands_of(numbers);
  const Dealt own = mesh_.to_replicas(
      [&](int64_t replica) { return copy_of(hands[replica], field != &Experience::reference_logprobs); });
  if (own.pass_sizes.empty()) return;
  const Tensor scores = score(own.passes());
  const std::vector<float> logprobs =
      mesh_.world().to_leader(mesh_.speaks_for_replica() ? to_vector<float>(scores) : std::vector<float>());
  auto next = logprobs.begin();
  for (const Hand& hand : hands) {
    for (const int64_t i : hand.samples) {
      const auto end = next + sample_of(experiences_[i].trajectory).targets();
      (experiences_[i].*field).assign(std::exchange(next, end), end);
    }
  }
}

void Round::measure_old_logprobs(const Decoder& policy, double temperature) {
  Shape numbers;
  for (int64_t first = rules_.samples_per_step; first < size(); first += rules_.samples_per_step)
    std::ranges::copy(needing_passes(trained(first, first + rules_.samples_per_step), /*needs_metrics=*/true),
                      std::back_inserter(numbers));
  measure(numbers, &Experience::old_logprobs,
          [&](const Passes& passes) { return score_passes(policy, passes, {temperature})[0]; });
}

void Round::measure_reference_logprobs(int64_t first_sample, const Decoder& reference, double temperature) {
  measure(trained(first_sample, size()), &Experience::reference_logprobs, [&](const Passes& passes) {
    return score_passes(reference, passes, {temperature}, {.use_adapters = false})[1];
  });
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
    common.probe_tokens.assign(probe.tokens.begin(), probe.tokens.end());
    common.probe_mask.assign(probe.is_target.begin(), probe.is_target.end());
  }
  const std::vector<Hand> hands = hands_of(passed);
  return mesh_.to_replicas([&](int64_t replica) {
    return Step{copy_of(hands[replica], /*with_routes=*/true), common.totals, common.probe_tokens,
                common.probe_mask};
  });
}

}  // namespace onefold
