#include "sampling/publisher.h"

#include "model/digest.h"
#include "model/layout_rules.h"
#include "ops/step.h"
#include "rollout/engine.h"
#include "support.h"
#include "thread_ranks.h"

namespace onefold::testing {
namespace {

class PublisherTest : public CpuTest {
 protected:
  // Runs on every rank after version 1 was published and the trainer has moved on to version 2.
  using Scene = std::function<void(Publisher&, const Decoder& model, int64_t rank)>;

  // Returns the failure, if any. Every rank must see the same one.
  std::string play(const Roles& roles, const Scene& scene, const std::optional<LoraSpec>& lora = {}) {
    std::vector<std::string> failures(roles.trainer.ranks + roles.sampler.ranks);
    ThreadRanks().run(std::ssize(failures), [&](const World& job) {
      const bool trains = roles.trains(job.rank());
      const Layout& layout = trains ? roles.trainer : roles.sampler;
      ModelSpec own_spec = spec;
      if (!trains) own_spec.norm_epsilon *= engines_epsilon_factor;
      const Decoder model(own_spec, lora, Trainable::kNothing,
                          {{job.subset(trains ? 0 : roles.trainer.ranks, layout.ranks), layout}});
      const int64_t base_seed = trains ? 0 : engines_base_seed;
      const auto load_version = [&](int64_t version) {
        model.parameters().load([&](const ParameterSpec& parameter, const Region& region) {
          const bool is_frozen = lora && parameter.kind == ParameterKind::kBase;
          const Tensor values =
              random_weights(is_frozen ? base_seed : version, 0.3)({parameter.name, parameter.shape}, region);
          return trains || is_frozen ? values : values * std::nan("");
        });
      };
      Publisher publisher(job, roles, model, {{5, 9, 2, 40, 5, 9}, /*tolerance=*/1e-4}, bucket_bytes);
      load_version(1);
      failures[job.rank()] = message_of<Failure>([&] {
        publisher.publish(1);
        if (trains) load_version(2);
        scene(publisher, model, job.rank());
        publisher.verify(2);
      });
    });
    EXPECT_EQ(std::ranges::count(failures, failures[0]), failures.size());
    return failures[0];
  }

  // `fault` meets the last rank's tensor of this name, after the transfer.
  std::string plant(const std::string& name,
                    const std::function<void(const Tensor& now, const Tensor& before)>& fault) {
    return play(kRoles, [&](Publisher& publisher, const Decoder& model, int64_t rank) {
      const Tensor served = rank == 7
                                ? std::ranges::find(model.parameters(), name, &Parameter::name)->weight.value
                                : at::empty({});
      const Tensor before = served.clone();
      publisher.transfer();
      if (rank == 7) fault(served, before);
    });
  }

  static void expect_names(const std::string& failure, const std::string& text) {
    EXPECT_NE(failure.find(text), std::string::npos) << failure;
  }

