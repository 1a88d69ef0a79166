#include "cli/foreign_options.h"

#include <algorithm>

#include "base/error.h"
#include "base/log.h"
#include "base/numbers.h"
#include "cli/foreign_objectives.h"

namespace onefold {
namespace {

enum class Rule : uint8_t {
  kRenamed,      // to `detail`
  kMeans,        // a switch for `detail`, an option and its value, unless that option is given too
  kMeaningless,  // another stack's plumbing, or what Onefold always does
  kOnly,         // meaningless with one of the values in `detail`, and else refused
  kShape,        // meaningless if it agrees with the config's key `detail`
  kCombined,     // with others, in Translation
};

struct Entry {
  Rule rule;
  std::string_view names;  // one that ends in - is a prefix
  std::string_view detail;
  std::string_view remedy;
};

constexpr auto kTable = std::to_array<Entry>({
    {Rule::kRenamed, "hf-checkpoint", "model"},
    {Rule::kRenamed, "save", "output-dir"},
    {Rule::kRenamed, "save-steps", "save-interval"},
    {Rule::kRenamed, "eval-steps", "eval-interval"},
    {Rule::kRenamed, "save-total-limit max-actor-ckpt-to-keep", "max-ckpt-to-keep"},
    {Rule::kRenamed, "tuner-type", "train-type"},
    {Rule::kRenamed, "max-epochs", "num-train-epochs"},
    {Rule::kRenamed, "learning-rate", "lr"},
    {Rule::kRenamed, "warmup-ratio", "lr-warmup-fraction"},
    {Rule::kRenamed, "torch-dtype", "dtype"},
    {Rule::kRenamed, "per-device-train-batch-size", "micro-batch-size"},
    {Rule::kRenamed, "max-grad-norm", "clip-grad"},
    {Rule::kRenamed, "adam-epsilon", "adam-eps"},
    {Rule::kRenamed, "save-only-model", "no-save-optim"},
    {Rule::kRenamed, "train-dataloader-shuffle", "shuffle"},
    {Rule::kRenamed, "adapters", "adapter"},
    {Rule::kRenamed, "router-aux-loss-coef", "moe-aux-loss-coeff"},

    {Rule::kMeans, "use-health-check", "max-restarts 3"},
    {Rule::kMeans, "use-tensorboard", "report-to tensorboard"},
    {Rule::kMeans, "bf16", "dtype bfloat16"},

    // Loading and saving.
    {Rule::kMeaningless,
     "load-safetensors save-safetensors megatron-to-hf-mode no-save-rng load-from-cache-file num-workers "
     "dataset-num-proc dataloader-num-workers dataloader-pin-memory dataloader-persistent-workers "
     "lazy-tokenize save-strategy eval-strategy"},
    // Kernels, which are chosen by the device and probed.
    {Rule::kMeaningless,
     "attention-backend use-flash-attn qkv-format cross-entropy-loss-fusion no-gradient-accumulation-fusion "
     "no-masked-softmax-fusion no-rope-fusion attention-softmax-in-fp32 transformer-impl moe-grouped-gemm "
     "moe-permute-fusion moe-shared-expert-overlap moe-token-dispatcher-type moe-router-dtype attn-impl "
     "use-liger-kernel padding-free"},
    // Memory and batching.
    {Rule::kMeaningless,
     "recompute-method recompute-num-layers use-distributed-optimizer use-precision-aware-optimizer "
     "overlap-cpu-optimizer-d2h-h2d overlap-grad-reduce overlap-param-gather "
     "accumulate-allreduce-grads-in-fp32 balance-data use-dynamic-batch-size per-device-eval-batch-size "
     "gradient-checkpointing gradient-checkpointing-kwargs ddp-timeout ddp-find-unused-parameters"},
    // Servers, queues and logs.
    {Rule::kMeaningless,
     "sglang- vllm- num-data-storage-units use-fault-tolerance log-passrate log-interval logging-steps "
     "use-clearml use-metrics-service tb-project-name tb-experiment-name tensorboard-dir"},
    // Episodes, which the option that names their code turns on.
    {Rule::kMeaningless, "use-agentic-rollout use-gym-env"},
    // What follows from the model's family.
    {Rule::kMeaningless,
     "spec swiglu group-query-attention qk-layernorm disable-bias-linear add-qkv-bias normalization "
     "use-rotary-position-embeddings position-embedding-type rotary-percent apply-layernorm-1p "
     "untie-embeddings-and-output-weights attention-output-gate use-gated-attention vocab-size "
     "make-vocab-size-divisible-by max-position-embeddings moe-layer-freq moe-router-score-function "
     "moe-shared-expert-gate multi-latent-attention moe-router-enable-expert-bias moe-router-pre-softmax"},
    // Context parallelism is always by heads, which gives the same result.
    {Rule::kMeaningless, "cp-comm-type context-parallel-algo ulysses-degree-in-cp"},

    {Rule::kRenamed, "sequence-parallel-size ulysses-sequence-parallel-size", "context-parallel-size"},

    {Rule::kShape, "num-layers", "num_hidden_layers"},
    {Rule::kShape, "hidden-size", "hidden_size"},
    {Rule::kShape, "ffn-hidden-size", "intermediate_size"},
    {Rule::kShape, "num-attention-heads", "num_attention_heads"},
    {Rule::kShape, "num-query-groups", "num_key_value_heads"},
    {Rule::kShape, "kv-channels", "head_dim"},
    {Rule::kShape, "norm-epsilon", "rms_norm_eps"},
    {Rule::kShape, "rotary-base", "rope_theta"},
    {Rule::kShape, "q-lora-rank", "q_lora_rank"},
    {Rule::kShape, "kv-lora-rank", "kv_lora_rank"},
    {Rule::kShape, "qk-head-dim", "qk_nope_head_dim"},
    {Rule::kShape, "qk-pos-emb-head-dim", "qk_rope_head_dim"},
    {Rule::kShape, "v-head-dim", "v_head_dim"},
    {Rule::kShape, "moe-router-num-groups", "n_group"},
    {Rule::kShape, "moe-router-group-topk", "topk_group"},
    {Rule::kShape, "moe-router-topk-scaling-factor", "routed_scaling_factor"},
    {Rule::kShape, "num-experts", "num_experts"},
    {Rule::kShape, "moe-router-topk", "num_experts_per_tok"},
    {Rule::kShape, "moe-ffn-hidden-size", "moe_intermediate_size"},
    {Rule::kShape, "moe-shared-expert-intermediate-size", "shared_expert_intermediate_size"},

    {Rule::kOnly, "optimizer", "adam adamw", "the optimizer is AdamW"},
    {Rule::kOnly, "optim", "adamw_torch adamw_torch_fused", "the optimizer is AdamW"},
    {Rule::kOnly, "deepspeed", "zero0 zero1 zero2 zero3 zero2_offload zero3_offload",
     "a DeepSpeed file may set anything, so give its settings as options"},
    {Rule::kOnly, "truncation-strategy", "delete", "a row that is too long is dropped, never cut"},
    {Rule::kOnly, "dataset-shuffle", "true", "#N is a random sample, and @[:N] the first rows"},
    {Rule::kOnly, "dataloader-drop-last streaming", "false", "every row is trained"},
    {Rule::kOnly, "finetune", "true", "a run starts at step 1, and --resume continues one"},
    {Rule::kOnly, "attention-dropout hidden-dropout", "0", "only LoRA has dropout, with --lora-dropout"},
    {Rule::kOnly, "moe-router-bias-update-rate", "0", "a router's bias is never trained"},
    {Rule::kOnly, "expert-tensor-parallel-size", "1",
     "an expert is never divided, so use --expert-model-parallel-size"},
    {Rule::kOnly, "moe-router-load-balancing-type", "none aux_loss",
     "the only balancing is --moe-aux-loss-coeff"},
    {Rule::kOnly, "reward-key", "score", "a reward is one number, so choose it with --rm-type"},
    {Rule::kOnly, "loss-scale", "default",
     R"(every assistant turn is trained, but for one with "loss": false)"},
    {Rule::kOnly, "multi-turn-scheduler", "gym_scheduler",
     "only sampled tokens are trained, so write the scheduler as a --gym-env, or use --tools"},
    {Rule::kOnly, "completion-length-limit-scope", "total", "limit a turn with --rollout-max-turn-len"},
    {Rule::kOnly, "custom-generate-function-path", "none",
     "such a function calls its own stack's server, so use --tools, --gym-env or --agent-command"},
    {Rule::kOnly, "fp16", "false", "use --dtype bfloat16"},

    {Rule::kCombined,
     "load ref-load use-hf colocate actor-num-nodes actor-num-gpus-per-node num-gpus-per-node use-kl-loss "
     "max-steps warmup-steps lr-scheduler-type gradient-accumulation-steps external-plugins"},
});

const Entry* entry_for(const Flag& flag) {
  const auto* const found =
      std::ranges::find_if(kTable, [&](const Entry& entry) { return flag.is_one_of(entry.names); });
  return found == kTable.end() ? nullptr : found;
}

std::optional<int64_t> count_in(const Flag* flag, int64_t most = 4096) {
  if (flag == nullptr) return std::nullopt;
  const double count = flag->number().value_or(0);
  if (count < 1 || count > static_cast<double>(most) || count != std::floor(count))
    refuse("--{} {} is not allowed; give a whole number from 1 to {}", flag->name, flag->value(), most);
  return static_cast<int64_t>(count);
}

bool holds_a_megatron_checkpoint(const fs::path& folder) {
  return std::ranges::any_of(
      std::array{"latest_checkpointed_iteration.txt", "release", "common.pt", ".metadata", "mp_rank_00"},
      [&](const char* name) {
        std::error_code ignored;
        return fs::exists(folder / name, ignored);
      });
}

[[noreturn]] void refuse_megatron_checkpoint(const Flag& flag) {
  refuse(
      "--{0} {1} would start from a Megatron checkpoint, which Onefold does not read; convert it, as with "
      "slime's tools/convert_torch_dist_to_hf.py, and pass the result as --model, or drop --{0} if it is "
      "only a conversion of --model",
      flag.name, flag.value());
}

// One list of flags on its way to our own.
class Translation {
 public:
  Translation(const std::vector<Flag>& flags, std::vector<Flag>& meaningless) : meaningless_(meaningless) {
    for (const Flag& flag : flags) add(flag);
    combine_folders();
    combine_schedule();
    combine_devices();
    combine_gym();
    require_for("use-agentic-rollout", "agent-command");
    require_for("use-gym-env", "gym-env");
    require_for("multi-turn-scheduler", "gym-env");
    if (const Flag* use_hf = theirs("use-hf")) imply("hub", use_hf->is_on() ? "huggingface" : "modelscope");
    const Flag* balancing = last_named(meaningless_, "moe-router-load-balancing-type");
    if (balancing != nullptr && balancing->value() == "none") ours_.push_back({"moe-aux-loss-coeff", {"0"}});
    for (const Flag& flag : implied_) {
      if (last_named(ours_, flag.name) == nullptr) ours_.push_back(flag);
    }
  }

