#include "cli/foreign_objectives.h"

#include <algorithm>
#include <array>

#include "base/error.h"
#include "cli/option.h"

namespace onefold {
namespace {

struct Synonym {
  std::string_view commands;
  std::string_view names;
  std::string_view ours;
};

constexpr auto kSynonyms = std::to_array<Synonym>({
    {"grpo distill", "opd-teacher-load teacher-model-name-or-path", "teacher-model"},
    {"grpo distill", "offload-teacher-model", "offload-frozen-models"},
    {"grpo distill", "temperature", "rollout-temperature"},
    {"grpo distill", "num-generations", "n-samples-per-prompt"},
    {"grpo distill", "max-completion-length", "rollout-max-response-len"},
    {"grpo", "teacher-kl-coef", "opd-kl-coef"},
    {"grpo", "beta", "kl-loss-coef"},
    {"grpo", "tau-pos sapo-temperature-pos", "sapo-tau-pos"},
    {"grpo", "tau-neg sapo-temperature-neg", "sapo-tau-neg"},
    {"grpo", "rollout-importance-sampling-threshold", "tis-clip"},
    {"dpo", "cpo-alpha pref-ftx", "rpo-alpha"},
    {"dpo", "pref-beta", "beta"},
});

// Meaningless with one of `values`, and else refused.
struct OnlyValue {
  std::string_view commands;
  std::string_view name;
  std::string_view values;
  std::string_view remedy;
};

constexpr auto kOnlyValues = std::to_array<OnlyValue>({
    {"grpo", "opd-type", "megatron",
     "the teacher runs on the job's own devices, so pass it as --teacher-model"},
    {"grpo", "rlhf-type", "grpo", "run onefold dpo, rm or distill"},
    {"distill", "rlhf-type", "gkd", "run onefold dpo, rm or grpo"},
    {"rm", "rlhf-type", "rm", "run onefold dpo, distill or grpo"},
    {"dpo", "rlhf-type", "dpo simpo orpo", "run onefold rm, distill or grpo"},
    {"distill", "lmbda", "1",
     "the student samples every answer, so pass --lmbda 1, and train on given answers with sft"},
    {"distill", "seq-kd", "false", "have the teacher generate, and train on its answers with sft"},
    {"distill", "sft-alpha", "0", "train on given answers with sft"},
    {"dpo", "label-smoothing", "0", "no loss here smooths its labels"},
    {"dpo", "precompute-ref-log-probs", "true false", "give true or false"},
    {"dpo rm", "packing", "false", "pairs are never padded, so there is nothing to gain"},
});

class ObjectiveFlags {
 public:
  ObjectiveFlags(std::string_view command, std::vector<Flag> flags, std::vector<Flag>& meaningless)
      : flags_(std::move(flags)), meaningless_(meaningless) {
    const auto applies = [&](std::string_view commands) {
      return Flag{std::string(command)}.is_one_of(commands);
    };
    for (const auto& [commands, names, ours] : kSynonyms) {
      for (Flag& flag : flags_) {
        if (applies(commands) && flag.is_one_of(names)) flag.name = ours;
      }
    }
    const Flag* kind = last_named(flags_, "rlhf-type");
    if (command == "dpo") combine_preferences(kind == nullptr ? "" : kind->value());
    if (command == "distill" && kind != nullptr) {
      imply("beta", "0.5");
      imply("lmbda", "0.5");
    }
    for (const OnlyValue& rule : kOnlyValues) {
      const std::optional<Flag> flag = applies(rule.commands) ? take(rule.name) : std::nullopt;
      if (!flag) continue;
      flag->check_is_one_of(rule.values, rule.remedy);
      if (rule.name != "rlhf-type") meaningless_.push_back(*flag);
    }
    if (command != "grpo") return;
    combine_clipping();
    combine_corrections();
    combine_teacher();
  }

  std::vector<Flag> result() && { return std::move(flags_); }

