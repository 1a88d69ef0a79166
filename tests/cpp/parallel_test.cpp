#include "checks/graph_trial.h"
#include "device/kernel_slots.h"
#include "model/layout_rules.h"
#include "model/reshard.h"
#include "rollout/engine.h"
#include "run/training_state.h"
#include "support.h"
#include "take_step.h"
#include "thread_ranks.h"
#include "train/scorer.h"

namespace onefold::testing {
namespace {

using Weights = std::map<std::string, Tensor>;

// Empty but on the leader.
Weights gather(const Decoder& model) {
  Weights weights;
  const WeightSource source = gathered_weights(model.parameters());
  for (const Parameter& parameter : model.parameters()) {
    if (const Tensor whole = source(parameter, Region::whole(parameter.shape)); whole.defined())
      weights[parameter.name] = whole;
  }
  return weights;
}

// With no value left at 0 or 1, not even an adapter's.
Tensor awkward_weights(const ParameterSpec& parameter, const Region& region) {
  return random_weights(/*seed=*/3, /*normal_deviation=*/0.3)({parameter.name, parameter.shape}, region);
}

struct Job {
  ModelSpec spec;
  std::optional<LoraSpec> lora;
  TrainerConfig config;
  std::deque<TokenIds> tokens;
  std::deque<std::vector<uint8_t>> masks;
  std::vector<std::vector<Sample>> steps;
};

struct Outcome {
  std::vector<StepResult> steps;
  Weights weights;
  Tensor logprobs;
};

void reshard(const Parameters& from, const Parameters& to, int64_t bucket_bytes = kBucketBytes) {
  Resharding(from.mesh().all(), {from}, {to}, std::nullopt, bucket_bytes).run(from, to);
}

class ParallelTest : public CpuTest {
 protected:
  // Between them, every kind of parameter. No width divides evenly.
  ModelSpec random_spec(int trial) {
    constexpr std::array kFamilies{"qwen3_5_moe", "llama",      "qwen3_5",  "qwen3_moe",
                                   "deepseek_v3", "qwen3_next", "glm4_moe", "mistral"};
    const std::string family = kFamilies.at(trial % kFamilies.size());
    if (family == "deepseek_v3") return ModelSpec::from_config(latent_config(), "the test's config");
    Json config = hybrid_config();
    config.update({{"model_type", family},
                   {"n_routed_experts", 8},
                   {"sliding_window", 5},
                   {"tie_word_embeddings", between(0, 1) == 1},
                   {"num_key_value_heads", between(1, 2)},
                   {"attention_bias", true},
                   {"mlp_bias", true},
                   {"mlp_only_layers", {1}}});
    return ModelSpec::from_config(config, "the test's config");
  }

  Layout random_layout(const ModelSpec& spec, int64_t ranks) {
    const std::vector<Layout> layouts = possible_layouts(spec, ranks);
    return layouts[between(0, std::ssize(layouts) - 1)];
  }
  int64_t random_ranks() { return std::array{2, 3, 4, 4, 6, 8, 8}.at(between(0, 6)); }

  static LoraSpec lora_on(const ModelSpec& spec) {
    return {.rank = 3, .alpha = 5, .dropout = 0.2, .modules = adaptable_modules(spec)};
  }

  // The last step has one short row, which leaves replicas, and ranks of a tensor group, with nothing.
  Job random_job(int trial) {
    Job job{random_spec(trial)};
    if (between(0, 2) == 0) job.lora = lora_on(job.spec);
    job.config = {.adamw = {.epsilon = 1e-3, .on_host = between(0, 1) == 1},
                  .limit = {.tokens = between(10, 90)},
                  .recompute = between(0, 1) == 1,
                  .bucket_values = between(1, 3000)};
    for (const int64_t rows : {between(2, 9), between(2, 5), int64_t{1}}) {
      std::vector<Sample>& samples = job.steps.emplace_back();
      for (int64_t row = 0; row < rows; ++row) {
        const TokenIds& tokens =
            job.tokens.emplace_back(random_tokens(rows == 1 ? 2 : between(2, 30), job.spec.vocabulary));
        std::vector<uint8_t>& mask = job.masks.emplace_back(tokens.size(), 1);
        std::fill_n(mask.begin(), between(0, std::ssize(mask) - 1), 0);
        samples.push_back({.tokens = tokens, .is_target = mask});
      }
    }
    return job;
  }