  std::vector<Flag> result() && { return std::move(ours_); }

 private:
  const Flag* theirs(std::string_view name) const { return last_named(combined_, name); }
  void imply(std::string name, std::string value) {
    implied_.push_back({std::move(name), {std::move(value)}});
  }

  bool is_same_path(const Flag& flag, std::string_view as_ours) const {
    const Flag* other = last_named(ours_, as_ours);
    const auto normal = [](const Flag& path) { return (fs::absolute(path.value()) / "").lexically_normal(); };
    return other != nullptr && !flag.value().empty() && !other->value().empty() &&
           normal(flag) == normal(*other);
  }

  void add(const Flag& flag) {
    const Entry* entry = entry_for(flag);
    if (entry == nullptr || entry->rule == Rule::kRenamed) {
      ours_.push_back({entry == nullptr ? flag.name : std::string(entry->detail), flag.values});
    } else if (entry->rule == Rule::kMeans) {
      if (flag.is_on()) imply(split_words(entry->detail)[0], split_words(entry->detail)[1]);
    } else if (entry->rule == Rule::kCombined) {
      combined_.push_back(flag);
    } else {
      if (entry->rule == Rule::kOnly) flag.check_is_one_of(entry->detail, entry->remedy);
      meaningless_.push_back(flag);
    }
  }