 private:
  std::optional<Flag> take(std::string_view name) {
    const Flag* found = last_named(flags_, name);
    if (found == nullptr) return std::nullopt;
    Flag flag = *found;
    std::erase_if(flags_, [&](const Flag& other) { return other.name == name; });
    return flag;
  }

  void imply(const std::string& name, const std::string& value) {
    if (last_named(flags_, name) == nullptr) flags_.push_back({name, {value}});
  }

  // In ms-swift and TRL the clip is symmetric by default. Their CISPO has no floor, and epsilon_high is its
  // cap.
  void combine_clipping() {
    const std::optional<Flag> low = take("epsilon");
    const std::optional<Flag> high = take("epsilon-high");
    const Flag* type = last_named(flags_, "loss-type");
    if (type == nullptr || type->value() != "cispo") {
      if (low) imply("eps-clip", low->value());
      if (low || high) imply("eps-clip-high", (high ? *high : *low).value());
      return;
    }
    if (last_named(flags_, "eps-clip-high") != nullptr) return;
    const double cap = high ? high->number().value_or(0) : 0;
    if (cap < 1)
      refuse(
          "with --loss_type cispo, --epsilon_high is the largest weight of a token; give one of 1 or more, "
          "such as 5");
    imply("eps-clip", "1");
    imply("eps-clip-high", formatted("{}", cap - 1));
  }

  void combine_corrections() {
    if (const auto mode = take("rollout-importance-sampling-mode")) {
      mode->check_is_one_of("token_truncate token_mask sequence_truncate sequence_mask",
                            "use token_truncate, token_mask, sequence_truncate or sequence_mask");
      const std::vector<std::string> parts = split_words(replaced(lowercased(mode->value()), "_", " "));
      imply("use-tis", "true");
      imply("tis-level", parts[0] == "sequence" ? "mean" : "token");
      imply("tis-mode", parts[1]);
    }
    if (const auto function = take("custom-tis-function-path")) {
      if (!function->value().ends_with(".icepop_function"))
        refuse(
            "--custom-tis-function-path runs only slime's own icepop_function; use --tis-mode and "
            "--tis-level");
      imply("tis-mode", "mask");
    }
    for (const char* name : {"off-policy-sequence-mask-delta", "off-policy-mask-threshold"}) {
      const auto delta = take(name);
      if (!delta) continue;
      imply("use-opsm", "true");
      imply("opsm-delta", delta->value());
      imply("opsm-against", "sampler");
    }
  }

  void combine_teacher() {
    const auto uses = take("use-opd");
    if (uses && uses->is_on() != (last_named(flags_, "teacher-model") != nullptr))
      refuse(
          "--use-opd and --opd-teacher-load go together; give both, with a Hugging Face model as the "
          "teacher, or neither");
  }

  void combine_preferences(const std::string& kind) {
    if (kind == "simpo" || kind == "orpo") imply("loss-type", kind);
    if (kind == "simpo") imply("rpo-alpha", "1");
    // LLaMA-Factory's name, and its defaults.
    if (const auto loss = take("pref-loss")) {
      imply("loss-type", loss->value());
      imply("beta", "0.1");
      imply("simpo-gamma", "0.5");
    }
    using Names = std::pair<const char*, std::string_view>;
    for (const auto& [name, start] :
         {Names{"ref-model", "model"}, Names{"ref-adapters", "adapter adapters"}}) {
      const auto reference = take(name);
      if (!reference) continue;
      if (std::ranges::none_of(flags_, [&, start = start](const Flag& flag) {
            return flag.is_one_of(start) && flag.values == reference->values;
          })) {
        refuse(
            "--{} {} is not where training starts, and the reference is always that; start from it, or leave "
            "it out",
            name, reference->value());
      }
      meaningless_.push_back(*reference);
    }
  }

  std::vector<Flag> flags_;
  std::vector<Flag>& meaningless_;
};

}  // namespace

std::vector<Flag> translate_objectives(std::string_view command, std::vector<Flag> flags,
                                       std::vector<Flag>& meaningless) {
  return ObjectiveFlags(command, std::move(flags), meaningless).result();
}

}  // namespace onefold