  // Steps `first` to `last`, from the checkpoint of the step before, if there is one.
  Outcome train(const Job& job, const Layout& layout, size_t first = 0, size_t last = 2) {
    Outcome outcome;
    ThreadRanks().run(layout.ranks, [&](const World& world) {
      const Decoder model(job.spec, job.lora, job.lora ? Trainable::kAdapters : Trainable::kBase,
                          {{world, layout}});
      model.parameters().load(awkward_weights);
      Trainer trainer(model, job.config);
      if (first > 0) {
        const Checkpoint checkpoint(folder / "step", world);
        trainer.optimizer().load(saved_weights(checkpoint, model.parameters(),
                                               job.lora ? ParameterKind::kAdapter : ParameterKind::kBase));
        restore_moments(checkpoint, trainer.optimizer());
        trainer.optimizer().set_updates(static_cast<int64_t>(first));
      }
      Outcome own;
      for (size_t step = first; step <= last; ++step) {
        CrossEntropy objective(count_targets(job.steps[step]));
        own.steps.push_back(take_step(trainer, job.steps[step], objective, /*lr=*/0.01,
                                      RandomKey(static_cast<int64_t>(step))));
      }
      if (last < 2)
        write_checkpoint(folder / "step", world, state_tensors(trainer.optimizer(), true),
                         [](const fs::path&) { return Json::object(); });
      own.weights = gather(model);
      own.logprobs = score_samples(model, job.steps[0], job.config.limit).logprobs;
      if (world.leads()) outcome = std::move(own);
    });
    return outcome;
  }