  // slime starts from the weights in either, whatever --hf-checkpoint is.
  void combine_folders() {
    for (const char* name : {"load", "ref-load"}) {
      const Flag* flag = theirs(name);
      if (flag == nullptr) continue;
      const bool is_the_model = is_same_path(*flag, "model");
      if (!is_the_model && holds_a_megatron_checkpoint(flag->value())) refuse_megatron_checkpoint(*flag);
      if (std::error_code ignored;
          !is_the_model && fs::exists(fs::path(flag->value()) / "config.json", ignored)) {
        refuse(
            "--{} {} is another model than --model, which is both the start and the reference; pass it as "
            "--model, or leave it out",
            name, flag->value());
      }
      if (flag->name == "load" && is_same_path(*flag, "output-dir")) {
        imply("resume", "true");
      } else if (flag->name == "load" && !is_the_model) {
        refuse_megatron_checkpoint(*flag);
      } else {
        meaningless_.push_back(*flag);
      }
    }
  }

  // In transformers a step count of -1 or 0 is none, and only constant_with_warmup warms a constant rate up.
  void combine_schedule() {
    using Names = std::pair<const char*, const char*>;
    for (const auto& [name, own] :
         {Names{"max-steps", "train-iters"}, Names{"warmup-steps", "lr-warmup-iters"}}) {
      const Flag* steps = theirs(name);
      if (steps != nullptr && steps->number().value_or(1) > 0) ours_.push_back({own, steps->values});
    }
    const Flag* scheduler = theirs("lr-scheduler-type");
    if (scheduler == nullptr) return;
    ours_.push_back({"lr-decay-style", {replaced(scheduler->value(), "_with_warmup", "")}});
    if (scheduler->value() == "constant") ours_.push_back({"lr-warmup-iters", {"0"}});
  }

