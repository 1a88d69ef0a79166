#include "plan/time_estimate.h"

#include <cmath>

#include "model/layout_rules.h"
#include "plan/memory_advice.h"

namespace onefold {
namespace {

constexpr double kFloatBytes = sizeof(float);
// Of their device's rates, as a model's products and a decode step's reads reach them.
constexpr double kProductShare = 0.85;
constexpr double kReadingShare = 0.75;

// Counted on the stand-ins, for a layer's forward and backward pass. Between its products it moves so many
// times the bytes that it keeps, and so many times the working bytes of a delta rule without its kernel.
constexpr double kMovesOfKept = 6;
constexpr double kMovesOfDeltaRule = 16;
constexpr double kLaunchesOfALayer = 150;
constexpr double kLaunchesOfDeltaRule = 400;
constexpr double kLaunchesOfADecodedLayer = 20;
// For each logit: with a fused kernel, in values; and without, in bytes.
constexpr double kMovesOfALogit = 5;
constexpr double kBytesOfAnUnfusedLogit = 34;
// For each value: AdamW reads four numbers and writes three, and the gradient is also cleared and measured.
constexpr double kBytesOfAdamW = 7 * kFloatBytes;
constexpr double kBytesOfAGradient = 2 * kFloatBytes;

double real(int64_t count) { return static_cast<double>(count); }

// Every rank of a group gives `bytes`, of which it keeps its own part.
double exchange_seconds(const JobPlan& job, double bytes, int64_t ranks, int64_t stride = 1) {
  if (ranks == 1) return 0;
  const DeviceRates& rates = job.memory.device().rates;
  const double rate = ranks * stride > job.request.ranks_per_host ? rates.network : rates.link;
  return rates.collective_seconds + (bytes * ratio(ranks - 1, ranks) / rate);
}

double element_size(const JobPlan& job) {
  return real(static_cast<int64_t>(c10::elementSize(job.memory.device().dtype)));
}

int64_t chunks_of(const JobPlan& job, const RoundShape& round) {
  const int64_t answers = job.workload().answers_per_prompt;
  return std::min(round.chunks, most_chunks(round.samples / answers, answers, job.workload().layout.data()));
}

// A rank of one stage, if the others keep up with it.
class TrainerTime {
 public:
  TrainerTime(const JobPlan& job, const RoundShape& round, const MemoryPlan::Stage& stage, bool has_head)
      : job_(job), round_(round), stage_(stage), spec_(job.workload().spec), has_head_(has_head) {
    spec_.layers = stage.layers;
  }

  TimeEstimate of_round() {
    const int64_t per_step = round_.epochs * round_.samples / round_.steps;
    if (round_.frozen_passes > 0)
      add_passes(share_rounded_up(round_.frozen_passes, round_.samples), /*trains=*/false);
    if (round_.steps > 1) add_passes(round_.samples - (round_.epochs > 1 ? 0 : per_step), /*trains=*/false);
    const int64_t parts = ceil_div(chunks_of(job_, round_), round_.steps);
    for (int64_t part = 0; part < parts; ++part) add_passes(ceil_div(per_step, parts), /*trains=*/true);
    for (int64_t step = 1; step < round_.steps; ++step) add_passes(per_step, /*trains=*/true);
    for (int64_t step = 0; step < round_.steps; ++step) add_update();
    return time_;
  }

 private:
  const Workload& workload() const { return job_.workload(); }
  const Layout& layout() const { return workload().layout; }
  const DeviceProfile& device() const { return job_.memory.device(); }

  // Replicas wait for the one with the most samples, and stages for the pipeline to fill and to drain.
  void add_passes(int64_t samples, bool trains) {
    const int64_t own = ceil_div(samples, layout().data());
    const int64_t fitting =
        std::max<int64_t>(1, job_.micro_batch.tokens / job_.micro_batch.unit /
                                 ceil_div(round_.prompt + round_.mean_answer, job_.micro_batch.unit));
    const int64_t passes = ceil_div(own, std::min(fitting, job_.micro_batch.samples.value_or(own)));
    const double each = ratio(own, passes);
    const double computing = computing_seconds(each, trains);
    const double sending = sending_seconds(each, trains);
    const double busy_passes = real(passes) * ratio(samples, own * layout().data());
    time_.training += busy_passes * computing;
    time_.communication += busy_passes * sending;
    time_.waiting += (real(passes + layout().pipeline - 1) - busy_passes) * (computing + sending);
  }