  // `actual` may lack the first steps.
  static void expect_same(const Outcome& actual, const Outcome& expected) {
    for (auto a = actual.steps.rbegin(), e = expected.steps.rbegin(); a != actual.steps.rend(); ++a, ++e) {
      EXPECT_NEAR(a->loss, e->loss, 1e-5 * e->loss);
      EXPECT_NEAR(a->gradient_norm, e->gradient_norm, 1e-4 * e->gradient_norm);
    }
    for (const auto& [name, weight] : expected.weights)
      EXPECT_LT(error_of(actual.weights.at(name), weight), 1e-5) << name;
    EXPECT_LT(error_of(actual.logprobs, expected.logprobs), 1e-5);
  }
};

TEST_F(ParallelTest, ShardThenReshardThenGatherIsTheIdentity) {
  for (int trial = 0; trial < 24; ++trial) {
    const ModelSpec spec = random_spec(trial);
    const Layout from = random_layout(spec, random_ranks());
    const Layout to = random_layout(spec, from.ranks);
    const int64_t bucket_bytes = 4 * between(300, 5000);
    SCOPED_TRACE(spec.family + ", " + layout_text(spec, from) + " to " + layout_text(spec, to));
    ThreadRanks ranks;
    ranks.run(from.ranks, [&](const World& world) {
      const Decoder source(spec, lora_on(spec), Trainable::kNothing, {{world, from}});
      const Decoder target(spec, lora_on(spec), Trainable::kNothing, {{world, to}});
      source.parameters().load(awkward_weights);
      target.parameters().load([](const ParameterSpec&, const Region& region) {
        return at::empty(region.shape()).fill_(std::nan(""));
      });
      reshard(source.parameters(), target.parameters(), bucket_bytes);
      world.barrier();
      if (world.leads()) {
        EXPECT_LE(ranks.largest_message, bucket_bytes);
      }
      world.barrier();

      const Weights gathered = gather(target);
      for (const Parameter& parameter : target.parameters()) {
        const Tensor whole = awkward_weights(parameter, Region::whole(parameter.shape));
        // A gather reads one replica, so each rank also checks its own.
        EXPECT_TRUE(!parameter.is_held() ||
                    parameter.weight.value.equal(region_of(whole, parameter.region(to, world.rank()))))
            << parameter.name;
        EXPECT_TRUE(!world.leads() || gathered.at(parameter.name).equal(whole)) << parameter.name;
      }
    });
  }
}

TEST_F(ParallelTest, NoLayoutChangesTraining) {
  for (int trial = 0; trial < 24; ++trial) {
    const Job job = random_job(trial);
    const Layout layout = random_layout(job.spec, random_ranks());
    SCOPED_TRACE(job.spec.family + (job.lora ? " with LoRA, " : ", ") + layout_text(job.spec, layout));
    expect_same(train(job, layout), train(job, {}));
  }
}

// Three samples begin alike, so a shared prefix and its branches straddle the ranks.
TEST_F(ParallelTest, NoNumberOfContextRanksChangesTraining) {
  for (int trial = 0; trial < 16; ++trial) {
    Job job = random_job(trial);
    if (job.lora && trial % 2 == 0) job.lora->dropout = 0;
    job.config.limit.tokens = 200;
    const TokenIds prompt = random_tokens(between(10, 20), job.spec.vocabulary);
    for (int answer = 0; answer < 3; ++answer) {
      TokenIds& tokens = job.tokens.emplace_back(prompt);
      std::ranges::copy(random_tokens(between(1, 6), job.spec.vocabulary), std::back_inserter(tokens));
      std::vector<uint8_t>& mask = job.masks.emplace_back(prompt.size(), 0);
      mask.resize(tokens.size(), 1);
      job.steps[0].insert(job.steps[0].begin(), {.tokens = tokens, .is_target = mask});
    }
    Layout layout;
    while (layout.context == 1) layout = random_layout(job.spec, trial < 8 ? 4 : 8);
    SCOPED_TRACE(job.spec.family + (job.lora ? " with LoRA, " : ", ") + layout_text(job.spec, layout));
    expect_same(train(job, layout), train(job, {}));
  }
}

TEST_F(ParallelTest, ACheckpointResumesUnderAnyOtherLayout) {
  for (int trial = 0; trial < 8; ++trial) {
    const Job job = random_job(trial);
    const Layout before = random_layout(job.spec, random_ranks());
    const Layout after = random_layout(job.spec, trial == 0 ? 1 : random_ranks());
    SCOPED_TRACE(job.spec.family + ", " + layout_text(job.spec, before) + " to " +
                 layout_text(job.spec, after));
    train(job, before, 0, 0);
    expect_same(train(job, after, 1, 2), train(job, {}));
  }
}

TEST_F(ParallelTest, ReplicasStayIdenticalAndIdleExpertsGetNoGradient) {
  Json config = hybrid_config();
  config.update({{"model_type", "qwen3_moe"}, {"num_experts_per_tok", 1}, {"tie_word_embeddings", true}});
  Job job = random_job(0);
  job.spec = ModelSpec::from_config(config, "the test's config");
  const Layout layout{.ranks = 8, .tensor = 2, .pipeline = 2, .expert = 2};
  ThreadRanks().run(layout.ranks, [&](const World& world) {
    const Decoder model(job.spec, std::nullopt, Trainable::kBase, {{world, layout}});
    // Equal logits send every token to expert 0.
    model.parameters().load([](const ParameterSpec& parameter, const Region& region) {
      return awkward_weights(parameter, region) * (parameter.name.ends_with(".gate.weight") ? 0 : 1);
    });
    CrossEntropy objective(count_targets(job.steps[0]));
    Trainer trainer(model, job.config);
    EXPECT_TRUE(take_step(trainer, job.steps[0], objective, 0.01, {}).applied);

    const Decoder copy(job.spec, std::nullopt, Trainable::kNothing, {{world, {.ranks = 8}}});
    reshard(model.parameters(), copy.parameters());

    for (auto whole = copy.parameters().begin(); const Parameter& parameter : model.parameters()) {
      const Tensor values = (whole++)->weight.value;
      EXPECT_TRUE(model.mesh().all().max(values.clone()).equal(values)) << parameter.name;
      if (!parameter.is_held() || parameter.shape.size() != 3) continue;
      const int64_t idle_from = model.mesh()[Axis::kExpert].is_first() ? 1 : 0;
      EXPECT_FALSE(parameter.weight.gradient.slice(0, idle_from).any().item<bool>());
    }
  });
}

TEST_F(ParallelTest, AdaptersStayIdenticalOnEveryRankThatHoldsThem) {
  const Job job = random_job(0);
  ThreadRanks().run(4, [&](const World& world) {
    const LoraSpec lora = lora_on(job.spec);
    const Decoder model(job.spec, lora, Trainable::kAdapters, {{world, {.ranks = 4, .tensor = 2}}});
    model.parameters().load(awkward_weights);
    Trainer trainer(model, job.config);
    for (const std::vector<Sample>& samples : job.steps) {
      CrossEntropy objective(count_targets(samples));
      EXPECT_TRUE(take_step(trainer, samples, objective, 0.01, {}).applied);
    }
    const Decoder copy(job.spec, lora, Trainable::kNothing, {{world, {.ranks = 4}}});
    reshard(model.parameters(), copy.parameters());
    for (const Parameter* adapter : copy.parameters().of_kind(ParameterKind::kAdapter)) {
      const Tensor& values = adapter->weight.value;
      EXPECT_TRUE(model.mesh().all().max(values.clone()).equal(values)) << adapter->name;
    }
  });
}

TEST_F(ParallelTest, GradientsAreSummedWhileTheBackwardPassGoesOn) {
  const Job job = random_job(1);
  ThreadRanks ranks;
  ranks.run(4, [&](const World& world) {
    const Decoder model(job.spec, std::nullopt, Trainable::kBase, {{world, {.ranks = 4, .tensor = 2}}});
    model.parameters().load(awkward_weights);
    CrossEntropy objective(count_targets(job.steps[2]));
    Trainer trainer(model, {.limit = {.tokens = 9}, .bucket_values = 500});
    take_step(trainer, job.steps[2], objective, 0, {});
  });
  // The tensor group's backward collectives come between the gradients' at least once a layer.
  int64_t interruptions = 0;
  for (size_t i = 1; i < ranks.traffic.size(); ++i) {
    if (ranks.traffic[i - 1] == Traffic::kGradients && ranks.traffic[i] == Traffic::kActivations)
      ++interruptions;
  }
  EXPECT_GT(interruptions, std::ssize(job.spec.layers));
}

TEST_F(ParallelTest, NoLayoutChangesTheSamplesOrTheirRoutes) {
  for (int trial = 0; trial < 8; ++trial) {
    const ModelSpec spec = random_spec(trial);
    const TokenIds prompt = random_tokens(between(1, 20), spec.vocabulary);
    const auto sample = [&](const Layout& layout) {
      std::vector<Trajectory> answers;
      ThreadRanks().run(layout.ranks, [&](const World& world) {
        const Decoder model(spec, lora_on(spec), Trainable::kNothing, {{world, layout}});
        model.parameters().load(awkward_weights);
        RolloutEngine engine(model, {{.temperature = 0.9, .top_p = 0.9}, {}, spec.experts.count > 0},
                             {.blocks = 50, .block_tokens = 16, .running_sequences = 3, .prefill_tokens = 7});
        if (model.mesh()[Axis::kData].is_first()) engine.add({0, 0, prompt, 3, 6, RandomKey(1)});
        // So one replica prefills while another decodes, and they decode unlike numbers of rows.
        if (model.mesh()[Axis::kData].rank() == 1) engine.add({1, 1, TokenIds(30, 5), 2, 9, RandomKey(2)});
        while (world.any(!engine.idle())) {
          const std::vector<Trajectory> finished = engine.step(0);
          if (world.leads()) answers.insert(answers.end(), finished.begin(), finished.end());
        }
      });
      return answers;
    };
    Kernels kernels = without(backend().kernels(), {"graphs"});
    backend().set_kernels(kernels);
    const std::vector<Trajectory> expected = sample({});
    if (trial % 3 > 0) kernels.graphs = {"rerun", rerunning_graph_pool};
    backend().set_kernels(kernels);
    const std::vector<Trajectory> actual = sample(
        sampler_layout(spec, random_layout(spec, 4), trial % 2 == 0 ? std::optional(4) : std::nullopt));
    ASSERT_EQ(actual.size(), 3);
    for (size_t i = 0; i < actual.size(); ++i) {
      EXPECT_EQ(actual[i].tokens, expected[i].tokens);
      EXPECT_EQ(actual[i].routes, expected[i].routes);
      EXPECT_LT(error_of(to_tensor(actual[i].logprobs, at::kCPU), to_tensor(expected[i].logprobs, at::kCPU)),
                1e-5);
    }
  }
}

TEST_F(ParallelTest, WorkOverlapsAnExchangeInBothPasses) {
  ThreadRanks ranks;
  ranks.run(2, [&](const World& world) {
    const Group group = world.group({0, 1}, Traffic::kActivations);
    std::vector<std::string> story;
    // Rank 0 posts two messages for each exchange that it starts.
    const auto tell = [&](const std::string& event) {
      if (world.leads()) story.push_back(formatted("{} after {}", event, ranks.traffic.size() / 2));
    };
    const auto telling = [&](const Tensor& x, const std::string& name) {
      tell(name);
      return ops::with_gradient(
          {x}, [&] { return ops::Forward{x.clone(), {}}; },
          [&, name](const Tensors& /*saved*/, const Tensor& gradient) {
            tell(name + " backward");
            return Tensors{gradient};
          });
    };
    const Tensor x = to_tensor(std::vector<float>{1, 2}, at::kCPU).requires_grad_();
    Tensor beside;
    const Tensor rows =
        ops::exchange_rows(telling(x, "rows"), group, {1, 1}, {1, 1}, [&] { beside = telling(x, "beside"); });
    ops::backward(((rows * (world.rank() + 1)) + beside).sum());
    EXPECT_EQ(to_vector<int64_t>(x.grad()), (Shape{2, 3}));
    if (world.leads()) {
      EXPECT_EQ(joined(story, ", "),
                "rows after 0, beside after 1, beside backward after 2, rows backward after 2");
    }
  });
}

TEST_F(ParallelTest, ARankOpensOnlyTheFilesThatItVerifiesOrReads) {
  ThreadRanks().run(4, [&](const World& world) {
    const Region own = Region::whole({4}).narrowed(0, {world.rank(), 1});
    write_checkpoint(folder / "step", world, {{"w", {4}, own, at::empty({1}).fill_(world.rank())}},
                     [](const fs::path&) { return Json::object(); });
    const Checkpoint checkpoint(folder / "step", world);
    EXPECT_EQ(checkpoint.read("w", own).item<int64_t>(), world.rank());
    world.barrier();
    if (!world.leads()) return;
    // An open file would stay readable.
    fs::remove(folder / "step/rank-00002.safetensors");
    EXPECT_ANY_THROW(checkpoint.read("w"));
  });
}

TEST(LayoutTest, StagesShareTheLayersThatAreLeftOpen) {
  EXPECT_EQ((Layout{.ranks = 3, .pipeline = 3}.stage_layers(8)), (Shape{3, 3, 2}));
  EXPECT_EQ(
      (Layout{.ranks = 4, .pipeline = 4, .first_stage_layers = 1, .last_stage_layers = 2}.stage_layers(8)),
      (Shape{1, 3, 2, 2}));
}

}  // namespace
}  // namespace onefold::testing
