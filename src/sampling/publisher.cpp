#include "sampling/publisher.h"

#include "base/random.h"
#include "device/backend.h"
#include "model/digest.h"
#include "sampling/sampler.h"
#include "train/scorer.h"

namespace onefold {
namespace {

constexpr size_t kNamedTensors = 8;
// For the median gap in log-prob over a few decoded tokens, whose kernels are not the trainer's.
constexpr double kDecodeToleranceFactor = 20;
constexpr double kLeastDecodeTolerance = 2e-3;

// The n-th holders of a parameter's shards make up its n-th whole copy.
struct ShardDigest {
  int64_t parameter;
  bool is_trainers;
  int64_t copy;
  uint64_t digest;
};

std::string listed(const std::vector<std::string>& names) {
  if (names.size() <= kNamedTensors) return joined(names, ", ");
  return formatted("{} and {} more", joined({names.begin(), names.begin() + kNamedTensors}, ", "),
                   names.size() - kNamedTensors);
}

}  // namespace

Publisher::Publisher(const World& job, const Roles& roles, const Decoder& model, Probe probe,
                     int64_t bucket_bytes)
    : job_(job),
      roles_(roles),
      model_(model),
      other_role_(Decoder::outline(model.spec(), model.lora(), Trainable::kNothing,
                                   roles.trains(job.rank()) ? roles.sampler : roles.trainer)),
      resharding_(job.group(identity_permutation(job.size()), Traffic::kActivations), {trainers()},
                  {engines(), roles.trainer.ranks},
                  model.lora() ? std::optional(ParameterKind::kAdapter) : std::nullopt, bucket_bytes),
      probe_(std::move(probe)) {}

void Publisher::publish(int64_t version, RolloutEngine* engine) {
  transfer();
  verify(version, engine);
  gather_fallbacks(job_);
}

void Publisher::transfer() const { resharding_.run(trainers(), engines()); }

void Publisher::verify(int64_t version, RolloutEngine* engine) {
  const std::string of_digests = compare_digests();
  has_compared_base_ = model_.lora().has_value();
  const std::string of_probes = compare_probes();
  std::string problem = job_.from_leader([&] { return of_digests.empty() ? of_probes : of_digests; });
  // Rounding may send a token to another expert, and change all that follows. A fault also shows on other
  // tokens.
  if (problem.empty() && !compare_samples(probe_.tokens, version, engine).empty())
    problem = compare_samples({probe_.tokens.begin() + (std::ssize(probe_.tokens) / 2), probe_.tokens.end()},
                              version, engine);
  if (!problem.empty())
    throw PublicationFailure(formatted(
        "version {} of the weights failed its check, and was not sampled from: {}", version, problem));
}

std::string Publisher::compare_digests() const {
  const Mesh& mesh = model_.mesh();
  std::vector<ShardDigest> own;
  std::vector<std::string> names;
  for (const Parameter& parameter : model_.parameters()) {
    if (parameter.is_held() && (!has_compared_base_ || parameter.kind == ParameterKind::kAdapter)) {
      const Shape holders = parameter.layout.holders(parameter.shape, mesh.layout(), mesh.rank());
      own.push_back({std::ssize(names), roles_.trains(job_.rank()),
                     std::ranges::find(holders, mesh.rank()) - holders.begin(),
                     digest_of(parameter.weight.value, model_.parameters().shard_of(parameter))});
    }
    names.push_back(parameter.name);
  }

  std::map<int64_t, std::map<std::pair<bool, int64_t>, uint64_t>> copies;
  for (const ShardDigest& shard : job_.to_leader(std::move(own)))
    copies[shard.parameter][{shard.is_trainers, shard.copy}] += shard.digest;
  std::vector<std::string> differing;
  for (const auto& [parameter, digests] : copies) {
    const uint64_t expected = digests.at({true, 0});
    if (std::ranges::any_of(digests, [&](const auto& copy) { return copy.second != expected; }))
      differing.push_back(names[parameter]);
  }
  return differing.empty()
             ? ""
             : formatted("not every rank has the trainer's {}; check the devices and their links",
                         listed(differing));
}

std::string Publisher::compare_probes() const {
  const Mesh& mesh = model_.mesh();
  const std::vector<uint8_t> every_token(probe_.tokens.size(), 1);
  // One for each replica.
  const std::vector<Sample> samples(mesh.layout().data(), {probe_.tokens, every_token});
  const auto own = to_vector<float>(score_samples(model_, samples, {.tokens = 1}).logprobs);
  const std::vector<float> all = job_.to_leader(mesh.world().leads() ? own : std::vector<float>());
  if (!job_.leads()) return "";

  const Tensor rows = to_tensor(all, at::kCPU).view({-1, std::ssize(probe_.tokens) - 1});
  if (!rows.isfinite().all().item<bool>()) return "its log-probs are not finite; lower --lr";
  const bool is_fp32 = backend().dtype() == at::kFloat;
  const Tensor gaps = is_fp32 ? (rows - rows[0]).abs() : (rows.exp() - rows[0].exp()).abs().mean(1);
  const auto gap = gaps.max().item<double>();
  if (gap <= probe_.tolerance) return "";
  return formatted(
      "an engine and the trainer differ on the probe by {:.3g} in {}, above --probe-tolerance {}; raise that "
      "only if the gap is rounding",
      gap, is_fp32 ? "log-prob" : "mean probability", probe_.tolerance);
}

std::string Publisher::compare_samples(const TokenIds& prompt, int64_t version, RolloutEngine* engine) const {
  const double own = decode_gap(prompt, version, engine);
  const double gap = job_.from_leader([&] { return own; });
  const double allowed = std::max(kLeastDecodeTolerance, kDecodeToleranceFactor * probe_.tolerance);
  if (gap <= allowed) return "";
  return formatted(
      "an engine's decode steps and the trainer differ by {:.3g} in log-prob, where --probe-tolerance allows "
      "{:.3g}; run onefold doctor, or try --disable-kernels graphs",
      gap, allowed);
}

// Each replica samples on from the prompt, through its own kernels, cache and graphs, and the trainer scores
// that.
double Publisher::decode_gap(const TokenIds& prompt, int64_t version, RolloutEngine* engine) const {
  // The first comes from the prefill. bf16 needs more to tell a fault from rounding.
  const int64_t decoded = backend().dtype() == at::kFloat ? 3 : 15;
  std::vector<Trajectory> answers;
  if (engine != nullptr) answers.push_back(engine->probe(prompt, 1 + decoded, RandomKey(version)));
  if (!model_.mesh()[Axis::kTensor].is_first()) answers.clear();
  answers = job_.to_leader(std::move(answers));
  if (!roles_.trains(job_.rank())) return 0;
  answers = model_.mesh().world().from_leader([&] { return std::move(answers); });
  if (answers.empty()) return 0;

  std::vector<Sample> samples;
  std::vector<float> sampled;
  for (const Trajectory& answer : answers) {
    samples.push_back({answer.tokens, answer.loss_mask});
    std::ranges::copy(answer.logprobs, std::back_inserter(sampled));
  }
  const Tensor scored = score_samples(model_, samples, {.tokens = KvCache::kProbeTokens}).logprobs.cpu();
  const Tensor gaps = (to_tensor(sampled, at::kCPU) - scored).abs().view({-1, 1 + decoded}).slice(1, 1);
  return std::get<0>(gaps.median(1)).max().item<double>();
}

}  // namespace onefold
