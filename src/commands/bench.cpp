#include <numeric>

#include <ATen/ops/ones.h>

#include "base/stop_signal.h"
#include "base/stopwatch.h"
#include "commands/commands.h"
#include "commands/options/rollout_options.h"
#include "commands/options/training_options.h"
#include "ops/ceilings.h"
#include "plan/memory_advice.h"
#include "run/rank.h"
#include "train/trainer.h"

namespace onefold {
namespace {

struct BenchOptions {
  void declare(Parser& parser) {
    auto add =
        parser.section("Bench (weights and tokens are random; of two defaults, the first is for a CPU)");
    add("model", model.model, "A Hugging Face folder, hub id or config file").required().names_a_path();
    add("only", only, "Measure only training, or only sampling").one_of({"training", "sampling"});
    add("repeats", repeats, "Timed runs after one warm-up run; the median is reported").within(1, 1e6);
    add("json", json, "Print the result as JSON");
    add("train-type", train_type, "Train all weights, or LoRA of rank 8 on every linear layer")
        .one_of({"full", "lora"});
    add("recompute-granularity", recompute, "As in training").one_of({"auto", "none", "full"});
    const auto add_size = [&](const char* name, std::optional<int64_t>& size, const char* help) {
      add(name, size, help).within(1, 1e6);
    };
    add_size("global-batch-size", rows, "Rows per step (default: 2 or 8 per data-parallel rank)");
    add("seq-length", length, "Tokens per row (default: 512 or 2048)").within(2, 1e6);
    add_size("rollout-batch-size", prompts, "Prompts to sample (default: 4 or 32 per engine)");
    add_size("rollout-max-prompt-len", prompt_length, "Tokens per prompt (default: 128 or 256)");
    add("n-samples-per-prompt", answers, "Answers per prompt").within(1, 1e6);
    add_size("rollout-max-response-len", answer_length, "Tokens per answer (default: 64 or 1024)");
    declare_micro_batches(parser, sizes);
    declare_device(parser, device);
  }

  ModelOptions model{.random_init = true};
  Sizes sizes;
  DeviceOptions device{.samples = true};
  std::optional<std::string> only;
  std::string train_type = "full";
  std::string recompute = "auto";
  int64_t repeats = 3;
  bool json = false;
  std::optional<int64_t> rows;
  std::optional<int64_t> length;
  std::optional<int64_t> prompts;
  std::optional<int64_t> prompt_length;
  std::optional<int64_t> answer_length;
  int64_t answers = 8;
};

// It reads only a few rows of an embedding that is not the head too, and only the experts that are chosen.
int64_t weight_bytes_of_a_step(const Decoder& model, int64_t sequences) {
  const ModelSpec& spec = model.spec();
  const double unchosen =
      std::pow(1 - ratio(spec.experts.per_token, std::max<int64_t>(1, spec.experts.count)), sequences);
  double bytes = 0;
  for (const Parameter& parameter : model.parameters()) {
    if (parameter.name == kEmbeddingName && !spec.tied_head) continue;
    const bool is_routed = parameter.name.find(".experts.") != kNowhere;
    bytes += static_cast<double>(byte_count(parameter.weight.value)) * (is_routed ? 1 - unchosen : 1);
  }
  return static_cast<int64_t>(bytes);
}

// Cross-entropy, which counts the targets that reach it.
class CountedLoss final : public TokenObjective {
 public:
  explicit CountedLoss(int64_t targets) : loss_(targets) {}

  Tensor loss(const ops::TokenScores& scores, int64_t first) override {
    seen_ += scores.logprobs.numel();
    return loss_.loss(scores, first);
  }
  int64_t seen(const Mesh& mesh) const {
    return mesh.sum_over_replicas(at::ones({1}, backend().options().dtype(at::kFloat)) * seen_)
        .item<int64_t>();
  }

 private:
  CrossEntropy loss_;
  int64_t seen_ = 0;
};

class Bench {
 public:
  Bench(const BenchOptions& options, const Layout& layout, ModelSource& source, const Rank& rank, Host& host)
      : options_(options), layout_(layout), source_(source), rank_(rank), host_(host) {}

  // Of one device.
  Json ceilings() { return {{"flops_per_s", product_rate_}, {"bytes_per_s", afterwards().bandwidth}}; }
  int64_t peak_memory() { return afterwards().peak_memory; }