  double computed_tokens(double samples) const {
    const bool shares = !workload().lora || workload().lora->dropout == 0;
    const double prompts = shares ? std::ceil(samples / real(workload().answers_per_prompt)) : samples;
    return (prompts * real(round_.prompt)) + (samples * real(round_.mean_answer));
  }

  // How often the layers run, in forward passes.
  double repeats(bool trains, double of_backward) const {
    return trains ? 1 + of_backward + (workload().recomputes ? 1 : 0) : 1;
  }

  double computing_seconds(double samples, bool trains) const {
    const ModelSpec& spec = spec_;
    const double tokens = computed_tokens(samples);
    const double scored = samples * real(round_.mean_answer);
    const double pairs = (scored * (real(round_.prompt) + (real(round_.mean_answer) / 2))) +
                         ((tokens - scored) * real(round_.prompt) / 2);
    const double in_head = has_head_ ? scored : 0;
    const double of_backward = workload().lora ? 1 : 2;
    const double flops =
        (product_flops(spec, {std::llround(tokens)}) * repeats(trains, of_backward)) +
        (product_flops(spec, {0, std::llround(in_head)}) * (trains ? 1 + of_backward : 1)) +
        (mixing_flops(spec, {std::llround(tokens), 0, std::llround(pairs)}) * repeats(trains, 2.5));
    // Products go at the matrix rate, unless their weights and gradients take longer to move.
    const double weight_bytes = (real(stage_.weights) * element_size(job_) * repeats(trains, 1)) +
                                (trains ? real(stage_.trained) * 2 * kFloatBytes : 0);
    const double of_products =
        std::max(flops / real(layout().token_ranks()) / (kProductShare * device().rates.flops),
                 weight_bytes / device().rates.bandwidth);

    const Footprint footprint = job_.memory.footprint(layout());
    double bytes = 0;
    double launches = 0;
    for (const LayerSpec& layer : stage_.layers) {
      const int64_t unfused =
          footprint.working_bytes(layer, device().fuses_delta_rule) - footprint.kept_bytes(layer);
      bytes +=
          tokens * ((kMovesOfKept * real(footprint.kept_bytes(layer))) + (kMovesOfDeltaRule * real(unfused)));
      launches += kLaunchesOfALayer + (unfused > 0 ? kLaunchesOfDeltaRule : 0);
    }
    const double share = repeats(trains, 2) / 3;
    const double logits = in_head * ratio(spec.vocabulary, layout().token_ranks());
    bytes = (bytes * share) + (logits * (device().fuses_logprobs ? kMovesOfALogit * element_size(job_)
                                                                 : kBytesOfAnUnfusedLogit));
    return std::max(of_products + (bytes / device().rates.bandwidth),
                    launches * share * device().rates.launch_seconds);
  }

  // Each branch gathers its tokens and scatters its sums, and experts' rows and context ranks' heads go there
  // and back.
  double sending_seconds(double samples, bool trains) const {
    const double of_own_tokens = computed_tokens(samples) / real(layout().context) * element_size(job_);
    const double hidden = of_own_tokens * real(workload().spec.hidden);
    const Footprint footprint = job_.memory.footprint(layout());
    const double routed = hidden * ratio(workload().spec.experts.per_token, layout().tensor);
    double seconds = 0;
    for (const LayerSpec& layer : stage_.layers) {
      seconds += 4 * exchange_seconds(job_, hidden, layout().tensor);
      const double heads = of_own_tokens * ratio(footprint.cost(layer).exchanged_values, layout().tensor);
      seconds += 2 * exchange_seconds(job_, heads / 2, layout().context, layout().tensor);
      if (layer.has_experts) seconds += 2 * exchange_seconds(job_, routed, layout().expert);
    }
    const double handed_on = exchange_seconds(job_, 2 * hidden / real(layout().tensor),
                                              std::min<int64_t>(2, layout().pipeline), layout().ranks / 2);
    return (seconds * repeats(trains, 1)) + (handed_on * (trains ? 2 : 1));
  }

