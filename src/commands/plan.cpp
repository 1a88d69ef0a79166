#include <charconv>

#include "commands/commands.h"
#include "commands/options/grpo_options.h"
#include "commands/options/pair_options.h"
#include "commands/planning/hosts.h"
#include "commands/planning/inputs.h"
#include "data/examples.h"
#include "model/layout_rules.h"
#include "plan/memory_advice.h"
#include "plan/time_estimate.h"

namespace onefold {
namespace {

constexpr const char* kPlanExample = "--model config.json --nproc-per-node 8 --device-memory 64GiB";
constexpr const char* kOwnOptions = "device-memory host-memory mean-length device-tflops device-gbps json";
// What stands in for the data, and for a device that is not here.
constexpr int64_t kAssumedPromptTokens = 1024;
constexpr int64_t kAssumedMemory = int64_t{64} << 30U;

int64_t parse_memory(std::string_view option, const std::string& text) {
  const std::map<std::string, double> units{{"b", 1},      {"mb", 1e6},  {"mib", 0x1p20},
                                            {"m", 0x1p20}, {"gb", 1e9},  {"gib", 0x1p30},
                                            {"g", 0x1p30}, {"tb", 1e12}, {"tib", 0x1p40}};
  double amount = 0;
  const char* const end = std::from_chars(text.data(), text.data() + text.size(), amount).ptr;
  const auto unit = units.find(lowercased(trimmed(end)));
  const double bytes = unit == units.end() ? 0 : amount * unit->second;
  if (!std::isfinite(bytes) || bytes < 1 || bytes > 0x1p50)
    refuse("--{} {} is not allowed; give a size with its unit, such as 64GiB", option, text);
  return static_cast<int64_t>(bytes);
}

// The job's own options stay valid, so that its command line can be pasted.
template <typename JobOptions>
struct PlanOptions {
  void declare(Parser& parser) {
    job.declare(parser);
    auto add = parser.section("Plan");
    add("device-memory", memory,
        "Memory per device, such as 64GiB; exit with status 2 if the job does not fit");
    add("host-memory", host_memory, "Memory per host, such as 1TiB; the same");
    add("mean-length", mean_length,
        "For the time: mean tokens per sample, per pair, or per sampled answer (default: the maximum)")
        .within(1, 1e9);
    add("device-tflops", tflops, "For the time: a device's TFLOP/s, as `onefold bench` measures them")
        .above(0);
    add("device-gbps", gigabytes, "For the time: its GB/s in copies").above(0);
    add("json", json, "Print the plan as JSON");
    parser.require_only("model");
  }