  Json train() {
    const int64_t rows = options_.rows.value_or(usual(2, 8) * layout_.data());
    const int64_t length = options_.length.value_or(usual(512, 2048));
    std::optional<LoraSpec> lora;
    if (options_.train_type == "lora") lora = LoraOptions{.train_type = "lora"}.spec({}, source_);
    const Workload workload{.spec = source_.spec(),
                            .lora = lora,
                            .layout = layout_,
                            .trains = true,
                            .recomputes = options_.recompute == "full",
                            .may_recompute = options_.recompute == "auto",
                            .offloads_optimizer = options_.device.offloads_optimizer};
    check_state_fits({workload, rank_.device()});
    const JobPlan plan = plan_job({workload, options_.sizes}, rank_.device(), {length, rows});
    const auto model =
        source_.load(lora, lora ? Trainable::kAdapters : Trainable::kBase, {rank_.world(), layout_});
    Trainer trainer(
        *model,
        {{.on_host = options_.device.offloads_optimizer}, plan.micro_batch, plan.workload().recomputes});

    const std::vector<TokenIds> tokens = random_rows(rows, length);
    const std::vector<uint8_t> every_token(length, 1);
    std::vector<Sample> samples;
    samples.reserve(rows);
    for (const TokenIds& row : tokens) samples.push_back({row, every_token});
    double flops = 0;
    Json result = timed("training", [&] {
      CountedLoss objective(count_targets(samples));
      trainer.accumulate(trainer.own_passes(samples), objective, {}, /*is_last=*/true);
      flops = trainer.apply(/*lr=*/1e-5).flops;
      // A row's first token is no target.
      return objective.seen(model->mesh()) + rows;
    });
    return described(result,
                     formatted("{} x {} tokens, {}{}", rows, length, lora ? "LoRA" : "all weights",
                               plan.workload().recomputes ? ", recomputed" : ""),
                     flops / product_rate_ / static_cast<double>(layout_.ranks));
  }

  Json sample() {
    const RolloutConfig config{{}, options_.answers, options_.answer_length.value_or(usual(64, 1024))};
    const int64_t length = options_.prompt_length.value_or(usual(128, 256));
    const Workload::Sampling sampling =
        RolloutOptions{.answers = config.answers}.sampling(source_.spec(), layout_);
    const int64_t engines = sampling.layout.data();
    const int64_t own_prompts = ceil_div(options_.prompts.value_or(usual(4, 32) * engines), engines);
    const Workload workload{.spec = source_.spec(), .layout = sampling.layout, .sampling = sampling};
    check_state_fits({workload, rank_.device()});
    const JobPlan plan = plan_job(
        {workload}, rank_.device(),
        {.longest_prompt = length, .prompts_at_once = own_prompts * engines, .longest_answers = config});
    const SchedulerLimits limits = limits_for(length, own_prompts, config, plan.scheduler);
    const auto model = source_.load(std::nullopt, Trainable::kNothing, {rank_.world(), sampling.layout});

    // Every engine gets the same prompts, so that those which share experts step together.
    const std::vector<TokenIds> prompts = random_rows(own_prompts, length);
    Json result = timed("sampling", [&] {
      RolloutEngine engine(*model, config.sampling, limits);
      for (int64_t i = 0; i < own_prompts; ++i)
        engine.add({i, i, prompts[i], config.answers, config.max_new_tokens, RandomKey(i)});
      int64_t tokens = 0;
      for (; !engine.idle(); throw_if_stop_requested()) {
        for (const Trajectory& answer : engine.step(/*weight_version=*/0)) tokens += answer.response_length();
      }
      return tokens * engines;
    });
    return described(result,
                     formatted("{} x {} tokens, {} x {} new", own_prompts * engines, length, config.answers,
                               config.max_new_tokens),
                     sampling_floor(*model, own_prompts, length, config));
  }

 private:
  struct Afterwards {
    int64_t peak_memory;
    double bandwidth;
  };

  // Bandwidth is measured last, since its buffers would count in the peak.
  const Afterwards& afterwards() {
    if (!afterwards_) afterwards_ = Afterwards{backend().peak_memory(), ops::measure_bandwidth()};
    return *afterwards_;
  }

  int64_t usual(int64_t on_cpu, int64_t on_accelerator) const {
    return rank_.device().is_host() ? on_cpu : on_accelerator;
  }

  std::vector<TokenIds> random_rows(int64_t rows, int64_t length) const {
    const auto vocabulary = static_cast<uint64_t>(source_.spec().vocabulary);
    std::vector<TokenIds> all(rows, TokenIds(length));
    for (int64_t i = 0; i < rows * length; ++i)
      all[i / length][i % length] = static_cast<TokenId>(RandomKey(i).bits() % vocabulary);
    return all;
  }

