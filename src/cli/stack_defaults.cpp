#include "cli/stack_defaults.h"

#include <algorithm>

#include "cli/option.h"

namespace onefold {
namespace {

// Names that tell a stack. Onefold's own prove nothing, though most come from these stacks.
constexpr std::string_view kSlimeNames =
    "hf-checkpoint ref-load actor-num-nodes actor-num-gpus-per-node num-gpus-per-node colocate sglang- "
    "use-kl-loss reward-key balance-data use-dynamic-batch-size megatron-to-hf-mode "
    "max-actor-ckpt-to-keep qkv-format use-fault-tolerance num-data-storage-units log-passrate "
    "use-metrics-service use-clearml use-agentic-rollout use-opd opd-type";
constexpr std::string_view kSwiftNames =
    "tuner-type use-hf dataset-num-proc load-from-cache-file load-safetensors attn-impl dataset-shuffle "
    "adapters rlhf-type";
// Within ms-swift, these tell `swift sft` from `megatron sft`.
constexpr std::string_view kTransformersNames =
    "learning-rate per-device- gradient-accumulation-steps lr-scheduler-type warmup-ratio warmup-steps "
    "max-steps max-grad-norm deepspeed";
constexpr std::string_view kMegatronNames =
    "lr min-lr lr-decay-style lr-warmup- global-batch-size micro-batch-size train-iters save finetune "
    "recompute- tensor-model-parallel-size pipeline-model-parallel-size expert-model-parallel-size "
    "attention-backend";

bool has_any(const std::vector<Flag>& typed, std::string_view names) {
  return std::ranges::any_of(typed, [&](const Flag& flag) { return flag.is_one_of(names); });
}

StackDefaults of_slime(const std::vector<Flag>& typed, const Json& values) {
  StackDefaults defaults{.stack = "slime and Relax",
                         .flags = {{"eps-clip-high", {to_text(member(values, "eps_clip"))}},
                                   {"use-tis", {"false"}},
                                   {"apply-chat-template", {"false"}},
                                   {"kl-loss-type", {"k1"}},
                                   {"shuffle", {"false"}},
                                   {"n-samples-per-prompt", {"1"}},
                                   {"n-samples-per-eval-prompt", {"1"}},
                                   {"input-key", {"input"}},
                                   {"max-staleness", {"0"}},
                                   {"lr-decay-style", {"linear"}},
                                   {"weight-decay", {"0.01"}},
                                   {"adam-beta2", {"0.999"}}}};
  if (member(values, "advantage_estimator") == "cispo")
    defaults.flags.push_back({"calculate-per-token-loss", {"false"}});
  const Flag* uses_kl = last_named(typed, "use-kl-loss");
  if (uses_kl == nullptr || !uses_kl->is_on()) defaults.overrides.push_back({"kl-loss-coef", {"0"}});
  if (!values.at("custom_rm_path").empty()) defaults.overrides.push_back({"rm-type", {}});
  return defaults;
}

// Its estimators choose only the advantages, and two of them take the KL off the reward.
void add_swift_grpo(const std::vector<Flag>& typed, const Json& values, StackDefaults& defaults) {
  const Json& estimator = member(values, "advantage_estimator");
  const bool has_kl_in_reward = estimator == "rloo" || estimator == "reinforce_plus_plus";
  if (!has_kl_in_reward && !has_any(typed, "rlhf-type loss-type")) return;
  defaults.flags.insert(defaults.flags.end(), {{"eps-clip-high", {to_text(member(values, "eps_clip"))}},
                                               {"kl-loss-coef", {"0.04"}},
                                               {"use-tis", {"false"}},
                                               {"rollout-temperature", {"0.9"}}});
  if (!has_kl_in_reward) return;
  defaults.flags.insert(defaults.flags.end(), {{"loss-type", {"grpo"}}, {"kl-in-reward", {"true"}}});
  if (estimator == "rloo") return;
  // Its REINFORCE++ divides each reward's lead over its group by the deviation of those leads.
  defaults.overrides.push_back({"advantage-estimator", {"grpo"}});
  if (values.at("scale_rewards").is_null() || values["scale_rewards"] == "batch")
    defaults.overrides.push_back({"scale-rewards", {"advantages"}});
}

// It also reads the variable.
const char* hub_of_swift() {
  const char* const use_hf = std::getenv("USE_HF");
  return use_hf != nullptr && parse_switch(use_hf) == true ? "huggingface" : "modelscope";
}

}  // namespace

StackDefaults stack_defaults(bool is_sft, const std::vector<Flag>& typed, const Json& values) {
  if (has_any(typed, kSlimeNames)) return is_sft ? StackDefaults() : of_slime(typed, values);
  const bool is_swift = has_any(typed, kSwiftNames);
  // A job with our names for the rate or the batch has only borrowed a name such as --max-steps.
  const bool is_ours = has_any(typed, "lr global-batch-size micro-batch-size") &&
                       !has_any(typed, "learning-rate per-device- gradient-accumulation-steps");
  StackDefaults defaults{.stack = "ms-swift",
                         .is_swift_sft = is_sft && !is_ours && has_any(typed, kTransformersNames)};
  if (!is_swift && !defaults.is_swift_sft) return {};
  // TRL and LLaMA-Factory have transformers' names too, and the other hub.
  defaults.flags.push_back({"hub", {is_swift ? hub_of_swift() : "none"}});
  if (!is_sft) add_swift_grpo(typed, values, defaults);
  if (!is_sft || (!defaults.is_swift_sft && has_any(typed, kMegatronNames))) return defaults;

  if (values.at("train_iters").is_null()) defaults.flags.push_back({"num-train-epochs", {"3"}});
  if (defaults.is_swift_sft) {
    defaults.flags.push_back({"train-type", {"lora"}});
  } else if (!has_any(typed, "tuner-type train-type")) {
    defaults.question =
        "these are ms-swift's options, whose swift sft trains LoRA and whose megatron sft all weights; pass "
        "--tuner_type lora or --tuner_type full";
  }
  return defaults;
}

}  // namespace onefold
