#include <array>

#include "base/error.h"
#include "cli/translation.h"

namespace onefold {
namespace {

// Its configs and its scripts' arguments. ms-swift's trainers descend from them, and have many of these
// names.
constexpr auto kTrlOptions = std::to_array<Entry>({
    renamed("model-name-or-path", "model"),
    means("use-peft", "train-type lora"),
    renamed("lora-r", "lora-rank"),
    renamed("eos-token", "eos-token"),  // so that None leaves it out
    renamed("lora-target-modules", "target-modules"),
    ignored(
        "trust-remote-code lora-task-type bnb-4bit- use-bnb-nested-quant ignore-bias-buffers "
        "dataset-num-proc padding-free pad-to-multiple-of pad-token activation-offloading disable-dropout"),
    only("model-revision", "main", "download that revision, and pass its folder"),
    only("model-init-kwargs dataset-kwargs", "{}", "give its settings as options"),
    only("chat-template-path", "", "put the template into the model's folder, as chat_template.jinja"),
    only("load-in-4bit load-in-8bit use-dora use-rslora", "false",
         "only plain LoRA on unquantised weights is trained"),
    only("lora-modules-to-save lora-target-parameters", "", "use --target-modules, or train all weights"),
    only("dataset-streaming streaming", "false", "every row is read before step 1"),
    only("sync-ref-model", "false", "the reference is always the starting model"),
    ignored("ref-model-mixup-alpha ref-model-sync-steps"),
    combined("dataset-name dataset-config dataset-train-split dataset-test-split"),

    // SFTConfig.
    renamed("max-length max-seq-length", "max-length").in(kOffline),
    ignored("eval-packing shuffle-dataset").in(kOffline),
    only("dataset-text-field", "text", R"(rename the column to "text")").in("sft"),
    only("truncation-mode", "keep_start", "--truncate keeps a row's start").in(kOffline),
    only("packing-strategy", "bfd", "rows are packed whole, by best fit").in("sft"),
    only("loss-type", "nll chunked_nll", "the loss is the cross-entropy").in("sft"),
    combined("assistant-only-loss completion-only-loss").in("sft"),

    // DPOConfig.
    ignored("precompute-ref-log-probs precompute-ref-batch-size f-alpha-divergence-coef discopop-tau")
        .in("dpo"),
    only("label-smoothing", "0", "no loss here smooths its labels").in("dpo"),
    only("f-divergence-type", "reverse_kl", "use one --loss-type, and --rpo-alpha").in("dpo"),
    only("loss-weights ld-alpha use-weighting", "1 false", "use one --loss-type, and --rpo-alpha").in("dpo"),
    only("packing", "false", "pairs are never padded, so there is nothing to gain").in("dpo rm"),

    // GRPOConfig.
    renamed("num-generations", "n-samples-per-prompt").in(kSampling),
    renamed("num-generations-eval", "n-samples-per-eval-prompt").in(kSampling),
    renamed("max-prompt-length", "rollout-max-prompt-len").in(kSampling),
    renamed("max-completion-length", "rollout-max-response-len").in(kSampling),
    renamed("temperature", "rollout-temperature").in(kSampling),
    renamed("top-p", "rollout-top-p").in(kSampling),
    renamed("top-k", "rollout-top-k").in(kSampling),
    renamed("num-iterations", "ppo-epochs").in(kSampling),
    renamed("shuffle-dataset", "shuffle").in(kSampling),
    renamed("chat-template-kwargs", "apply-chat-template-kwargs"),
    renamed("mask-truncated-completions", "mask-truncated").in(kSampling),
    renamed("teacher-model-name-or-path", "teacher-model").in(kSampling),
    renamed("reward-model-name-or-path", "reward-model").in(kSampling),
    renamed("beta", "kl-loss-coef").in("grpo"),
    renamed("delta", "eps-clip-c").in("grpo"),
    renamed("scale-rewards", "scale-rewards").with_values("true=group false=none").in("grpo"),
    renamed("use-bias-correction-kl", "use-unbiased-kl").in("grpo"),
    renamed("sapo-temperature-pos", "sapo-tau-pos").in("grpo"),
    renamed("sapo-temperature-neg", "sapo-tau-neg").in("grpo"),
    renamed("vllm-importance-sampling-clip-max vllm-importance-sampling-cap", "tis-clip").in("grpo"),
    renamed("vllm-importance-sampling-clip-min", "tis-clip-low").in("grpo"),
    combined("vllm-importance-sampling-correction vllm-importance-sampling-mode epsilon epsilon-high "
             "off-policy-mask-threshold")
        .in("grpo"),
    combined("generation-batch-size steps-per-generation generation-kwargs reward-funcs").in(kSampling),
    only("vllm-structured-outputs-regex min-p", "0", "sampling has a temperature, top-p and top-k"),
    only("repetition-penalty", "1", "sampling has a temperature, top-p and top-k").in(kSampling),
    only("top-entropy-quantile", "1", "every sampled token is trained").in("grpo"),
    only("multi-objective-aggregation", "sum_then_normalize", "rewards are summed by --reward-weights")
        .in("grpo"),
    only("use-adaptive-entropy", "false", "use a fixed --entropy-coef").in("grpo"),
    only("max-tool-calling-iterations", "", "use --max-turns, which counts the last answer too").in("grpo"),
    ignored("vllm-"),
    ignored("use-vllm use-transformers- transformers-continuous-batching-config cache-implementation "
            "ds3-gather-for-generation cast-lm-head-to-fp32 log-completions log-completions-hub-repo "
            "log-multimodal log-unique-prompts num-completions-to-print vespo- entropy-coef- entropy-target")
        .in(kSampling),
});

void combine_trl(Translation& job) {
  if (const Flag* delta = job.theirs("off-policy-mask-threshold")) mask_off_policy_answers(job, *delta);
}

// The clip is symmetric by default. CISPO has no floor, and epsilon_high is its cap.
void add_trls_clip(const PastedJob& job, std::vector<Flag>& flags) {
  const auto imply = [&](const char* name, const std::string& value) {
    if (!job.has_any(name)) flags.push_back({name, {value}});
  };
  if (job.text("loss-type") != "cispo" &&
      (job.value("loss_type") != "cispo" || !job.has_any("epsilon-high"))) {
    if (job.has_any("epsilon")) imply("eps-clip", job.text("epsilon"));
    if (job.has_any("epsilon epsilon-high"))
      imply("eps-clip-high", job.text("epsilon-high", job.text("epsilon")));
    return;
  }
  if (job.has_any("eps-clip-high")) return;
  const double cap = job.number("epsilon-high", 0);
  if (cap < 1)
    refuse(
        "with --loss_type cispo, --epsilon_high is the largest weight of a token; give one of 1 or more, "
        "such as 5");
  imply("eps-clip", "1");
  imply("eps-clip-high", formatted("{}", cap - 1));
}

// A folder's files are told apart by their names.
std::string split_of_trl(const PastedJob& job, const char* option, const char* usual) {
  const std::string name = job.text("dataset-name");
  const std::string subset = job.text("dataset-config");
  const std::string split = job.text(option, usual);
  if (!fs::exists(name))
    return subset.empty() && split == "train" ? name : formatted("{}:{}:{}", name, subset, split);
  if (split != usual || (split == "test" && !fs::is_directory(name)))
    refuse("the split {} of {} cannot be told; name its file with --dataset, --val-dataset or their like",
           split, name);
  return subset.empty() ? name : (fs::path(name) / subset).string();
}

std::vector<Flag> derive_of_trl(const PastedJob& job) {
  std::vector<Flag> flags;
  const bool samples = job.is_of(kSampling);
  if (job.has_any("dataset-name")) {
    if (!job.has_any("dataset prompt-data"))
      flags.push_back(
          {samples ? "prompt-data" : "dataset", {split_of_trl(job, "dataset-train-split", "train")}});
    // YAML reads "no" as false.
    if (!Flag{job.text("eval-strategy", "no")}.is_one_of("no false") &&
        !job.has_any("val-dataset eval-prompt-data")) {
      const std::string held_out = split_of_trl(job, "dataset-test-split", "test");
      flags.push_back(samples ? Flag{"eval-prompt-data", {"test", held_out}}
                              : Flag{"val-dataset", {held_out}});
    }
  }
  if (job.is_of("grpo")) add_trls_clip(job, flags);
  if (const Flag* size = job.find("per-device-train-batch-size");
      size != nullptr && samples && job.has_own_batch())
    flags.push_back({"micro-batch-size", size->values});
  if (job.is_on("assistant-only-loss")) {
    flags.push_back({"trained-tokens", {"assistant"}});
  } else if (job.has_any("completion-only-loss")) {
    flags.push_back({"trained-tokens", {job.is_on("completion-only-loss") ? "completion" : "all"}});
  }
  const Json settings = parse_json(job.text("generation-kwargs", "{}"), "--generation_kwargs");
  for (const auto& [key, value] : settings.items()) {
    if (key != "stop" && key != "stop_strings")
      refuse("--generation_kwargs may have only stop or stop_strings; drop {}", key);
    for (const Json& text : value) flags.push_back({"rollout-stop", {to_plain_text(text)}});
  }
  return flags;
}

bool is_trls(const PastedJob& job) {
  if (job.has_any(
          "model-name-or-path dataset-name use-peft lora-r lora-target-modules max-seq-length "
          "assistant-only-loss completion-only-loss dataset-text-field packing-strategy truncation-mode "
          "shuffle-dataset mask-truncated-completions use-bias-correction-kl max-prompt-length"))
    return !job.has_any("rlhf-type tuner-type");
  // The other names are ms-swift's too. A job with our names for the batch has only borrowed some.
  if (!job.is_of("grpo") || swift_stack().recognises(job) || job.has_own_batch()) return false;
  if (job.has_any("per-device-train-batch-size gradient-accumulation-steps generation-batch-size "
                  "steps-per-generation"))
    return true;
  return job.value("rules_version") > 2 && job.has_any("num-generations max-completion-length") &&
         !job.has_any("lr rollout- n-samples-per-prompt num-rollout");
}

void add_trls_grpo(const PastedJob& job, StackDefaults& defaults) {
  defaults.add({{"rollout-max-response-len", {"512"}},
                {"loss-type", {"dapo"}},
                {"eps-clip-high", {to_text(job.value("eps_clip"))}},
                {"advantage-epsilon", {"1e-4"}},
                {"kl-loss-type", {"k3"}},
                {"use-unbiased-kl", {"true"}}});
  if (!job.is_on("use-vllm") || !job.is_on("vllm-importance-sampling-correction", /*otherwise=*/true)) {
    defaults.add({{"use-tis", {"false"}}});
    return;
  }
  const auto [level, mode] = level_and_mode_of(
      {"vllm-importance-sampling-mode", {job.text("vllm-importance-sampling-mode", "sequence_mask")}});
  defaults.add({{"tis-level", {level}}, {"tis-mode", {mode}}, {"tis-clip", {"3"}}});
}

StackDefaults defaults_of_trl(const PastedJob& job) {
  const std::map<std::string, std::string> rates{{"sft", "2e-5"}, {"rm", "1e-4"}};
  StackDefaults defaults{.flags = {{"lr", {rates.contains(job.command) ? rates.at(job.command) : "1e-6"}},
                                   {"lr-decay-style", {"linear"}},
                                   {"lr-warmup-from-zero", {"true"}},
                                   {"weight-decay", {"0"}},
                                   {"plain-text-prompts", {"true"}},
                                   {"adam-beta2", {"0.999"}}},
                         .device_batch = 8};
  if (!job.has_any("max-steps train-iters num-rollout") || job.number("max-steps", 1) < 1)
    defaults.add({{"num-train-epochs", {"3"}}});
  if (job.value("train_type") == "lora" && !job.has_any("adapter"))
    defaults.add({{"lora-rank", {"16"}}, {"target-modules", {"q_proj", "v_proj"}}});
  // With None there is no limit, and so no row is cut.
  const Flag* limit = last_named(job.typed, "max-length");
  if (job.is_of("sft rm") && limit == nullptr) defaults.add({{"max-length", {"1024"}}});
  if (job.is_of("sft")) defaults.add({{"trained-tokens", {"completion"}}});
  if (job.is_of("sft") && (limit == nullptr || !is_none(*limit))) defaults.add({{"truncate", {"true"}}});
  if (job.is_of("grpo")) add_trls_grpo(job, defaults);
  return defaults;
}

}  // namespace

const Stack& trl_stack() {
  static const Stack kStack{"TRL", kTrlOptions, combine_trl, derive_of_trl, is_trls, defaults_of_trl};
  return kStack;
}

}  // namespace onefold
