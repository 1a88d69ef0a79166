#include <algorithm>
#include <array>

#include "base/error.h"
#include "cli/translation.h"

namespace onefold {
namespace {

// Of main_ppo, without the actor_rollout_ref. before actor, model, ref and rollout.
constexpr auto kVerlOptions = std::to_array<Entry>({
    renamed("model.path", "model"),
    renamed("model.lora-rank model.lora.rank", "lora-rank").if_positive(),
    renamed("model.lora-alpha model.lora.alpha", "lora-alpha"),
    renamed("model.target-modules", "target-modules"),
    renamed("model.lora-adapter-path", "adapter"),
    ignored("model.enable-gradient-checkpointing model.enable-activation-offload model.use-remove-padding "
            "model.use-fused-kernels model.fused-kernel-options. model.use-liger model.use-shm "
            "model.trust-remote-code model.torch-dtype"),
    only("model.exclude-modules", ".*visual.*", "name the modules with --target-modules"),
    only("model.lora.lora-a-init-method", "kaiming", "adapters start as in PEFT"),
    only("actor.freeze-vision-tower", "true", "pass --freeze-vit false --freeze-aligner false"),

    renamed("data.train-files", "prompt-data"),
    renamed("data.train-batch-size", "rollout-batch-size"),
    renamed("data.max-prompt-length", "rollout-max-prompt-len"),
    renamed("data.max-response-length", "rollout-max-response-len"),
    renamed("data.prompt-key", "input-key"),
    renamed("data.shuffle", "shuffle"),
    renamed("data.seed", "seed"),
    ignored("data.filter-overlong-prompts-workers data.return-raw-chat data.trust-remote-code "
            "data.val-batch-size data.dataloader-num-workers"),
    only("data.image-key", "images", R"(rename the column to "images")"),
    combined("data.val-files data.truncation data.filter-overlong-prompts data.apply-chat-template-kwargs."),

    renamed("algorithm.adv-estimator", "advantage-estimator"),
    renamed("algorithm.norm-adv-by-std-in-grpo", "scale-rewards").with_values("true= false=none"),
    renamed("algorithm.gamma", "gamma"),
    renamed("algorithm.filter-groups.enable", "dynamic-sampling"),
    renamed("algorithm.filter-groups.max-num-gen-batches", "dynamic-sampling-tries").if_positive(),
    renamed("algorithm.rollout-correction.rollout-is", "tis-level"),
    renamed("algorithm.rollout-correction.rollout-is-threshold", "tis-clip"),
    only("algorithm.kl-penalty", "kl k1", "the KL comes off the reward as k1"),
    only("algorithm.kl-ctrl.type", "fixed", "the KL's weight is fixed"),
    // Only PPO, which is refused, has a critic.
    ignored("algorithm.lam critic. trainer.critic-warmup"),
    combined("algorithm.use-kl-in-reward algorithm.kl-ctrl.kl-coef"),

    renamed("actor.optim.lr", "lr"),
    renamed("actor.optim.weight-decay", "weight-decay"),
    renamed("actor.optim.lr-warmup-steps-ratio", "lr-warmup-fraction"),
    renamed("actor.optim.lr-scheduler-type actor.optim.lr-decay-style actor.optim.warmup-style",
            "lr-decay-style"),
    renamed("actor.grad-clip actor.optim.clip-grad", "clip-grad"),
    renamed("actor.optim.override-optimizer-config.optimizer-cpu-offload", "optimizer-cpu-offload"),
    renamed("actor.ppo-epochs", "ppo-epochs"),
    renamed("actor.entropy-coeff", "entropy-coef"),
    renamed("actor.kl-loss-type", "kl-loss-type").with_values("kl=k1 mse=k2 k3=low_var_kl"),
    // The two bounds have defaults of their own.
    ignored("actor.clip-ratio"),
    renamed("actor.tau-pos", "sapo-tau-pos"),
    renamed("actor.tau-neg", "sapo-tau-neg"),
    combined("actor.ppo-mini-batch-size actor.optim.lr-warmup-steps actor.use-kl-loss actor.kl-loss-coef "
             "actor.clip-ratio-low actor.clip-ratio-high actor.clip-ratio-c actor.loss-agg-mode "
             "actor.policy-loss.loss-mode"),

    renamed("actor.megatron.tensor-model-parallel-size", "tensor-model-parallel-size"),
    renamed("actor.megatron.pipeline-model-parallel-size", "pipeline-model-parallel-size"),
    renamed("actor.megatron.expert-model-parallel-size", "expert-model-parallel-size"),
    renamed("actor.megatron.context-parallel-size actor.ulysses-sequence-parallel-size",
            "context-parallel-size"),
    renamed("actor.megatron.override-transformer-config.num-layers-in-first-pipeline-stage",
            "decoder-first-pipeline-num-layers"),
    renamed("actor.megatron.override-transformer-config.num-layers-in-last-pipeline-stage",
            "decoder-last-pipeline-num-layers"),
    renamed("actor.megatron.override-transformer-config.moe-aux-loss-coeff", "moe-aux-loss-coeff"),
    only("actor.megatron.override-transformer-config.moe-z-loss-coeff "
         "actor.megatron.override-transformer-config.moe-router-bias-update-rate "
         "actor.megatron.override-transformer-config.attention-dropout "
         "actor.megatron.override-transformer-config.hidden-dropout",
         "0", "the model has no such term or noise"),
    only("actor.megatron.use-dist-checkpointing", "false",
         "Megatron checkpoints are not read, so start from the model's path"),
    only("actor.router-replay.mode actor.megatron.router-replay.mode", "disabled",
         "use --use-rollout-routing-replay"),
    only("ref.model.path", "", "the reference is always the starting model"),
    // How each of its workers holds the model, and cuts a batch.
    ignored("actor.megatron. actor.fsdp-config. actor.strategy actor.profiler. "
            "actor.optim.override-optimizer-config. "
            "actor.ppo-micro-batch-size actor.ppo-micro-batch-size-per-gpu actor.ppo-max-token-len-per-gpu "
            "actor.use-dynamic-bsz actor.use-torch-compile actor.entropy-checkpointing "
            "actor.entropy-from-logits-with-chunking actor.checkpoint. ref. hybrid-engine nccl-timeout"),

    renamed("rollout.n", "n-samples-per-prompt"),
    renamed("rollout.temperature", "rollout-temperature"),
    renamed("rollout.top-p", "rollout-top-p"),
    renamed("rollout.top-k", "rollout-top-k"),
    renamed("rollout.ignore-eos", "ignore-eos"),
    renamed("rollout.val-kwargs.n", "n-samples-per-eval-prompt"),
    renamed("rollout.val-kwargs.top-p", "eval-top-p"),
    renamed("rollout.multi-turn.function-tool-path", "tools"),
    renamed("rollout.multi-turn.max-assistant-turns", "max-turns"),
    only("rollout.val-kwargs.top-k", "-1", "evaluation has the top-k of training"),
    only("rollout.multi-turn.enable", "false", "pass the tools as --tools, and drop this"),
    ignored("rollout.name rollout.mode rollout.dtype rollout.tensor-model-parallel-size "
            "rollout.data-parallel-size rollout.expert-parallel-size rollout.gpu-memory-utilization "
            "rollout.log-prob- rollout.calculate-log-probs rollout.enable-chunked-prefill "
            "rollout.enable-prefix-caching rollout.enforce-eager rollout.free-cache-engine rollout.max-num- "
            "rollout.max-model-len rollout.load-format rollout.layered-summon rollout.multi-stage-wake-up "
            "rollout.engine-kwargs. rollout.checkpoint-engine. rollout.profiler. rollout.multi-turn.format"),
    combined("rollout.val-kwargs.do-sample rollout.val-kwargs.temperature"),

    only("reward-model.enable", "false", "pass the model as --reward-model"),
    only("reward-model.reward-manager", "naive dapo", "give the reward as custom_reward_function.path"),
    ignored("reward-model.num-workers reward-model.use-reward-loop reward-model.rollout. reward-model.model. "
            "reward-model.reward-kwargs.max-resp-len reward-model.reward-kwargs.overlong-buffer-cfg.log"),
    combined("custom-reward-function.path custom-reward-function.name "
             "reward-model.reward-kwargs.overlong-buffer-cfg."),

    renamed("trainer.n-gpus-per-node", "nproc-per-node"),
    renamed("trainer.nnodes", "nnodes"),
    renamed("trainer.device", "device"),
    renamed("trainer.total-epochs", "num-train-epochs"),
    renamed("trainer.total-training-steps", "num-rollout"),
    renamed("trainer.default-local-dir", "output-dir"),
    renamed("trainer.project-name", "project-name"),
    renamed("trainer.experiment-name", "run-name"),
    renamed("trainer.logger", "report-to").with_values("console= file="),
    renamed("trainer.max-actor-ckpt-to-keep", "max-ckpt-to-keep"),
    renamed("trainer.val-before-train", "skip-eval-before-train").with_values("true= false=true"),
    renamed("trainer.resume-mode", "resume").with_values("auto=true disable=false"),
    only("trainer.val-only", "false", "use onefold generate"),
    only("trainer.resume-from-path", "", "--resume continues the run in --output-dir"),
    ignored("trainer.balance-batch trainer.log-val-generations trainer.use-legacy-worker-impl "
            "global-profiler. ray-kwargs."),
    ignored("config-path"),
    only("config-name", "ppo_trainer ppo_trainer.yaml ppo_megatron_trainer ppo_megatron_trainer.yaml",
         "pass a file of your own as --config"),
    combined("trainer.save-freq trainer.test-freq"),
});

constexpr auto kVerlOptionsOfGrpo = [] {
  auto entries = kVerlOptions;
  for (Entry& entry : entries) entry.commands = "grpo";
  return entries;
}();

bool is_verls(const PastedJob& job) {
  return std::ranges::any_of(job.typed, [](const Flag& flag) { return flag.name.find('.') != kNowhere; });
}

void add_verls_data(const PastedJob& job, std::vector<Flag>& flags) {
  if (job.text("data.truncation", "error") != "error" && !job.is_on("data.filter-overlong-prompts"))
    refuse(
        "data.truncation would cut prompts, and here they are dropped; pass "
        "data.filter_overlong_prompts=True");
  if (const Flag* files = job.find("data.val-files")) {
    // Its files are all called test.parquet.
    for (const std::string& file : files->values) {
      const fs::path path = fs::absolute(file);
      const bool is_named_by_folder = path.stem() == "test" && path.parent_path().has_filename();
      flags.push_back({"eval-prompt-data", {(is_named_by_folder ? path.parent_path() : path).stem(), file}});
    }
  }
  Json variables = Json::object();
  for (const Flag& flag : job.typed) {
    if (!flag.is_one_of("data.apply-chat-template-kwargs.")) continue;
    const Json value = Json::parse(lowercased(flag.value()), nullptr, /*allow_exceptions=*/false);
    variables[replaced(flag.name.substr(flag.name.rfind('.') + 1), "-", "_")] =
        value.is_boolean() || value.is_number() ? value : Json(flag.value());
  }
  if (!variables.empty()) flags.push_back({"apply-chat-template-kwargs", {to_text(variables)}});
  if (job.has_any("custom-reward-function.path")) {
    flags.push_back({"custom-rm-path",
                     {formatted("{}:{}", job.text("custom-reward-function.path"),
                                job.text("custom-reward-function.name", "compute_score"))}});
  }
  const std::string overlong = "reward-model.reward-kwargs.overlong-buffer-cfg.";
  if (job.is_on(overlong + "enable")) {
    flags.push_back({"overlong-penalty", {job.text(overlong + "penalty-factor", "1")}});
    if (job.has_any(overlong + "len")) flags.push_back({"overlong-buffer", {job.text(overlong + "len")}});
  }
}

void add_verls_kl(const PastedJob& job, std::vector<Flag>& flags) {
  const bool is_in_loss = job.is_on("actor.use-kl-loss");
  if (is_in_loss) flags.push_back({"kl-loss-coef", {job.text("actor.kl-loss-coef", "0.001")}});
  if (!job.is_on("algorithm.use-kl-in-reward")) return;
  if (is_in_loss)
    refuse("algorithm.use_kl_in_reward and actor.use_kl_loss would count the KL twice; turn one off");
  const bool is_by_token = job.value("advantage_estimator") == "reinforce_plus_plus";
  flags.push_back(
      {is_by_token ? "kl-coef" : "kl-loss-coef", {job.text("algorithm.kl-ctrl.kl-coef", "0.001")}});
  flags.push_back(is_by_token ? Flag{"kl-loss-type", {"k1"}} : Flag{"kl-in-reward", {"true"}});
}

// Its step is a round, and its batches count prompts.
void add_verls_steps(const PastedJob& job, std::vector<Flag>& flags) {
  const auto count = [&](const char* theirs, const char* ours, int64_t usual) {
    const Flag* flag = job.find(job.has_any(ours) && !job.has_any(theirs) ? ours : theirs);
    return flag == nullptr ? usual : flag->count();
  };
  const int64_t answers = count("rollout.n", "n-samples-per-prompt", 1);
  const int64_t prompts = count("data.train-batch-size", "rollout-batch-size", 1024);
  int64_t per_step = answers * count("actor.ppo-mini-batch-size", "", std::min<int64_t>(prompts, 256));
  if (!job.has_any("actor.ppo-mini-batch-size")) per_step = count("", "global-batch-size", per_step);
  flags.push_back({"global-batch-size", {std::to_string(per_step)}});
  const int64_t steps =
      count("actor.ppo-epochs", "ppo-epochs", 1) * std::max<int64_t>(1, prompts * answers / per_step);
  for (const auto& [theirs, ours] : {std::pair{"trainer.save-freq", "save-interval"},
                                     {"trainer.test-freq", "eval-interval"},
                                     {"actor.optim.lr-warmup-steps", "lr-warmup-iters"}}) {
    if (job.number(theirs, 0) > 0)
      flags.push_back({ours, {std::to_string(job.find(theirs)->count() * steps)}});
  }
}

void add_verls_loss(const PastedJob& job, std::vector<Flag>& flags) {
  const Flag mode{"actor.policy-loss.loss-mode", {job.text("actor.policy-loss.loss-mode", "vanilla")}};
  mode.check_is_one_of("vanilla gspo cispo sapo", "use vanilla, gspo, cispo or sapo");
  const std::string kind = mode.value();
  const Flag mean{"actor.loss-agg-mode",
                  {kind == "gspo" || kind == "sapo" ? "seq-mean-token-mean"
                                                    : job.text("actor.loss-agg-mode", "token-mean")}};
  mean.check_is_one_of(kind == "vanilla" ? "token-mean seq-mean-token-mean seq-mean-token-sum-norm"
                                         : "token-mean seq-mean-token-mean",
                       "use token-mean or seq-mean-token-mean");
  const char* const clipped = mean.value().ends_with("norm") ? "dr_grpo" : "grpo";
  constexpr double kClip = 0.2;
  std::vector<Flag> of_loss{{"loss-type", {kind == "cispo" || kind == "sapo" ? kind : clipped}},
                            {"calculate-per-token-loss", {mean.value() == "token-mean" ? "true" : "false"}},
                            {"eps-clip", {to_text(std::min(1.0, job.number("actor.clip-ratio-low", kClip)))}},
                            {"eps-clip-high", {to_text(job.number("actor.clip-ratio-high", kClip))}}};
  if (kind == "vanilla") of_loss.push_back({"eps-clip-c", {job.text("actor.clip-ratio-c", "3")}});
  if (kind == "gspo") of_loss.push_back({"importance-sampling-level", {"sequence"}});
  std::ranges::copy_if(of_loss, std::back_inserter(flags),
                       [&](const Flag& flag) { return !job.has_any(flag.name); });
}

std::vector<Flag> derive_of_verl(const PastedJob& job) {
  std::vector<Flag> flags;
  if (!is_verls(job) && job.value("defaults_of") != "verl") return flags;
  if (job.is_on_saved_config) {
    for (const Flag& flag : job.typed) {
      const Entry* entry = entry_for(flag, job.command);
      if (entry == nullptr || entry->rule != Entry::Rule::kCombined || flag.name.find('.') == kNowhere)
        continue;
      refuse(
          "{} depends on verl's other options, which a run's config.yaml lacks; paste the whole line, or use "
          "the name in that file",
          flag.spelled());
    }
    return flags;
  }
  if (!job.has_any("algorithm.adv-estimator advantage-estimator"))
    refuse(
        "verl's default is PPO with a critic, which Onefold does not train; pass "
        "algorithm.adv_estimator=grpo");
  add_verls_data(job, flags);
  add_verls_kl(job, flags);
  add_verls_steps(job, flags);
  add_verls_loss(job, flags);
  if (job.number("model.lora-rank", 0) > 0 || job.number("model.lora.rank", 0) > 0)
    flags.push_back({"train-type", {"lora"}});
  if (job.is_on("rollout.val-kwargs.do-sample"))
    flags.push_back({"eval-temperature", {job.text("rollout.val-kwargs.temperature", "0")}});
  return flags;
}

StackDefaults defaults_of_verl(const PastedJob& job) {
  const fs::path folder = fs::path("checkpoints") / job.text("trainer.project-name", "verl_examples") /
                          job.text("trainer.experiment-name", "gsm8k");
  StackDefaults defaults{{{"rollout-batch-size", {"1024"}},
                          {"n-samples-per-prompt", {"1"}},
                          {"rollout-max-prompt-len", {"512"}},
                          {"rollout-max-response-len", {"512"}},
                          {"n-samples-per-eval-prompt", {"1"}},
                          {"eval-temperature", {"0"}},
                          {"eval-top-p", {"1"}},
                          {"lr", {"1e-6"}},
                          {"lr-warmup-from-zero", {"true"}},
                          {"weight-decay", {"0.01"}},
                          {"adam-beta2", {"0.999"}},
                          {"output-dir", {folder}}}};
  if (!job.has_any("algorithm.rollout-correction.rollout-is")) defaults.add({{"use-tis", {"false"}}});
  if (job.value("num_rollout").is_null()) defaults.add({{"num-train-epochs", {"30"}}});
  if (job.value("train_type") == "lora" && !job.has_any("model.lora-adapter-path"))
    defaults.add({{"lora-alpha", {job.has_any("model.lora.rank") ? "32" : "16"}}});
  if (job.value("overwrite") != true) defaults.add({{"resume", {"true"}}});
  // It chooses a reward by each row's data_source, and most of those are for maths.
  if (job.value("custom_rm_path").empty() && !job.has_any("reward-model"))
    defaults.add({{"rm-type", {"math"}}});
  return defaults;
}

}  // namespace

const Stack& verl_stack() {
  static const Stack kStack{"verl", kVerlOptionsOfGrpo, nullptr, derive_of_verl, is_verls, defaults_of_verl};
  return kStack;
}

}  // namespace onefold
