#include "checks/graph_trial.h"

#include "checks/trial_job.h"
#include "device/backend.h"
#include "rollout/engine.h"

namespace onefold {
namespace {

class RerunningGraph final : public Graph {
 public:
  explicit RerunningGraph(std::function<void()> work) : work_(std::move(work)) {}
  void replay(const std::vector<Shape>& /*host_lengths*/) override { work_(); }

 private:
  std::function<void()> work_;
};

class RerunningPool final : public GraphPool {
 public:
  std::unique_ptr<Graph> capture(const std::function<void()>& work) override {
    return std::make_unique<RerunningGraph>(work);
  }
};

// With the model's kinds of layer and its heads, since those choose the kernels.
ModelSpec narrow_model(const KernelSizes& sizes) {
  ModelSpec spec = trial_model();
  spec.hidden = 64;
  spec.rotary.frequencies.resize(sizes.rotary_pairs, 0.01F);
  spec.delta_net = {1, 2, sizes.delta_key, sizes.delta_value, sizes.conv_width};
  spec.feed_forward = 64;
  if (sizes.delta_key == 0) spec.layers = {{.mixer = Mixer::kAttention, .has_experts = true}};
  AttentionSpec attention = trial_model().attention();
  attention.heads = sizes.heads_per_kv;
  attention.kv_heads = 1;
  attention.head_size = sizes.head;
  if (const int64_t rotary = 2 * sizes.rotary_pairs; sizes.latent > 0) {
    attention.latent = {.size = sizes.latent,
                        .plain_size = sizes.head - rotary,
                        .rotary_size = rotary,
                        .value_size = sizes.head,
                        .scale = 0.05};
  }
  if (sizes.expert_groups > 0) spec.experts.sigmoid = {.groups = 4, .kept_groups = 2};
  for (LayerSpec& layer : spec.layers) {
    layer.has_experts = sizes.experts > 0;
    layer.attention = attention;
  }
  // Beside a layer without one, since the two have other lengths.
  if (sizes.window > 0) {
    LayerSpec& sliding = spec.layers.emplace_back(spec.layers.back());
    sliding.mixer_index = sliding.experts_index = 1;
    sliding.attention.window = 5;
  }
  return spec;
}

// A step is padded, one sequence enters a new block, and the others go on in a graph of fewer rows.
std::vector<Trajectory> sample_briefly(const Decoder& model) {
  const int64_t block_tokens = backend().profile().kv_block_tokens;
  RolloutEngine engine(
      model, {}, {.blocks = 6, .block_tokens = block_tokens, .running_sequences = 4, .prefill_tokens = 256});
  TokenIds prompt(block_tokens - 2);
  std::iota(prompt.begin(), prompt.end(), 1);
  engine.add({.prompt = prompt, .max_new_tokens = 5, .key = RandomKey(1)});
  engine.add(
      {.prompt = {7, 3}, .answers = 2, .max_new_tokens = 8, .key = RandomKey(2), .rule = {{.top_p = 0.9}}});
  std::vector<Trajectory> answers;
  while (!engine.idle()) std::ranges::move(engine.step(0), std::back_inserter(answers));
  return answers;
}

}  // namespace

std::unique_ptr<GraphPool> rerunning_graph_pool() { return std::make_unique<RerunningPool>(); }

double graph_trial(Kernels kernels, const KernelSizes& sizes) {
  const Decoder model(narrow_model(sizes), std::nullopt, Trainable::kNothing);
  model.parameters().load(random_weights(/*seed=*/1, /*normal_deviation=*/0.15));
  backend().set_kernels(kernels);
  const std::vector<Trajectory> replayed = sample_briefly(model);
  kernels.graphs.run = rerunning_graph_pool;
  backend().set_kernels(kernels);
  double gap = 0;
  for (auto actual = replayed.begin(); const Trajectory& expected : sample_briefly(model)) {
    if (actual->tokens != expected.tokens) return 1;
    for (size_t i = 0; i < expected.logprobs.size(); ++i)
      gap = std::max<double>(gap, std::abs(actual->logprobs[i] - expected.logprobs[i]));
    ++actual;
  }
  return gap;
}

}  // namespace onefold