  static constexpr Roles kRoles{{.ranks = 4, .tensor = 4, .expert = 4},
                                {.ranks = 4, .tensor = 2, .expert = 2}};
  ModelSpec spec = ModelSpec::from_config(hybrid_config(), "the test's config");
  double engines_epsilon_factor = 1;
  int64_t engines_base_seed = 0;
  int64_t bucket_bytes = kBucketBytes;
};

TEST_F(PublisherTest, WeightsArriveBetweenAnyTwoLayoutsInBucketsSmallerThanATensor) {
  bucket_bytes = 1000;
  for (int trial = 0; trial < 8; ++trial) {
    const auto layouts = possible_layouts(spec, between(1, 4));
    const Layout trainer = layouts[between(0, std::ssize(layouts) - 1)];
    const Roles roles{trainer, separate_sampler_layout(spec, trainer, 4, int64_t{1} << between(0, 2))};
    const auto lora = trial % 2 == 0 ? std::nullopt
                                     : std::optional(LoraSpec{.rank = 2, .modules = adaptable_modules(spec)});
    EXPECT_EQ(
        play(roles, [](Publisher& publisher, const Decoder&, int64_t) { publisher.transfer(); }, lora), "");
  }
}

TEST_F(PublisherTest, AFrozenBaseIsComparedOnlyTheFirstTime) {
  const LoraSpec lora{.rank = 2, .modules = adaptable_modules(spec)};
  const std::string name = "model.norm.weight";
  const Scene spoils_the_base = [&](Publisher& publisher, const Decoder& model, int64_t rank) {
    publisher.transfer();
    if (rank == 7)
      std::ranges::find(model.parameters(), name, &Parameter::name)
          ->weight.value.view(at::kInt)[3]
          .bitwise_xor_(1);
  };
  EXPECT_EQ(play(kRoles, spoils_the_base, lora), "");
  engines_base_seed = 1;
  expect_names(play(kRoles, spoils_the_base, lora),
               "version 1 of the weights failed its check, and was not sampled from: not every rank");
}

TEST_F(PublisherTest, OneFlippedBitInOneReplicaIsCaught) {
  const std::string name = "model.layers.1.self_attn.k_norm.weight";
  expect_names(plant(name, [](const Tensor& now, const Tensor&) { now.view(at::kInt)[3].bitwise_xor_(1); }),
               "trainer's " + name + ";");
}

TEST_F(PublisherTest, SwappedGateAndUpAreCaught) {
  const std::string name = "model.layers.2.mlp.experts.gate_up_proj";
  expect_names(plant(name, [](const Tensor& now, const Tensor&) { now.copy_(now.roll(now.size(1) / 2, 1)); }),
               "trainer's " + name + ";");
}

TEST_F(PublisherTest, ASkippedBucketIsCaught) {
  const std::string name = "model.embed_tokens.weight";
  expect_names(plant(name, [](const Tensor& now,
                              const Tensor& before) { now.slice(0, 20).copy_(before.slice(0, 20)); }),
               "trainer's " + name + ";");
}

TEST_F(PublisherTest, AStaleVersionIsCaught) {
  expect_names(play(kRoles, [](Publisher&, const Decoder&, int64_t) {}),
               "version 2 of the weights failed its check");
}

TEST_F(PublisherTest, TheProbeCatchesRightWeightsThatComputeWrongly) {
  engines_epsilon_factor = 1.1;
  expect_names(play(kRoles, [](Publisher& publisher, const Decoder&, int64_t) { publisher.transfer(); }),
               "differ on the probe");
}

TEST_F(PublisherTest, TheProbeCatchesAFaultThatOnlyDecodingHas) {
  const Scene with_engines = [](Publisher& publisher, const Decoder& model, int64_t rank) {
    std::optional<RolloutEngine> engine;
    if (!kRoles.trains(rank))
      engine.emplace(model, SamplingConfig{},
                     SchedulerLimits{.blocks = 1, .block_tokens = 16, .running_sequences = 1});
    publisher.publish(2, engine ? &*engine : nullptr);
  };
  EXPECT_EQ(play(kRoles, with_engines), "");

  Kernels kernels = backend().kernels();
  kernels.delta_step = {"forgets to update",
                        [](const DeltaProjections& x, const Tensor& states, const Tensor& slots) {
                          return ops::delta_step_reference(x, states.clone(), slots);
                        }};
  backend().set_kernels(kernels);
  expect_names(play(kRoles, with_engines), "an engine's decode steps and the trainer differ");
}

TEST_F(PublisherTest, DigestsAddUpOverRegionsAndDependOnPlaces) {
  for (const DType dtype : {at::kFloat, at::kBFloat16}) {
    const Tensor whole = normal({6, 6}).to(dtype);
    const Region all = Region::whole({6, 6});
    const auto of_columns = [&](Slice part) {
      return digest_of(region_of(whole, all.narrowed(1, part)), all.narrowed(1, part));
    };
    EXPECT_EQ(of_columns({0, 2}) + of_columns({2, 4}), digest_of(whole, all));
    EXPECT_NE(digest_of(whole.t().contiguous(), all), digest_of(whole, all));
  }
}

TEST_F(PublisherTest, NewWeightsServeNewRequestsWhollyAndRunningAnswersGoOn) {
  const auto model = tiny_model(Trainable::kNothing, hybrid_config());
  const SchedulerLimits limits{.blocks = 40, .block_tokens = 4, .running_sequences = 4, .prefill_tokens = 8};
  const GroupRequest running{0, 0, random_tokens(7, 53), 1, 9, RandomKey(1)};
  GroupRequest half_computed = running;
  half_computed.group = 1;
  std::ranges::copy(random_tokens(13, 53), std::back_inserter(half_computed.prompt));
  const auto finish = [](RolloutEngine& engine) {
    std::map<int64_t, Trajectory> answers;
    while (!engine.idle()) {
      for (Trajectory& answer : engine.step(/*weight_version=*/1)) answers[answer.group] = std::move(answer);
    }
    return answers;
  };

  RolloutEngine engine(*model, {}, limits);
  engine.add(running);
  engine.step(0);
  engine.step(0);
  engine.add(half_computed);
  engine.step(0);
  model->parameters().load(random_weights(/*seed=*/2, /*normal_deviation=*/0.3));
  engine.on_new_weights();
  const auto answers = finish(engine);
  EXPECT_EQ(answers.at(0).versions, (Shape{0, 0, 1, 1, 1, 1, 1, 1, 1}));

  RolloutEngine fresh(*model, {}, limits);
  fresh.add(half_computed);
  EXPECT_LT(error_of(to_tensor(answers.at(1).logprobs, at::kCPU),
                     to_tensor(finish(fresh).at(1).logprobs, at::kCPU)),
            1e-5);
}

}  // namespace
}  // namespace onefold::testing