  // Without --colocate, slime samples on devices of its own, and waits for each round.
  void combine_devices() {
    const bool colocates = theirs("colocate") != nullptr && theirs("colocate")->is_on();
    const Flag* fully_async = last_named(ours_, "fully-async");
    const bool is_async = fully_async != nullptr && fully_async->is_on();
    if (colocates && is_async) refuse("--colocate and --fully-async contradict each other; drop one");
    if (colocates) imply("fully-async", "false");

    const auto actor_hosts = count_in(theirs("actor-num-nodes"));
    const auto actor_devices = count_in(theirs("actor-num-gpus-per-node"));
    auto per_host = count_in(theirs("num-gpus-per-node"));
    if (actor_hosts && !actor_devices) refuse("--actor-num-nodes needs --actor-num-gpus-per-node; add it");
    if (actor_devices) {
      if (last_named(ours_, "resource") != nullptr)
        refuse("--resource and --actor-num-gpus-per-node are alternatives; drop one");
      const int64_t samplers = colocates ? 0 : count_in(last_named(ours_, "rollout-num-gpus")).value_or(0);
      ours_.push_back(
          {"resource",
           {to_text({{"actor", {actor_hosts.value_or(1), *actor_devices}}, {"rollout", {1, samplers}}})}});
      if (samplers > 0 && fully_async == nullptr) {
        imply("fully-async", "true");
        imply("max-staleness", "0");
      }
      if (!per_host && actor_hosts > 1) per_host = actor_devices;
    }
    if (per_host)
      imply(last_named(ours_, "resource") != nullptr ? "devices-per-node" : "nproc-per-node",
            std::to_string(*per_host));
    if (const Flag* samplers = last_named(ours_, "rollout-num-gpus"); samplers != nullptr && colocates) {
      meaningless_.push_back(*samplers);
      std::erase_if(ours_, [](const Flag& flag) { return flag.name == "rollout-num-gpus"; });
    }
  }

