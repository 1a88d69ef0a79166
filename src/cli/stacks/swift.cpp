#include <algorithm>
#include <array>

#include "base/error.h"
#include "cli/option.h"
#include "cli/translation.h"

namespace onefold {
namespace {

// Beside those that it has from transformers, TRL and Megatron.
constexpr auto kSwiftOptions = std::to_array<Entry>({
    renamed("tuner-type", "train-type"),
    renamed("adapters", "adapter"),
    renamed("train-dataloader-shuffle", "shuffle"),
    renamed("sequence-parallel-size", "context-parallel-size"),
    renamed("use-hf", "hub")
        .with_values(
            "true=huggingface 1=huggingface yes=huggingface false=modelscope 0=modelscope no=modelscope"),
    ignored("load-from-cache-file lazy-tokenize attn-impl add-version"),
    only("truncation-strategy", "delete",
         "a row that is too long is dropped or, with --truncate, cut at its end"),
    only("dataset-shuffle", "true", "#N is a random sample, and @[:N] the first rows"),
    only("loss-scale", "default last_round", "every sampled token is trained").in(kSampling),
    only("loss-scale", "default", R"(every assistant turn is trained, but for one with "loss": false)"),

    // swift rlhf.
    only("rlhf-type", "grpo", "run onefold dpo, rm or distill").in("grpo"),
    only("rlhf-type", "gkd", "run onefold dpo, rm or grpo").in("distill"),
    only("rlhf-type", "rm", "run onefold dpo, distill or grpo").in("rm"),
    only("rlhf-type", "dpo simpo orpo", "run onefold rm, distill or grpo").in("dpo"),
    renamed("cpo-alpha", "rpo-alpha").in("dpo"),
    combined("ref-model ref-adapters").in("dpo grpo"),
    renamed("dataset", "prompt-data").in(kSampling),
    renamed("val-dataset", "eval-prompt-data").in(kSampling),
    renamed("max-length", "rollout-max-prompt-len").in(kSampling),
    renamed("stop-words", "rollout-stop").in(kSampling),
    renamed("overlong-filter", "mask-truncated").in(kSampling),
    renamed("offload-teacher-model", "offload-frozen-models").in(kSampling),
    renamed("dynamic-sample", "dynamic-sampling").in("grpo"),
    renamed("max-resample-times", "dynamic-sampling-tries").in("grpo"),
    renamed("teacher-kl-coef", "opd-kl-coef").in("grpo"),
    renamed("tau-pos", "sapo-tau-pos").in("grpo"),
    renamed("tau-neg", "sapo-tau-neg").in("grpo"),
    renamed("rollout-importance-sampling-threshold", "tis-clip").in("grpo"),
    combined("rollout-importance-sampling-mode off-policy-sequence-mask-delta").in("grpo"),
    combined("external-plugins columns").in(kSampling),
    ignored("sleep-level offload-model offload-optimizer move-model-batches teacher-deepspeed log-entropy "
            "log-rollout-offpolicy-metrics use-gym-env")
        .in(kSampling),
    only("async-generate", "false", "use --fully-async").in(kSampling),
    only("multi-turn-scheduler", "gym_scheduler",
         "only sampled tokens are trained, so write the scheduler as a --gym-env, or use --tools"),
    only("completion-length-limit-scope", "total", "limit a turn with --rollout-max-turn-len"),
    only("lmbda", "1",
         "the student samples every answer, so pass --lmbda 1, and train on given answers with sft")
        .in("distill"),
    only("seq-kd", "false", "have the teacher generate, and train on its answers with sft").in("distill"),
    only("sft-alpha", "0", "train on given answers with sft").in("distill"),
});

void combine_references(Translation& job) {
  for (const auto& [name, start] : {std::pair{"ref-model", "model"}, {"ref-adapters", "adapter"}}) {
    const Flag* reference = job.theirs(name);
    if (reference == nullptr) continue;
    if (job.ours(start) == nullptr || job.ours(start)->values != reference->values) {
      refuse(
          "--{} {} is not where training starts, and the reference is always that; start from it, or leave "
          "it out",
          name, reference->value());
    }
    job.ignored.push_back(*reference);
  }
}

// It names an environment that a plugin has registered, or leaves that to each row.
void combine_gym(Translation& job) {
  const Flag* uses = job.theirs("use-gym-env");
  const Flag* wish = uses != nullptr && uses->is_on() ? uses : job.theirs("multi-turn-scheduler");
  const Flag* named = job.ours("gym-env");
  const Flag* plugins = job.theirs("external-plugins");
  if (plugins == nullptr) {
    // Without it the job would train on single answers.
    if (wish != nullptr && named == nullptr)
      refuse("--{} needs the episodes' code; pass --gym-env", wish->name);
    return;
  }
  if (plugins->values.size() != 1) refuse("--external_plugins takes one file; import the others from it");
  const std::string name = named == nullptr ? "" : named->value();
  if ((wish != nullptr || named != nullptr) && name.find(':') == kNowhere)
    job.flags.push_back({"gym-env", {plugins->value() + (name.empty() ? "" : ":" + name)}});
}

void combine_swift(Translation& job) {
  const std::string kind = job.theirs("rlhf-type") == nullptr ? "" : job.theirs("rlhf-type")->value();
  if (kind == "simpo" || kind == "orpo") job.imply("loss-type", kind);
  if (kind == "simpo") job.imply("rpo-alpha", "1");
  if (kind == "gkd" && job.is_of("distill")) {
    job.imply("beta", "0.5");
    if (job.theirs("lmbda") == nullptr)
      Flag{"lmbda", {"0.5"}}.check_is_one_of("1", entry_for({"lmbda"}, "distill")->remedy);
  }
  if (const Flag* given = job.theirs("rollout-importance-sampling-mode")) {
    const auto [level, mode] = level_and_mode_of(*given);
    job.imply("use-tis", "true");
    job.imply("tis-level", level == "sequence" ? "mean" : "token");
    job.imply("tis-mode", mode);
  }
  if (const Flag* delta = job.theirs("off-policy-sequence-mask-delta")) mask_off_policy_answers(job, *delta);
  combine_references(job);
  combine_gym(job);
}

// TRL's script has the same option, and names of its own.
std::string source_of_reward(const std::string& name, const std::string& plugin) {
  if (name.find_first_of(".:") != kNowhere) return name;
  if (!plugin.empty()) return formatted("{}:{}", plugin, name);
  if (name == "accuracy" || name == "format") return "onefold.rewards.swift:" + name;
  if (name.ends_with("_reward")) return "trl.rewards:" + name;
  refuse(
      "--reward_funcs {} is neither accuracy, format nor one of TRL's; register it in --external_plugins, or "
      "give it as FILE.py:FUNCTION",
      name);
}

bool has_swifts_names(const PastedJob& job) {
  return job.has_any(
      "tuner-type use-hf dataset-num-proc load-from-cache-file load-safetensors attn-impl "
      "dataset-shuffle adapters rlhf-type external-plugins");
}

// As against megatron sft. A job with our names for the rate or the batch has only borrowed one such as
// --max-steps.
bool is_swift_sft(const PastedJob& job) {
  const bool is_ours = job.has_any("lr global-batch-size micro-batch-size") &&
                       !job.has_any("learning-rate per-device- gradient-accumulation-steps");
  return job.is_of(kOffline) && !is_ours &&
         job.has_any(
             "learning-rate per-device- gradient-accumulation-steps lr-scheduler-type warmup-ratio "
             "warmup-steps max-steps max-grad-norm deepspeed");
}

bool is_swifts(const PastedJob& job) { return has_swifts_names(job) || is_swift_sft(job); }

std::vector<Flag> derive_of_swift(const PastedJob& job) {
  std::vector<Flag> flags;
  if (const Flag* rewards = job.find("reward-funcs")) {
    Flag& sources = flags.emplace_back("custom-rm-path");
    for (const std::string& name : rewards->values)
      sources.values.push_back(source_of_reward(name, job.text("external-plugins")));
    for (const Json& source : job.value("custom_rm_path")) {
      if (!job.is_on_saved_config) sources.values.push_back(source);
    }
  } else if (job.has_any("external-plugins") && member_or<std::string>(job.values, "gym_env", "").empty()) {
    refuse(
        "--external_plugins is read for --reward_funcs and --gym_env, and neither is given; add one, or drop "
        "it");
  }
  const Json columns = parse_json(job.text("columns", "{}"), "--columns");
  for (const auto& [column, role] : columns.items()) {
    if (role != "solution" && role != "query")
      refuse("--columns may name only the query and the solution; rename {}", column);
    flags.push_back({role == "query" ? "input-key" : "label-key", {column}});
  }
  if (const std::string system = job.text("system");
      system.ends_with(".txt") && is_swifts(job) && job.value("rules_version") > 2) {
    if (!fs::is_regular_file(system)) refuse("--system {} is no file; check the path", system);
    flags.push_back({"system", {as_valid_utf8(read_file(system))}});
  }
  return flags;
}

// Its estimators choose only the advantages, and two of them take the KL off the reward.
void add_swifts_loss(const PastedJob& job, StackDefaults& defaults) {
  const Json& estimator = job.value("advantage_estimator");
  const bool has_kl_in_reward = estimator == "rloo" || estimator == "reinforce_plus_plus";
  if (!has_kl_in_reward && !job.has_any("rlhf-type loss-type")) return;
  defaults.add({{"eps-clip-high", {to_text(job.value("eps_clip"))}},
                {"kl-loss-coef", {"0.04"}},
                {"use-tis", {"false"}},
                {"rollout-temperature", {"0.9"}}});
  if (!has_kl_in_reward) return;
  defaults.add({{"loss-type", {"grpo"}}, {"kl-in-reward", {"true"}}});
  if (estimator == "rloo") return;
  // Its REINFORCE++ divides each reward's lead over its group by the deviation of those leads.
  defaults.overrides.push_back({"advantage-estimator", {"grpo"}});
  if (job.value("scale_rewards").is_null() || job.value("scale_rewards") == "batch")
    defaults.overrides.push_back({"scale-rewards", {"advantages"}});
}

void add_swifts_trainer(const PastedJob& job, StackDefaults& defaults) {
  defaults.device_batch = 1;
  defaults.add({{"train-type", {"lora"}}});
  if (job.value("train_iters").is_null() && job.value("num_rollout").is_null())
    defaults.add({{"num-train-epochs", {"3"}}});
  if (job.is_of("sft") || job.value("rules_version") < 3) return;
  // transformers' names alone may be TRL's, whose rate is far lower.
  if (!has_swifts_names(job) && job.value("defaults_of") != "ms-swift") return;
  const bool trains_all = job.has_any("tuner-type train-type") && job.value("train_type") == "full";
  defaults.add({{"lr", {trains_all ? "1e-5" : "1e-4"}}});
  if (!job.is_of(kSampling)) return;
  defaults.add({{"lr-decay-style", {"cosine"}},
                {"lr-warmup-from-zero", {"true"}},
                {"adam-beta2", {"0.95"}},
                {"rollout-max-response-len", {"512"}},
                {"dynamic-sampling-tries", {"3"}},
                {"advantage-epsilon", {"1e-4"}}});
  if (job.is_of("distill")) defaults.add({{"n-samples-per-prompt", {"1"}}});
}

StackDefaults defaults_of_swift(const PastedJob& job) {
  // It also reads the variable. TRL and LLaMA-Factory have transformers' names too, and the other hub.
  const char* const use_hf = std::getenv("USE_HF");
  const char* const hub = use_hf != nullptr && parse_switch(use_hf) == true ? "huggingface" : "modelscope";
  const bool is_named = job.value("defaults_of") == "ms-swift";
  StackDefaults defaults{{{"hub", {has_swifts_names(job) || is_named ? hub : "none"}}}};
  if (job.is_of(kSampling)) {
    add_swifts_loss(job, defaults);
    // A whole line, and not our own with a few of its names.
    if (is_named || job.has_any("dataset") ||
        (job.has_any("per-device-train-batch-size gradient-accumulation-steps") && !job.has_own_batch()))
      add_swifts_trainer(job, defaults);
  } else if (is_named || is_swift_sft(job)) {
    add_swifts_trainer(job, defaults);
    defaults.least_batch = 16;
  } else if (!job.has_any("lr min-lr lr-decay-style lr-warmup- global-batch-size micro-batch-size "
                          "train-iters save finetune recompute- tensor-model-parallel-size "
                          "pipeline-model-parallel-size expert-model-parallel-size attention-backend")) {
    if (!job.has_any("tuner-type train-type")) {
      refuse(
          "these are ms-swift's options, whose swift sft trains LoRA and whose megatron sft all weights; "
          "pass --tuner_type lora or --tuner_type full");
    }
    defaults.add({{"num-train-epochs", {"3"}}});
  }
  return defaults;
}

}  // namespace

const Stack& swift_stack() {
  static const Stack kStack{"ms-swift",      kSwiftOptions, combine_swift,
                            derive_of_swift, is_swifts,     defaults_of_swift};
  return kStack;
}

}  // namespace onefold