  void add_update() {
    const DeviceRates& rates = device().rates;
    const double owned = real(stage_.owned);
    const double sharing = real(std::min(layout().ranks, job_.request.ranks_per_host));
    const double offloaded =
        std::max(owned * (kFloatBytes + element_size(job_)) / rates.host_link,
                 owned * (kBytesOfAdamW + (2 * kFloatBytes)) * sharing / rates.host_bandwidth);
    time_.training += (real(stage_.trained) * kBytesOfAGradient / rates.bandwidth) +
                      (workload().offloads_optimizer ? offloaded : owned * kBytesOfAdamW / rates.bandwidth);
    // Gradients are summed, and new weights shared. What stays on a rank is its own portion.
    const double sent = real(stage_.summed_shards - stage_.summed) * (kFloatBytes + element_size(job_));
    time_.communication +=
        sent /
        (layout().ranks / layout().pipeline > job_.request.ranks_per_host ? rates.network : rates.link);
  }

  const JobPlan& job_;
  const RoundShape& round_;
  const MemoryPlan::Stage& stage_;
  ModelSpec spec_;  // with the stage's layers
  bool has_head_;
  TimeEstimate time_;
};

// Of a sampling rank, for the rounds that are sampled at once. Each decode step reads its weights, keys and
// states.
double sampling_seconds(const JobPlan& job, const Workload::Sampling& sampling, const RoundShape& round) {
  const ModelSpec& spec = job.workload().spec;
  const DeviceProfile& device = job.memory.device();
  const Layout& layout = sampling.layout;
  const Footprint footprint = job.sampler().footprint(layout);
  const int64_t answers = ceil_div(round.samples * (1 + round.rounds_ahead), layout.data());
  const int64_t keys = round.prompt + (round.mean_answer / 2);
  const int64_t running = std::clamp<int64_t>(sampling.pool_tokens / job.scheduler.held(keys), 1,
                                              std::min(answers, sampling.sequences));
  // The longest answer takes its steps however few others are left.
  const double steps = std::max(real(round.longest_answer), ratio(answers * round.mean_answer, running));
  const double rows = real(answers * round.mean_answer) / steps;

  const auto computing = [&](double times, const ForwardWork& work) {
    return times * (product_flops(spec, work) + mixing_flops(spec, work)) / real(layout.tensor) /
           (kProductShare * device.rates.flops);
  };
  const double engine_rows = rows * ratio(layout.engine_ranks(), layout.tensor);
  const double unchosen =
      std::pow(1 - ratio(spec.experts.per_token, std::max<int64_t>(1, spec.experts.count)), engine_rows);
  const double routed = ratio(
      3 * spec.layers_with_experts() * spec.experts.count * spec.experts.width * spec.hidden, layout.expert);
  const double weights = real(job.sampler().stages_under(layout).front().weights) - (routed * unchosen);
  const double bytes =
      (weights * element_size(job)) +
      (rows * real(footprint.kv_bytes_of_sequence(keys) + (2 * footprint.state_bytes_per_sequence())));
  const double layers = real(std::ssize(spec.layers));
  const double step =
      std::max(bytes / (kReadingShare * device.rates.bandwidth), computing(rows, {1, 1, keys})) +
      (layers * kLaunchesOfADecodedLayer * device.rates.launch_seconds / (device.replays_graphs ? 4 : 1)) +
      (2 * layers *
       exchange_seconds(job, 2 * engine_rows * real(spec.hidden) * element_size(job), layout.engine_ranks()));
  const double prompts = real(ceil_div(answers, sampling.answers_per_prompt));
  return computing(prompts, {round.prompt, 1, round.prompt * round.prompt / 2}) + (steps * step);
}

// Each sampling rank receives its shard, and the trainer's ranks share the sending. A publication is also
// hashed.
double moving_seconds(const JobPlan& job, const Layout& sampler) {
  const double bytes_of_a_digest = job.memory.device().is_host() ? element_size(job) : 32;
  const Workload& workload = job.workload();
  const DeviceRates& rates = job.memory.device().rates;
  const double part = job.engines ? ratio(job.memory.trained_parameters(), job.memory.parameters()) : 1;
  const double values = part * real(job.sampler().stages_under(sampler).front().weights);
  const double rate = job.request.ranks() > job.request.ranks_per_host ? rates.network : rates.link;
  const double sending =
      values * element_size(job) * std::max(1.0, ratio(sampler.ranks, workload.layout.ranks)) / rate;
  return sending + (job.engines ? values * bytes_of_a_digest / rates.bandwidth : 0);
}

// Rank 0 sends each replica its samples, through the hosts. Colocated, it must first wait for them all.
double dealing_seconds(const JobPlan& job, const RoundShape& round) {
  constexpr double kBytesOfAToken = 9;
  constexpr double kRateOfOneConnection = 1.5e9;
  if (job.workload().layout.ranks == 1) return 0;
  const double routes = round.replays_routes ? 2 * real(job.workload().spec.choices_per_token()) : 0;
  return (job.engines ? 1 : 2) * real(round.samples * (round.prompt + round.mean_answer)) *
         (kBytesOfAToken + routes) / kRateOfOneConnection;
}

JobRequest with_layout(JobRequest request, const Layout& layout) {
  Workload& workload = request.workload;
  if (layout == workload.layout) return request;
  workload.layout = layout;
  if (workload.sampling) workload.sampling->layout = sampler_layout(workload.spec, layout, std::nullopt);
  if (request.engines) {
    Layout& engines = request.engines->layout;
    engines = separate_sampler_layout(workload.spec, layout, engines.ranks, engines.engine_ranks());
    request.engines->sampling = {engines, workload.answers_per_prompt};
  }
  return request;
}

}  // namespace

TimeEstimate estimate_time(const JobPlan& plan, const RoundShape& round) {
  TimeEstimate time;
  const auto stages = plan.memory.stages_under(plan.workload().layout);
  for (const MemoryPlan::Stage& stage : stages) {
    const TimeEstimate own =
        TrainerTime(plan, round, stage, /*has_head=*/&stage == &stages.back()).of_round();
    if (own.total() > time.total()) time = own;
  }
  const auto& sampling = plan.sampler().workload().sampling;
  if (!sampling) return time;
  time.communication += dealing_seconds(plan, round);
  if (const int64_t bytes = plan.memory.offloaded_frozen_bytes(1);
      bytes > 0 && !plan.memory.device().is_host())
    time.communication +=
        real(bytes * std::max(chunks_of(plan, round), round.steps)) / plan.memory.device().rates.host_link;
  const double seconds = sampling_seconds(plan, *sampling, round);
  if (!plan.engines) {
    time.sampling = seconds;
  } else {
    time.of_engines = seconds / real(1 + round.rounds_ahead);
    // A round must be sampled, and its last chunk trained, within the rounds that may overlap.
    const double period =
        std::max(time.of_engines,
                 (seconds + (time.total() / real(chunks_of(plan, round)))) / real(1 + round.rounds_ahead));
    time.waiting += std::max(0.0, period - time.total());
  }
  if (plan.engines || plan.memory.resharded_bytes() > 0)
    time.communication += moving_seconds(plan, sampling->layout);
  return time;
}

std::optional<FasterPlan> faster_plan(const JobPlan& plan, DataFacts data, const RoundShape& round,
                                      const std::function<bool(const Layout&)>& keeps_batch) {
  constexpr double kClearlyFaster = 0.9;
  // A plan says so if the context cuts answers short, and this one has.
  data.longest_answers.max_new_tokens = data.longest_answers.most_tokens_after(data.longest_prompt);
  const Workload& given = plan.workload();
  std::optional<FasterPlan> best;
  double to_beat = kClearlyFaster * estimate_time(plan, round).total();
  for (const Layout& layout : sensible_layouts(given, given.layout.ranks)) {
    if (layout.tensor > plan.request.ranks_per_host || !keeps_batch(layout)) continue;
    for (const bool offloads : std::set{false, given.offloads_optimizer}) {
      JobRequest request = with_layout(plan.request, layout);
      request.workload.offloads_optimizer = offloads;
      request.workload.recomputes = false;
      request.workload.may_recompute = true;
      const JobPlan other = plan_job(request, plan.memory.device(), data);
      if (other.peak_memory() > plan.memory.device().memory / 100 * 95) continue;
      if (const double seconds = estimate_time(other, round).total(); seconds < to_beat) {
        best = {options_for(other.workload(), given), seconds};
        // By default, their size would follow the trainer's layout.
        if (other.engines && layout != given.layout)
          best->options +=
              formatted(" --rollout-num-gpus-per-engine {}", other.engines->workload().layout.engine_ranks());
        to_beat = seconds;
      }
    }
  }
  return best;
}

}  // namespace onefold