  // Without it the job would train on single answers.
  void require_for(std::string_view their_switch, std::string_view needed) const {
    const Flag* flag = last_named(meaningless_, their_switch);
    if (flag != nullptr && parse_switch(flag->value()) != false && last_named(ours_, needed) == nullptr)
      refuse("--{} needs the episodes' code; pass --{}", their_switch, needed);
  }

  // ms-swift names an environment that a plugin has registered, or leaves that to each row.
  void combine_gym() {
    const Flag* plugins = theirs("external-plugins");
    if (plugins == nullptr) return;
    const Flag* named = last_named(ours_, "gym-env");
    if (plugins->values.size() != 1 ||
        (named == nullptr && last_named(meaningless_, "multi-turn-scheduler") == nullptr &&
         last_named(meaningless_, "use-gym-env") == nullptr)) {
      refuse(
          "--external_plugins is read only as the one file of a gym environment; name a reward with "
          "--custom-rm-path FILE.py:NAME");
    }
    const std::string name = named == nullptr ? "" : named->value();
    if (name.find(':') == kNowhere)
      ours_.push_back({"gym-env", {plugins->value() + (name.empty() ? "" : ":" + name)}});
  }

  std::vector<Flag> ours_;
  std::vector<Flag> implied_;
  std::vector<Flag> combined_;
  std::vector<Flag>& meaningless_;
};

}  // namespace

std::vector<std::string> ForeignOptions::names() {
  std::vector<std::string> all;
  for (const Entry& entry : kTable) {
    std::ranges::copy_if(split_words(entry.names), std::back_inserter(all),
                         [](const std::string& name) { return !name.ends_with('-'); });
  }
  return all;
}

std::vector<Flag> ForeignOptions::translate(std::string_view command, const std::vector<Flag>& flags) {
  typed_.insert(typed_.end(), flags.begin(), flags.end());
  return Translation(translate_objectives(command, flags, meaningless_), meaningless_).result();
}

std::optional<int64_t> ForeignOptions::batch_size(int64_t replicas, bool is_swift_sft) const {
  constexpr int64_t kUsualBatch = 16;
  constexpr int64_t kMostSamples = 1'000'000;
  const auto per_device = count_in(last_named(typed_, "per-device-train-batch-size"), kMostSamples);
  const auto passes = count_in(last_named(typed_, "gradient-accumulation-steps"), kMostSamples);
  const bool has_batch = last_named(typed_, "global-batch-size") != nullptr;
  if (!passes && (has_batch || (!per_device && !is_swift_sft))) return std::nullopt;
  const int64_t pass =
      replicas *
      per_device.value_or(count_in(last_named(typed_, "micro-batch-size"), kMostSamples).value_or(1));
  return pass * passes.value_or(ceil_div(kUsualBatch, pass));
}

void ForeignOptions::note_meaningless() const {
  std::vector<std::string> spelled;
  for (const Flag& flag : meaningless_) {
    if (std::ranges::count(spelled, "--" + flag.name) == 0) spelled.push_back("--" + flag.name);
  }
  if (!spelled.empty()) note("these options have no meaning here, and are ignored: {}", joined(spelled, " "));
}

void ForeignOptions::check_against(const Json& model_config) const {
  const Json& config = model_config.contains("text_config") ? model_config["text_config"] : model_config;
  for (const Flag& flag : meaningless_) {
    const Entry* entry = entry_for(flag);
    if (entry == nullptr || entry->rule != Rule::kShape) continue;
    const std::string key(entry->detail);
    const Json& stated = member(config.contains(key) ? config : member(config, "rope_parameters"), key);
    if (stated.is_number() && flag.number() != stated.get<double>()) {
      refuse(
          R"(--{} is {}, but the model's config.json has "{}": {}; leave the option out, or check --model)",
          flag.name, flag.value(), key, to_text(stated));
    }
  }
}

}  // namespace onefold
