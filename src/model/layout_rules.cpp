#include "model/layout_rules.h"

#include "base/error.h"
#include "base/numbers.h"

namespace onefold {
namespace {

Shape divisors_where(int64_t number, const std::function<bool(int64_t)>& works) {
  Shape divisors;
  for (int64_t divisor = 1; divisor <= number; ++divisor) {
    if (number % divisor == 0 && works(divisor)) divisors.push_back(divisor);
  }
  return divisors;
}

std::vector<std::string> as_texts(const Shape& values) {
  std::vector<std::string> texts(values.size());
  std::ranges::transform(values, texts.begin(), [](int64_t value) { return std::to_string(value); });
  return texts;
}

// "1, 3 or 9"
std::string alternatives(const Shape& values) {
  std::vector<std::string> texts = as_texts(values);
  const std::string last = texts.back();
  texts.pop_back();
  return texts.empty() ? last : joined(texts, ", ") + " or " + last;
}

// Of so many ranks that divide the heads. Empty if there is none.
std::string heads_problem(const ModelSpec& spec, int64_t size) {
  if (const int64_t heads = spec.attention().heads; heads % size != 0)
    return formatted("does not divide the model's {} attention heads", heads);
  if (spec.delta_net.key_heads % size != 0) {
    return formatted("does not divide the model's {} DeltaNet key heads", spec.delta_net.key_heads);
  }
  return "";
}

std::string tensor_problem(const ModelSpec& spec, int64_t size) {
  if (std::string problem = heads_problem(spec, size); !problem.empty()) return problem;
  if (const int64_t kv_heads = spec.attention().kv_heads; kv_heads % size != 0 && size % kv_heads != 0) {
    return formatted("is neither a divisor nor a multiple of the model's {} KV heads", kv_heads);
  }
  for (const int64_t width : {spec.vocabulary, spec.feed_forward, spec.experts.shared_width}) {
    if (width > 0 && width < size) return formatted("exceeds a width of {} in the model", width);
  }
  return "";
}

Shape tensor_sizes(const ModelSpec& spec, int64_t dividing) {
  return divisors_where(dividing, [&](int64_t size) { return tensor_problem(spec, size).empty(); });
}

Shape context_sizes(const ModelSpec& spec, int64_t tensor, int64_t dividing) {
  return divisors_where(dividing, [&](int64_t size) { return heads_problem(spec, tensor * size).empty(); });
}

Shape expert_sizes(const ModelSpec& spec, int64_t dividing) {
  return divisors_where(dividing,
                        [&](int64_t size) { return std::max<int64_t>(1, spec.experts.count) % size == 0; });
}

void check_stages(const ModelSpec& spec, const Layout& layout) {
  const int64_t layers = std::ssize(spec.layers);
  if (layout.pipeline > layers) {
    refuse("--pipeline-model-parallel-size {} exceeds the model's {}; use at most {}", layout.pipeline,
           counted(layers, "layer"), layers);
  }
  if (layout.first_stage_layers == 0 && layout.last_stage_layers == 0) return;
  if (layout.pipeline == 1) {
    refuse(
        "--decoder-first-pipeline-num-layers and --decoder-last-pipeline-num-layers need a pipeline; raise "
        "--pipeline-model-parallel-size, or leave them out");
  }
  const Shape counts = layout.stage_layers(layers);
  if (std::ranges::min(counts) < 1 || std::reduce(counts.begin(), counts.end()) != layers) {
    refuse(
        "--decoder-first-pipeline-num-layers and --decoder-last-pipeline-num-layers do not divide the "
        "model's {} layers among {} stages; every layer needs a stage, and every stage a layer",
        layers, layout.pipeline);
  }
}

void check_experts(const ModelSpec& spec, const Layout& layout) {
  if (layout.expert == 1) return;
  if (spec.experts.count == 0)
    refuse("--expert-model-parallel-size {}: the model has no experts; use 1", layout.expert);
  const int64_t stage_ranks = layout.ranks / layout.pipeline;
  const std::string working = alternatives(expert_sizes(spec, stage_ranks));
  if (spec.experts.count % layout.expert != 0) {
    refuse("--expert-model-parallel-size {} does not divide the model's {} experts; use {}", layout.expert,
           spec.experts.count, working);
  }
  if (stage_ranks % layout.expert != 0) {
    refuse(
        "--expert-model-parallel-size {} does not divide the {} of a pipeline stage; use {}, or a multiple "
        "of {} ranks (--nproc-per-node)",
        layout.expert, counted(stage_ranks, "rank"), working,
        std::lcm(layout.token_ranks(), layout.expert) * layout.pipeline);
  }
}

}  // namespace

void check_layout(const ModelSpec& spec, const Layout& layout) {
  if (const std::string problem = tensor_problem(spec, layout.tensor); !problem.empty()) {
    refuse("--tensor-model-parallel-size {} {}; use {}", layout.tensor, problem,
           alternatives(tensor_sizes(spec, spec.attention().heads)));
  }
  if (const std::string problem = heads_problem(spec, layout.token_ranks()); !problem.empty()) {
    refuse("--context-parallel-size {}{} {}; use {}", layout.context,
           layout.tensor > 1 ? formatted(" x --tensor-model-parallel-size {}", layout.tensor) : "", problem,
           alternatives(context_sizes(spec, layout.tensor, spec.attention().heads)));
  }
  check_stages(spec, layout);
  if (const int64_t replica = layout.token_ranks() * layout.pipeline; layout.ranks % replica != 0) {
    refuse(
        "--tensor-model-parallel-size {}{} x --pipeline-model-parallel-size {} needs a multiple of {} ranks, "
        "and training has {}; set --nproc-per-node to match, or use sizes whose product is {}",
        layout.tensor, layout.context > 1 ? formatted(" x --context-parallel-size {}", layout.context) : "",
        layout.pipeline, replica, layout.ranks,
        alternatives(divisors_where(layout.ranks, [](int64_t /*size*/) { return true; })));
  }
  check_experts(spec, layout);
}

void check_frozen_layout(const ModelSpec& spec, Layout layout) {
  if (spec.experts.count == 0) layout.expert = 1;
  check_layout(spec, layout);
}

std::vector<Layout> possible_layouts(const ModelSpec& spec, int64_t ranks) {
  std::vector<Layout> layouts;
  for (const int64_t pipeline :
       divisors_where(ranks, [&](int64_t size) { return size <= std::ssize(spec.layers); })) {
    for (const int64_t tensor : tensor_sizes(spec, ranks / pipeline)) {
      for (const int64_t context : context_sizes(spec, tensor, ranks / pipeline / tensor)) {
        for (const int64_t expert : expert_sizes(spec, ranks / pipeline))
          layouts.push_back({ranks, tensor, pipeline, expert, context});
      }
    }
  }
  return layouts;
}

Layout sampler_layout(const ModelSpec& spec, const Layout& trainer, std::optional<int64_t> engine_ranks) {
  const Layout like_trainer{.ranks = trainer.ranks, .tensor = trainer.tensor, .expert = trainer.expert};
  if (!engine_ranks || engine_ranks == trainer.engine_ranks()) return like_trainer;
  // Where the heads do not go round, replicas of the attention share the experts.
  const auto with_engines_of = [&](int64_t size) {
    return Layout{.ranks = trainer.ranks,
                  .tensor = tensor_sizes(spec, size).back(),
                  .expert = expert_sizes(spec, size).back()};
  };
  const Shape sizes = divisors_where(
      trainer.ranks, [&](int64_t size) { return with_engines_of(size).engine_ranks() == size; });
  if (std::ranges::count(sizes, *engine_ranks) == 0) {
    refuse(
        "--rollout-num-gpus-per-engine {} must divide both the {} that sample and the model's heads{}; use "
        "{}",
        *engine_ranks, counted(trainer.ranks, "rank"), spec.experts.count > 0 ? " or experts" : "",
        alternatives(sizes));
  }
  return with_engines_of(*engine_ranks);
}

Layout separate_sampler_layout(const ModelSpec& spec, const Layout& trainer, int64_t ranks,
                               std::optional<int64_t> engine_ranks) {
  const int64_t tensor = tensor_sizes(spec, std::gcd(trainer.tensor, ranks)).back();
  return sampler_layout(spec, {.ranks = ranks, .tensor = tensor, .expert = std::gcd(trainer.expert, ranks)},
                        engine_ranks);
}

std::string layout_text(const ModelSpec& spec, const Layout& layout) {
  std::string text = formatted(
      "{}: tensor {}{} x data {} x pipeline {}", counted(layout.ranks, "rank"), layout.tensor,
      layout.context > 1 ? formatted(" x context {}", layout.context) : "", layout.data(), layout.pipeline);
  if (layout.pipeline > 1)
    text += formatted(" ({} layers)", joined(as_texts(layout.stage_layers(std::ssize(spec.layers))), ", "));
  if (layout.expert > 1) text += formatted(", experts over {}", layout.expert);
  return text;
}

}  // namespace onefold
