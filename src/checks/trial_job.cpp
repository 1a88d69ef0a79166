#include "checks/trial_job.h"

#include "device/backend.h"
#include "rollout/engine.h"
#include "train/scorer.h"
#include "train/trainer.h"

namespace onefold {
namespace {

constexpr int64_t kSteps = 3;
constexpr double kLearningRate = 1e-4;
constexpr MicroBatchLimit kLimit{.tokens = 256};

// Large enough for the logits to depend on every layer.
WeightSource trial_weights() { return random_weights(/*seed=*/1, /*normal_deviation=*/0.04); }

std::unique_ptr<Decoder> random_model(Trainable trainable, const Mesh& mesh = {}) {
  auto model = std::make_unique<Decoder>(trial_model(), std::nullopt, trainable, Placement{mesh});
  model->parameters().load(trial_weights());
  return model;
}

std::vector<TokenIds> random_sequences() {
  const auto vocabulary = static_cast<uint64_t>(trial_model().vocabulary);
  std::vector<TokenIds> sequences;
  for (const int64_t length : {150, 9, 70, 31}) {
    TokenIds& tokens = sequences.emplace_back();
    for (int64_t i = 0; i < length; ++i)
      tokens.push_back(static_cast<TokenId>((RandomKey(length) / i).bits() % vocabulary));
  }
  return sequences;
}

Tensor train(const Mesh& mesh) {
  const auto model = random_model(Trainable::kBase, mesh);
  const std::vector<TokenIds> sequences = random_sequences();
  const std::vector<uint8_t> every_token(sequences.front().size(), 1);
  std::vector<Sample> samples;
  samples.reserve(sequences.size());
  for (const TokenIds& tokens : sequences)
    samples.push_back({tokens, std::span(every_token).first(tokens.size())});

  Trainer trainer(*model, {.limit = kLimit});
  // From masters that bf16 holds exactly, the first updates would all be rounded away.
  trainer.optimizer().load(trial_weights());
  std::vector<double> figures;
  for (int64_t step = 0; step < kSteps; ++step) {
    CrossEntropy objective(count_targets(samples));
    trainer.accumulate(trainer.own_passes(samples), objective, {}, /*is_last=*/true);
    const StepResult result = trainer.apply(kLearningRate);
    figures.insert(figures.end(), {result.loss, result.gradient_norm});
  }
  return to_tensor(figures, at::kCPU).view({kSteps, 2});
}

std::vector<Trajectory> sample() {
  const auto model = random_model(Trainable::kNothing);
  const int64_t block_tokens = backend().profile().kv_block_tokens;
  RolloutEngine engine(*model, {},
                       {ceil_div(2048, block_tokens), block_tokens, /*running_sequences=*/8, kLimit.tokens});
  for (int64_t group = 0; const TokenIds& prompt : random_sequences()) {
    engine.add(
        {.group = group, .prompt = prompt, .answers = 2, .max_new_tokens = 12, .key = RandomKey(group)});
    ++group;
  }
  std::vector<Trajectory> answers;
  while (!engine.idle()) std::ranges::move(engine.step(0), std::back_inserter(answers));
  return answers;
}

double mean_logprob_gap(const std::vector<Trajectory>& answers) {
  std::vector<Sample> samples;
  std::vector<float> logprobs;
  for (const Trajectory& answer : answers) {
    samples.push_back({answer.tokens, answer.loss_mask});
    std::ranges::copy(answer.logprobs, std::back_inserter(logprobs));
  }
  const Tensor expected = score_samples(*random_model(Trainable::kNothing), samples, kLimit).logprobs;
  return (to_tensor(logprobs, at::kCPU) - expected).abs().mean().item<double>();
}

}  // namespace

ModelSpec trial_model() {
  return ModelSpec::from_config({{"model_type", "qwen3_5_moe_text"},
                                 {"num_hidden_layers", 2},
                                 {"full_attention_interval", 2},
                                 {"vocab_size", 512},
                                 {"hidden_size", 256},
                                 {"num_attention_heads", 8},
                                 {"num_key_value_heads", 2},
                                 {"head_dim", 128},
                                 {"linear_num_key_heads", 4},
                                 {"linear_num_value_heads", 8},
                                 {"num_experts", 16},
                                 {"num_experts_per_tok", 4},
                                 {"moe_intermediate_size", 64},
                                 {"shared_expert_intermediate_size", 128}},
                                "the trial model");
}

TrialJob::TrialJob(const Mesh& mesh) : dtype_(backend().dtype()), steps_(train(mesh)), answers_(sample()) {}

std::vector<Check> TrialJob::check_against_active_backend() const {
  const Tensor errors = (steps_ / train({}) - 1).abs().amax(0);
  const double tolerance = tolerance_of(dtype_);
  return {Check::of("training loss", tolerance / 10, [&] { return errors[0].item<double>(); }),
          Check::of("gradient norm", tolerance, [&] { return errors[1].item<double>(); }),
          Check::of("sampled log-probs", tolerance, [&] { return mean_logprob_gap(answers_); })};
}

}  // namespace onefold