  // A step takes as long as reading its weights, keys and states, or as its arithmetic if that is longer.
  double sampling_floor(const Decoder& model, int64_t prompts, int64_t length, const RolloutConfig& config) {
    const ModelSpec& spec = model.spec();
    const int64_t tensor_ranks = model.mesh().layout().tensor;
    const Footprint footprint(spec,
                              {static_cast<int64_t>(c10::elementSize(backend().dtype())), tensor_ranks});
    const auto computing = [&](const ForwardWork& work) {
      return (product_flops(spec, work) + mixing_flops(spec, work)) / product_rate_ /
             static_cast<double>(tensor_ranks);
    };
    const int64_t sequences = prompts * config.answers;
    const int64_t weights = weight_bytes_of_a_step(model, sequences);
    double seconds = computing({prompts * length, sequences, prompts * length * (length + 1) / 2});
    for (int64_t step = 1; step < config.max_new_tokens; ++step) {
      const int64_t keys = sequences * (length + step);
      const int64_t bytes = weights + (sequences * (footprint.kv_bytes_of_sequence(length + step) +
                                                    footprint.state_bytes_per_sequence()));
      seconds += std::max(ratio(bytes, afterwards().bandwidth), computing({sequences, sequences, keys}));
    }
    return seconds;
  }

  // `work` returns the tokens that it has counted.
  Json timed(const char* name, const std::function<int64_t()>& work) {
    int64_t tokens = 0;
    std::vector<double> seconds;
    for (int64_t repeat = 0; repeat <= options_.repeats; ++repeat) {
      rank_.world().stop_together_if_requested();
      host_.console.progress(name, repeat, options_.repeats + 1, "");
      const Stopwatch watch;
      tokens = work();
      backend().synchronize();
      rank_.world().barrier();
      if (repeat > 0) seconds.push_back(watch.seconds());
    }
    host_.console.progress(name, options_.repeats + 1, options_.repeats + 1, "");
    std::ranges::sort(seconds);
    const double median = std::midpoint(seconds[(seconds.size() - 1) / 2], seconds[seconds.size() / 2]);
    return {{"seconds", median}, {"tokens_per_s", ratio(tokens, median)}};
  }

  static Json described(Json result, const std::string& workload, double least_seconds) {
    result["workload"] = workload;
    result["share_of_ceiling"] = least_seconds / result["seconds"].get<double>();
    return result;
  }

  const BenchOptions& options_;
  Layout layout_;
  ModelSource& source_;
  const Rank& rank_;
  Host& host_;
  double product_rate_ = ops::measure_product_rate(/*seconds=*/0.1);
  std::optional<Afterwards> afterwards_;
};

std::string bench_text(const Json& result) {
  const Json& ceilings = result["ceilings"];
  std::string text = formatted(
      "device    {}, {}, {}\nceilings  {:.3g} TFLOP/s in products and {:.3g} GB/s in copies, each\n",
      to_plain_text(result["device"]), to_plain_text(result["dtype"]), counted(result["ranks"], "rank"),
      ceilings["flops_per_s"].get<double>() / 1e12, ceilings["bytes_per_s"].get<double>() / 1e9);
  for (const char* name : {"training", "sampling"}) {
    if (!result.contains(name)) continue;
    const Json& part = result[name];
    text += formatted("{}  {:.1f} tokens/s, {:.0f}% of the ceiling ({})\n", name,
                      part["tokens_per_s"].get<double>(), 100 * part["share_of_ceiling"].get<double>(),
                      to_plain_text(part["workload"]));
  }
  return text + formatted("memory    {} at the peak", byte_size(result["peak_memory"]));
}

}  // namespace

void run_bench(const Arguments& arguments, Host& host) {
  const auto [options, line] =
      parse<BenchOptions>({"bench", "--model Qwen/Qwen3-0.6B"}, arguments, host.files);
  ModelSource source(options.model, host.files);
  const Ranks ranks = Ranks::count(options.device, host.cluster);
  const Layout layout = ranks.layout_for(source.spec());
  if (hand_over_to_launcher(ranks, source.spec(), line, host.cluster)) return;
  const Rank rank(ranks, source, line, host);
  const DeferredStop only_together(rank.world().size() > 1);

  Bench bench(options, layout, source, rank, host);
  Json result{{"device", backend().description()},
              {"dtype", dtype_name(backend().dtype())},
              {"ranks", rank.world().size()}};
  if (options.only != "sampling") result["training"] = bench.train();
  backend().release_cached_memory();
  if (options.only != "training") result["sampling"] = bench.sample();
  result["ceilings"] = bench.ceilings();
  result["peak_memory"] = rank.world().max(bench.peak_memory());
  host.console.emit(result, options.json ? to_text(result) : bench_text(result));
}

}  // namespace onefold
