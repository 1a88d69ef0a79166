#include "preference/pair_objective.h"

#include "device/backend.h"

namespace onefold {

PairObjective::PairObjective(std::vector<Pair> pairs, std::vector<float> reference, const PairLoss& loss,
                             const Mesh& mesh, const MicroBatchLimit& limit)
    : pairs_(std::move(pairs)), loss_(loss), mesh_(mesh) {
  std::vector<float> lengths;
  std::vector<float> margins;
  for (const auto& [chosen, rejected, margin, row] : pairs_) {
    samples_.push_back(sample_of(chosen));
    lengths.push_back(static_cast<float>(samples_.back().targets()));
    if (loss.trains_prompts()) {
      std::ranges::transform(chosen.tokens, std::back_inserter(all_text_.emplace_back()),
                             std::not_fn(is_mark));
      samples_.back().is_target = all_text_.back();
    }
    nll_tokens_ += samples_.back().targets();
    samples_.emplace_back(sample_of(rejected)).completes_pair = true;
    lengths.push_back(static_cast<float>(samples_.back().targets()));
    margins.push_back(static_cast<float>(margin));
  }
  reference.resize(samples_.size());
  const at::Device device = backend().device();
  inputs_ = {.reference = to_tensor(reference, device).view({-1, 2}),
             .lengths = to_tensor(lengths, device).view({-1, 2}),
             .margins = to_tensor(margins, device)};
  inputs_.scores = inputs_.lengths.new_zeros(inputs_.lengths.sizes());
  nll_ = inputs_.lengths.new_zeros({1});

  const Group& replicas = mesh[Axis::kData];
  passes_ = Passes::of(samples_, deal(samples_, limit, replicas.size())[replicas.rank()]);
  if (!passes_.samples.empty()) index_own_targets();
}

void PairObjective::index_own_targets() {
  Shape own_pairs;
  Shape sides;
  std::vector<float> is_answer;
  std::vector<float> is_chosen;
  for (int64_t side = 0; side < std::ssize(passes_.samples); ++side) {
    const Sample& sample = passes_.samples[side];
    if (!sample.completes_pair) {
      own_pairs.push_back(sample.identity.value_or(0) / 2);
      first_targets_.push_back(std::ssize(sides));
    }
    const Pair& pair = pairs_[own_pairs.back()];
    for (size_t token = 1; token < sample.tokens.size(); ++token) {
      if (sample.is_target[token] == 0) continue;
      sides.push_back(side);
      is_answer.push_back((sample.completes_pair ? pair.rejected : pair.chosen).is_target[token]);
      is_chosen.push_back(sample.completes_pair ? 0 : 1);
    }
  }
  first_targets_.push_back(std::ssize(sides));
  const at::Device device = backend().device();
  own_pairs_ = to_tensor(own_pairs, device);
  sides_ = to_tensor(sides, device);
  is_answer_ = to_tensor(is_answer, device);
  is_chosen_ = to_tensor(is_chosen, device);
}

Tensor PairObjective::loss(const ops::TokenScores& scores, int64_t first) {
  const Tensor& logprobs = scores.logprobs;
  const auto here = [&](const Tensor& of_targets) { return of_targets.narrow(0, first, logprobs.size(0)); };
  const auto pair_at = [&](int64_t target) {
    return std::ranges::lower_bound(first_targets_, target) - first_targets_.begin();
  };
  const int64_t begin = pair_at(first);
  const int64_t count = pair_at(first + logprobs.size(0)) - begin;
  const Tensor numbers = own_pairs_.narrow(0, begin, count);
  const Tensor sums = logprobs.new_zeros({2 * count})
                          .index_add(0, here(sides_) - (2 * begin), logprobs * here(is_answer_))
                          .view({count, 2});
  const Tensor nll = -(logprobs * here(is_chosen_)).sum();
  inputs_.scores.index_copy_(0, numbers, sums.detach());
  nll_ += nll.detach();

  const auto own = [&](const Tensor& of_pairs) { return of_pairs.index_select(0, numbers); };
  const Tensor losses = loss_.of({sums, own(inputs_.reference), own(inputs_.lengths), own(inputs_.margins)});
  return (losses.sum() / std::ssize(pairs_)) + (nll * ratio(loss_.total_nll_weight(), nll_tokens_));
}

std::vector<float> PairObjective::scores() const {
  return to_vector<float>(mesh_.sum_over_replicas(inputs_.scores.clone()).flatten());
}

PairObjective::Sums PairObjective::sums() const {
  const PairLoss::Inputs all{mesh_.sum_over_replicas(inputs_.scores.clone()).cpu(), inputs_.reference.cpu(),
                             inputs_.lengths.cpu(), inputs_.margins.cpu()};
  const Tensor rewards = loss_.rewards(all);
  const auto total = [](const Tensor& values) { return values.sum().item<double>(); };
  return {.pairs = static_cast<double>(pairs_.size()),
          .pair_losses = total(loss_.of(all)),
          .right = total(rewards.select(1, 0) > rewards.select(1, 1)),
          .chosen_rewards = total(rewards.select(1, 0)),
          .rejected_rewards = total(rewards.select(1, 1)),
          .chosen_logprobs = total(all.scores.select(1, 0)),
          .chosen_tokens = total(all.lengths.select(1, 0)),
          .nll = total(mesh_.sum_over_replicas(nll_.clone()).cpu()),
          .nll_tokens = static_cast<double>(nll_tokens_)};
}

PairObjective::Sums& PairObjective::Sums::operator+=(const Sums& other) {
  for (double Sums::* const sum :
       {&Sums::pairs, &Sums::pair_losses, &Sums::right, &Sums::chosen_rewards, &Sums::rejected_rewards,
        &Sums::chosen_logprobs, &Sums::chosen_tokens, &Sums::nll, &Sums::nll_tokens})
    this->*sum += other.*sum;
  return *this;
}

double PairObjective::Sums::loss_of(const PairLoss& loss) const {
  return (pair_losses / pairs) + (loss.total_nll_weight() * nll / nll_tokens);
}

Json PairObjective::Sums::metrics(const std::string& prefix, const PairLoss& loss) const {
  Json metrics{{prefix + "/reward_accuracy", right / pairs},
               {prefix + "/reward_margin", (chosen_rewards - rejected_rewards) / pairs},
               {prefix + "/reward_chosen", chosen_rewards / pairs},
               {prefix + "/reward_rejected", rejected_rewards / pairs}};
  if (loss.kind != PairLossKind::kRewardModel)
    metrics[prefix + "/chosen_nll"] = -chosen_logprobs / chosen_tokens;
  return metrics;
}

}  // namespace onefold
