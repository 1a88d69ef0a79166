#include "commands/options/training_options.h"

#include "base/error.h"
#include "base/log.h"

namespace onefold {
namespace {

std::vector<std::string> split_at_commas(const std::vector<std::string>& texts) {
  std::vector<std::string> parts;
  std::istringstream stream(joined(texts, ","));
  for (std::string part; std::getline(stream, part, ',');) parts.emplace_back(trimmed(part));
  return parts;
}

void declare_output(Parser& parser, OutputOptions& options) {
  auto add = parser.section("Output");
  add("output-dir", options.folder, "The run's folder").names_a_path();
  add("resume", options.resume,
      "Continue from the newest complete checkpoint, or from step 1 if there is none");
  add("overwrite", options.overwrites,
      "Delete the run that the folder holds, once this one is ready to start");
  add("save-interval", options.save_interval, "Steps between checkpoints (default: every 30 minutes)")
      .at_least(1);
  add("max-ckpt-to-keep", options.checkpoints_to_keep,
      "Number of checkpoints to keep; older ones are deleted")
      .at_least(1);
  add("keep-best", options.keep_best,
      "Also keep the checkpoint that is best by this metric: lowest for a loss or a KL, else highest");
  add("no-save-optim", options.no_save_optimizer,
      "Leave the optimizer's state out of checkpoints; a resumed run then restarts it");
  add("eval-interval", options.eval_interval,
      "Steps between evaluations (default: before the first and after the last)")
      .at_least(1);
  add("skip-eval-before-train", options.skips_first_evaluation, "Do not evaluate the starting model");
  add("exit-interval", options.exit_step, "Save and exit after this step").at_least(1);
  add("report-to", options.report_to, "Trackers that get the metrics, besides metrics.jsonl")
      .one_of({"tensorboard", "wandb", "swanlab", "clearml", "none"});
  add("project-name", options.project_name, "The project in Weights & Biases, SwanLab or ClearML");
  add("run-name", options.run_name, "The run's name in those trackers (default: the name of its folder)");
  add("profile-steps", options.profile_steps, "Write a trace of each of these steps to profile/").at_least(1);
}

}  // namespace

void LoraOptions::declare(Parser& parser) {
  auto add = parser.section("LoRA");
  add("train-type", train_type,
      "Train all weights or a LoRA adapter. With --adapter the default is lora, which continues it; "
      "full merges it first")
      .one_of({"full", "lora"})
      .fixed_for_a_run();
  add("lora-rank", rank, "Rank of each LoRA update").within(1, 65536).fixed_for_a_run();
  add("lora-alpha", alpha, "LoRA updates are scaled by alpha / rank").above(0).fixed_for_a_run();
  add("lora-dropout", dropout, "Dropout probability for each adapter's input").at_least(0).below(1);
  add("target-modules", targets,
      "Modules that get an adapter, such as q_proj v_proj; all-experts adds the routed experts to all-linear")
      .fixed_for_a_run();
  add("merge-lora", merge, "Also write the merged model, to merged/");
}

std::optional<LoraSpec> LoraOptions::spec(const CommandLine& line, const ModelSource& source) const {
  std::optional<LoraSpec> given = source.adapter_spec();
  if (train_type == "full" && (!given || line.was_given("train-type"))) {
    if (merge) refuse("--merge-lora has no adapter to merge; add --train-type lora");
    for (const char* name : {"lora-rank", "lora-alpha", "lora-dropout", "target-modules"}) {
      if (line.was_given(name) && !line.was_given("train-type")) {
        warn("--{} has no effect without --train-type lora; all weights are trained", name);
      }
    }
    return std::nullopt;
  }
  LoraSpec lora{rank, alpha, dropout, /*rank_stabilized=*/false,
                select_modules(source.spec(), split_at_commas(targets))};
  if (lora.modules.empty()) refuse("--target-modules is empty; use all-linear");
  if (source.options().images.trains_any() &&
      std::ranges::none_of((given ? *given : lora).modules, is_of_vision)) {
    refuse(
        "the adapter has no module in the vision tower; leave --freeze-vit and --freeze-aligner on, or start "
        "a new one with --target-modules all-linear");
  }
  if (!given) return lora;

  for (const auto& [name, agrees] : {std::pair{"lora-rank", rank == given->rank},
                                     {"lora-alpha", alpha == given->alpha},
                                     {"target-modules", lora.modules == given->modules}}) {
    if (line.was_given(name) && !agrees) refuse("--{} differs from that of --adapter; leave it out", name);
  }
  given->dropout = dropout;
  return given;
}

void OptimizerOptions::declare(Parser& parser) {
  auto add = parser.section("Optimizer (AdamW)");
  add("lr", lr, formatted("The peak learning rate (default: {}, and ten times that with LoRA)", full_lr))
      .at_least(0);
  add("min-lr", min_lr, "Learning rate at the end of the decay").at_least(0);
  add("lr-decay-style", decay, "Learning rate schedule after the warm-up")
      .one_of({"constant", "linear", "cosine"});
  add("lr-warmup-fraction", warmup_fraction, "Fraction of all steps that are warm-up, rounded up")
      .within(0, 1);
  add("lr-warmup-iters", warmup_steps, "Number of warm-up steps, instead of --lr-warmup-fraction")
      .at_least(0);
  add("lr-warmup-from-zero", warms_up_from_zero,
      "The first step of the warm-up has a rate of 0, as in transformers");
  add("weight-decay", adamw.weight_decay, "Weight decay; norms and biases get none").at_least(0);
  add("adam-beta1", adamw.beta1, "Decay rate of the first moment").at_least(0).below(1);
  add("adam-beta2", adamw.beta2, "Decay rate of the second moment").at_least(0).below(1);
  add("adam-eps", adamw.epsilon, "Added to the square root of the second moment").above(0);
  add("clip-grad", adamw.clip_norm, "Maximum global gradient norm; 0 turns clipping off").at_least(0);
  add("recompute-granularity", recompute,
      "With full, each layer is computed again in the backward pass, to save memory; auto does that if "
      "a pass would not fit otherwise")
      .one_of({"auto", "none", "full"});
  add("moe-aux-loss-coeff", balancing_coefficient, "The weight of the loss that balances the experts' load")
      .at_least(0);
}

Optimization OptimizerOptions::config(const Workload& workload, int64_t total_steps) const {
  const double peak = peak_lr(workload.lora.has_value());
  if (min_lr > peak) refuse("--min-lr {} is above --lr {}; lower it", min_lr, peak);
  const std::map<std::string, Decay> decays{
      {"constant", Decay::kConstant}, {"linear", Decay::kLinear}, {"cosine", Decay::kCosine}};
  Optimization config{
      adamw,
      {peak, min_lr, decays.at(decay), warmup_steps.value_or(share_rounded_up(warmup_fraction, total_steps)),
       total_steps, warms_up_from_zero},
      balancing_for(workload.spec)};
  config.adamw.on_host = workload.offloads_optimizer;
  return config;
}

void TrainingOptions::declare_rest(Parser& parser) {
  parser.accept_foreign_options();
  auto add = parser.section("Vision tower");
  add("freeze-vit", model.images.freezes_blocks, "Leave the vision tower untrained").fixed_for_a_run();
  add("freeze-aligner", model.images.freezes_mergers, "Leave the mergers after the vision tower untrained")
      .fixed_for_a_run();
  declare_text(parser, text);
  lora.declare(parser);
  optimizer.declare(parser);
  declare_micro_batches(parser, sizes);
  declare_output(parser, output);
  declare_device(parser, device);
  parser
      .section("Pasted jobs")(
          "defaults-of", defaults_of,
          "Whose defaults the options that are left out get; auto tells by the names that are given")
      .one_of({"auto", "onefold", "trl", "ms-swift", "verl", "slime"});
}

JobRequest TrainingOptions::request(const CommandLine& line, const ModelSource& source,
                                    const Ranks& ranks) const {
  if (output.overwrites && (output.resume || device.max_restarts > 0))
    refuse("--overwrite would delete the run that {} continues; drop one",
           output.resume ? "--resume" : "--max-restarts");
  line.foreign.check_against(source.pretrained().config());
  const Layout layout = ranks.layout_for(source.spec());
  if (optimizer.balancing_for(source.spec()) != optimizer.balancing_coefficient)
    warn("--moe-aux-loss-coeff has no effect: the model has no experts");
  if (optimizer.balancing_coefficient != 0 && source.spec().experts.sigmoid)
    refuse(
        "--moe-aux-loss-coeff is for softmax routers, and this model's is balanced by its bias; leave it "
        "out");
  // One more is being written, and another may be the best.
  const int64_t checkpoints =
      std::min<int64_t>(output.checkpoints_to_keep, 1'000'000) + (output.keep_best.empty() ? 1 : 2);
  return {.workload = {.spec = source.spec(),
                       .lora = lora.spec(line, source),
                       .layout = layout,
                       .trains = true,
                       .recomputes = optimizer.recompute == "full",
                       .may_recompute = optimizer.recompute == "auto",
                       .offloads_optimizer = device.offloads_optimizer,
                       .engine_ranks = ranks.samplers},
          .sizes = sizes,
          .saving = {checkpoints, !output.no_save_optimizer, lora.merge},
          .ranks_per_host = ranks.per_host};
}

Json TrainingOptions::chosen(const JobRequest& request, const ModelSource& source) const {
  const std::optional<LoraSpec>& trained = request.workload.lora;
  Json values{{"lr", optimizer.peak_lr(trained.has_value())},
              {"moe_aux_loss_coeff", optimizer.balancing_for(source.spec())}};
  if (!trained || !source.adapter_spec()) return values;
  values.update({{"train_type", "lora"},
                 {"lora_rank", trained->rank},
                 {"lora_alpha", trained->alpha},
                 {"target_modules", targets_of(source.spec(), trained->modules)}});
  return values;
}

}  // namespace onefold