  JobOptions job;
  std::string memory;
  std::string host_memory;
  std::optional<int64_t> mean_length;
  std::optional<double> tflops;
  std::optional<double> gigabytes;
  bool json = false;
};

DeviceProfile planned_device(BackendRequest request, const std::string& memory) {
  if (!memory.empty() && request.device == "auto" && accelerator_count("auto") == 0) {
    note("planning for accelerators, since --device-memory is given; --device says which kind, or cpu");
    request.device = "cuda";
  }
  request.leaves_closed = !memory.empty();
  DeviceProfile device = describe_device(request);
  if (!memory.empty()) device.memory = parse_memory("device-memory", memory);
  if (device.memory == 0) device.memory = kAssumedMemory;
  return device;
}

Json role_json(const std::string& name, const ModelSpec& spec, const Layout& layout) {
  return {{"name", name},
          {"ranks", layout.ranks},
          {"tensor", layout.tensor},
          {"context", layout.context},
          {"data", layout.data()},
          {"pipeline", layout.pipeline},
          {"expert", layout.expert},
          {"stage_layers", layout.stage_layers(std::ssize(spec.layers))}};
}

Json plan_json(const JobPlan& job) {
  const MemoryPlan& plan = job.memory;
  const Workload& workload = plan.workload();
  const MemoryPlan::Usage usage = plan.usage();
  const MemoryPlan::Usage of_sampler = job.sampler().usage();
  Json roles = Json::array({role_json("trainer", workload.spec, workload.layout)});
  roles.back()["peak_memory"] = usage.peak();
  if (const auto& sampling = job.sampler().workload().sampling) {
    roles.push_back(role_json("rollout", workload.spec, sampling->layout));
    roles.back().update({{"peak_memory", of_sampler.peak()},
                         {"colocated", !job.engines},
                         {"ranks_per_engine", sampling->layout.engine_ranks()},
                         {"resharded", !sampling->layout.has_shards_of(workload.layout)},
                         {"kv_pool_tokens", sampling->pool_tokens},
                         {"running_sequences", sampling->sequences}});
  }
  const auto by_purpose = [](const Purposes& purposes) { return std::map(purposes.begin(), purposes.end()); };

  return {{"parameters", plan.parameters()},
          {"trained_parameters", plan.trained_parameters()},
          {"device", plan.device().kind},
          {"dtype", dtype_name(plan.device().dtype)},
          {"roles", roles},
          {"longest_sample", workload.longest_sample},
          {"largest_image", workload.largest_image},
          {"pass_tokens", workload.pass_tokens},
          {"recompute", workload.recomputes},
          {"memory",
           {{"held", by_purpose(usage.held)},
            {"training", by_purpose(usage.passes)},
            {"sampling", by_purpose(of_sampler.sampling)},
            {"scoring", by_purpose(usage.scoring)}}},
          {"offloads_frozen_models", workload.offloads_frozen && !workload.frozen.empty()},
          {"peak_memory", job.peak_memory()},
          {"device_memory", plan.device().memory},
          {"fits", job.peak_memory() <= plan.device().memory},
          {"fits_with", usage.peak() <= plan.device().memory ? "" : fitting_options(plan)},
          {"host_memory", plan.offloaded_bytes(job.request.ranks_per_host) +
                              plan.offloaded_frozen_bytes(job.request.ranks_per_host)},
          {"checkpoint_bytes", job.checkpoint_bytes()},
          {"disk", job.disk_bytes()},
          {"ray_resources", {{plan.device().ray_resource, job.request.ranks()}}}};
}

std::string memory_table(const MemoryPlan& plan) {
  const Workload& workload = plan.workload();
  const MemoryPlan::Usage usage = plan.usage();
  std::string text;
  const auto add = [&](const std::string& title, const Purposes& purposes) {
    text += formatted("  {}\n", title);
    for (const auto& [purpose, bytes] : purposes)
      text += formatted("    {:<20}{:>11}\n", purpose, byte_size(bytes));
  };
  add("throughout", usage.held);
  if (workload.trains)
    add(formatted("while training, on passes of {} tokens{}", workload.pass_tokens,
                  workload.recomputes ? ", with recompute" : ""),
        usage.passes);
  if (const auto& sampling = workload.sampling) {
    add(formatted("while sampling, {} sequences with a pool of {} tokens", sampling->sequences,
                  sampling->pool_tokens),
        usage.sampling);
  }
  if (!usage.scoring.empty()) add("while a frozen model scores", usage.scoring);
  return text + formatted("  {:<22}{:>11} of {}\n", "peak", byte_size(usage.peak()),
                          byte_size(plan.device().memory));
}

std::string plan_text(const JobPlan& job) {
  const MemoryPlan& plan = job.memory;
  const Workload& workload = plan.workload();
  const auto in_both_units = [](int64_t bytes) {
    return byte_size(bytes) + (bytes < 10'000'000'000 ? "" : formatted(" ({:.0f} GB)", ratio(bytes, 1e9)));
  };
  std::string text = formatted("model    {}\n", model_text(plan));
  if (workload.lora) text += formatted("lora     {}\n", coverage_text(workload.spec, *workload.lora));
  if (workload.largest_image > 0)
    text += formatted("images   of up to {} tokens, with the vision tower\n", workload.largest_image);
  text += formatted("devices  {} x {}, {}\n", job.request.ranks(), plan.device().kind,
                    dtype_name(plan.device().dtype));
  text += formatted("trainer  {}\n", layout_text(workload.spec, workload.layout));
  if (const auto& sampling = workload.sampling) {
    text += formatted("rollout  the same {}; engines of {}, {}\n",
                      layout_text(workload.spec, sampling->layout), sampling->layout.engine_ranks(),
                      sampling->layout.has_shards_of(workload.layout) ? "on the trainer's shards"
                                                                      : "resharded for each round");
  }
  text += formatted("memory   of the fullest device, with samples of up to {} tokens\n{}",
                    workload.longest_sample, memory_table(plan));
  if (job.engines) {
    const Layout& layout = job.engines->workload().layout;
    text += formatted("rollout  another {}; engines of {}\n{}", layout_text(workload.spec, layout),
                      layout.engine_ranks(), memory_table(*job.engines));
  }
  const int64_t offloaded = plan.offloaded_bytes(job.request.ranks_per_host);
  const int64_t hosts = ceil_div(job.request.ranks(), job.request.ranks_per_host);
  text += formatted("disk     {} per checkpoint; {} at most\n", in_both_units(job.checkpoint_bytes()),
                    byte_size(job.disk_bytes()));
  text += offloaded == 0 ? "host     no optimizer state"
                         : formatted("host     {} of optimizer state, on {}", in_both_units(offloaded),
                                     hosts > 1 ? formatted("the fullest of {} hosts", hosts) : "1 host");
  if (const int64_t frozen = plan.offloaded_frozen_bytes(job.request.ranks_per_host); frozen > 0)
    text += formatted("\nhost     {} of frozen models, between their uses", in_both_units(frozen));
  return text;
}

Json time_json(const TimeEstimate& time, const std::optional<FasterPlan>& faster) {
  return {{"seconds", time.total()},
          {"sampling", time.sampling},
          {"training", time.training},
          {"communication", time.communication},
          {"waiting", time.waiting},
          {"engines", time.of_engines},
          {"faster", faster ? Json{{"options", faster->options}, {"seconds", faster->seconds}} : Json()}};
}

std::string time_text(const JobPlan& job, const RoundShape& round, const TimeEstimate& time,
                      const std::optional<FasterPlan>& faster) {
  const auto seconds = [](double value) {
    return value < 10 ? formatted("{:.2f} s", value) : formatted("{:.0f} s", value);
  };
  const DeviceRates& rates = job.memory.device().rates;
  const bool samples = job.sampler().workload().sampling.has_value();
  std::string text = formatted(
      "\ntime     an estimate for a {} of {} x {} tokens, at {:.3g} TFLOP/s and {:.4g} GB/s per device\n",
      samples ? "round" : "step", round.samples, round.prompt + round.mean_answer, rates.flops / 1e12,
      rates.bandwidth / 1e9);
  for (const auto& [part, value] : {std::pair{"sampling", time.sampling},
                                    {"training", time.training},
                                    {"communication", time.communication},
                                    {"waiting", time.waiting}}) {
    if (value > 0) text += formatted("    {:<20}{:>11}\n", part, seconds(value));
  }
  text += formatted("  {:<22}{:>11}", "in all", seconds(time.total()));
  if (job.engines) text += formatted(", of which the engines sample for {}", seconds(time.of_engines));
  if (faster) text += formatted("\nfaster   about {} with {}", seconds(faster->seconds), faster->options);
  return text;
}

void add_batch(int64_t per_step, const char* unit, const Layout& layout, Findings& findings) {
  findings.add_line(
      "batch", formatted("{} per step: up to {} for each of {}", counted(per_step, unit),
                         ceil_div(per_step, layout.data()), counted(layout.data(), "data-parallel rank")));
  findings.json["batch"].update({{"per_step", per_step}, {"data_parallel_ranks", layout.data()}});
  if (per_step >= layout.data()) return;
  findings.add_warning(formatted("a step has {} for {}, so some are idle; raise --global-batch-size",
                                 counted(per_step, unit), counted(layout.data(), "data-parallel rank")));
}

void show_plan(const JobRequest& request, const Ranks& ranks, const DataFacts& data, RoundShape round,
               const std::function<bool(const Layout&)>& keeps_batch, const auto& options,
               const CommandLine& line, const Arguments& arguments, Findings& findings, Console& console) {
  DeviceProfile device = planned_device(ranks.device_for(request.workload.spec), options.memory);
  if (options.tflops) device.rates.flops = *options.tflops * 1e12;
  if (options.gigabytes) device.rates.bandwidth = *options.gigabytes * 1e9;
  round.mean_answer = options.mean_length.value_or(round.longest_answer);
  if (round.mean_answer > round.longest_answer)
    refuse("--mean-length {} is more than the maximum length, {}; lower it", round.mean_answer,
           round.longest_answer);

  const JobPlan plan = plan_job(request, device, data);
  const TimeEstimate time = estimate_time(plan, round);
  const std::optional<FasterPlan> faster = faster_plan(plan, data, round, [&](const Layout& layout) {
    try {
      return keeps_batch(layout);
    } catch (const Refusal&) {
      return false;
    }
  });
  const std::string of_inputs = std::exchange(findings.text, "");
  check_host_memory(plan,
                    options.host_memory.empty()
                        ? std::nullopt
                        : std::optional(parse_memory("host-memory", options.host_memory)),
                    findings);
  check_groups(plan, findings);
  findings.unchecked.emplace_back("the weights, and the devices, which onefold doctor tries");
  const std::string checked = std::exchange(findings.text, "") + of_inputs;
  add_commands(line, arguments, kOwnOptions, ranks, findings);
  Json result = plan_json(plan);
  result.update(findings.json);
  result.update({{"time_estimate", time_json(time, faster)},
                 {"not_checked", findings.unchecked},
                 {"problems", findings.problems}});
  console.emit(result, options.json ? to_text(result)
                                    : formatted("{}{}{}\nnot checked\n  {}{}", plan_text(plan), checked,
                                                time_text(plan, round, time, faster),
                                                joined(findings.unchecked, "\n  "), findings.text));

  std::string problem = memory_problem(plan.memory);
  if (problem.empty() && plan.engines) problem = memory_problem(*plan.engines);
  if (!problem.empty() && options.memory.empty()) warn("{}", problem);
  if (!problem.empty() && !options.memory.empty()) findings.problems.push_back(problem);
  if (!findings.problems.empty()) refuse("{}", joined(findings.problems, "\n"));
}

// In tokens, and the model then has its tower. 0 where neither an option nor a row speaks of images.
int64_t assume_images(ModelSource& source, int64_t longest_text, int64_t largest_seen) {
  const ImageOptions& options = source.options().images;
  const ImageRules rules = source.image_rules();
  if (!rules.obstacle.empty()) return 0;
  if (!options.max_pixels && !options.min_pixels && !source.spec().vision && largest_seen == 0) {
    note("planning for text alone; for images, pass --max-pixels");
    return 0;
  }
  source.see_images();
  return std::min(largest_seen > 0 && !options.max_pixels ? largest_seen : rules.most_tokens(), longest_text);
}

template <typename Options>
void plan_steps(const std::string& command, const Arguments& arguments, Host& host) {
  const auto [options, line] = parse<PlanOptions<Options>>({command, kPlanExample}, arguments, host.files);
  const OfflineOptions& job = options.job;
  ModelSource source(job.training.model, host.files, /*with_weights=*/false);
  const Ranks ranks = Ranks::count(job.training.device, host.cluster);
  Findings findings;
  check_output(job.training.output, host, findings);
  const SampledRows sampled = check_rows(job, source, host.files, findings);
  const int64_t largest_image =
      assume_images(source, job.data.max_length.value_or(kDefaultMaxLength), sampled.largest_image);
  const JobRequest request =
      job.training.request(line, source, ranks).with_images(source.spec().vision, largest_image);
  const DataFacts data{(job.has_pairs ? 2 : 1) * job.data.max_length.value_or(kDefaultMaxLength),
                       job.samples_per_step(line, request.workload.layout)};
  const auto keeps_batch = [&job, &line = line, &data](const Layout& layout) {
    return job.samples_per_step(line, layout) == data.samples_per_step;
  };
  RoundShape step{.samples = data.samples_per_step, .longest_answer = data.longest_sample};
  if constexpr (std::is_same_v<Options, DpoOptions>) {
    if (options.job.loss().needs_reference()) step.frozen_passes = 1 / std::max(1.0, job.epochs);
  }
  const char* const unit = job.data.packing ? "pack" : "row";
  add_batch(data.samples_per_step, job.has_pairs ? "pair" : unit, request.workload.layout, findings);
  show_plan(request, ranks, data, step, keeps_batch, options, line, arguments, findings, host.console);
}

double frozen_passes_of(const GrpoOptions& job, const Workload& workload) {
  double passes =
      (job.algorithm().needs_reference() && workload.lora ? 1 : 0) +
      (job.algorithm().needs_old_logprobs() ? ratio(job.samples_per_step(), job.samples_per_round()) : 0);
  for (const Workload::Frozen& model : workload.frozen)
    passes += product_flops(model.spec, {1, 1}) / product_flops(workload.spec, {1, 1});
  return passes;
}

template <typename Options>
void plan_rounds(const std::string& command, const Arguments& arguments, Host& host) {
  const auto [options, line] = parse<PlanOptions<Options>>({command, kPlanExample}, arguments, host.files);
  GrpoOptions job = options.job;
  const Ranks ranks = job.async.count_ranks(job.training.device, host.cluster);
  job.take_foreign_batch(line, ranks);
  job.check();
  RlSources sources = job.open_models(host.files, /*with_weights=*/false);
  const ModelSource& source = sources.policy;
  Findings findings;
  check_output(job.training.output, host, findings);
  const SampledRows sampled = check_prompts(job, line, source, host.files, findings);
  const int64_t prompt =
      std::min(job.rollout.max_prompt_length.value_or(std::max(kAssumedPromptTokens, sampled.longest_prompt)),
               job.rollout.longest_prompt(source.spec()));
  const int64_t largest_image = assume_images(sources.policy, prompt, sampled.largest_image);
  if (largest_image > 0) {
    sources.check_all_see();
    sources.for_each_frozen([](ModelSource& frozen) { frozen.see_images(); });
  }
  const JobRequest request = sources.with_images(job.request(line, sources, ranks), largest_image);
  const DataFacts data = job.facts(source.spec(), prompt, prompt);
  const RoundShape round{
      .samples = job.samples_per_round(),
      .prompt = prompt,
      .longest_answer = std::min(data.longest_sample - prompt, job.rollout.max_response_length),
      .steps = job.steps_per_round(),
      .epochs = job.epochs_per_round,
      .chunks = job.chunks(source.spec()),
      .rounds_ahead = job.rounds_ahead(),
      .frozen_passes = frozen_passes_of(job, request.workload),
      .replays_routes = job.replays_routes};
  findings.json["batch"] = {{"prompts", job.rollout.batch_size},
                            {"answers", job.rollout.answers},
                            {"steps_per_round", job.steps_per_round()}};
  findings.add_line(
      "batch",
      formatted("{} x {} = {} per round, trained {} in {}", counted(job.rollout.batch_size, "prompt"),
                counted(job.rollout.answers, "answer"), counted(job.samples_per_round(), "sample"),
                counted(job.epochs_per_round, "time"), counted(job.steps_per_round(), "step")));
  add_batch(job.samples_per_step(), "sample", request.workload.layout, findings);
  const auto keeps_batch = [&job, &line = line](const Layout& layout) {
    const auto theirs = line.foreign.round_size(layout.data(), job.rollout.answers);
    return !theirs || theirs->per_step == job.samples_per_step();
  };
  show_plan(request, ranks, data, round, keeps_batch, options, line, arguments, findings, host.console);
}

}  // namespace

void run_plan(const Arguments& arguments, Host& host) {
  const std::string job = arguments.empty() ? "" : arguments.front();
  if (job == "--help" || job == "-h") {
    throw HelpRequested(
        "\nUsage: onefold plan sft|dpo|rm|distill|grpo [OPTIONS]\n\n`onefold plan sft --help` lists the "
        "options: those of "
        "the job, and a few of its own.");
  }
  const std::map<std::string, decltype(&plan_steps<SftOptions>)> planners{
      {"sft", plan_steps<SftOptions>},
      {"dpo", plan_steps<DpoOptions>},
      {"rm", plan_steps<RmOptions>},
      {"distill", plan_rounds<DistillOptions>},
      {"grpo", plan_rounds<GrpoOptions>}};
  if (!planners.contains(job))
    refuse("say which job to plan: onefold plan sft ..., or the same with dpo, rm, distill or grpo");
  planners.at(job)("plan " + job, {arguments.begin() + 1, arguments.end()}, host);
}

}  // namespace onefold
