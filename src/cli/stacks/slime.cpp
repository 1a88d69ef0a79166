#include <algorithm>
#include <array>

#include "base/error.h"
#include "cli/translation.h"

namespace onefold {
namespace {

// With Relax's, which began as slime.
constexpr auto kSlimeOptions = std::to_array<Entry>({
    renamed("hf-checkpoint", "model"),
    renamed("max-actor-ckpt-to-keep", "max-ckpt-to-keep"),
    renamed("opd-teacher-load", "teacher-model").in(kSampling),
    means("use-health-check", "max-restarts 3"),
    means("use-tensorboard", "report-to tensorboard"),

    ignored("megatron-to-hf-mode qkv-format balance-data use-dynamic-batch-size"),
    // Servers, queues and logs.
    ignored("sglang- num-data-storage-units use-fault-tolerance log-passrate use-clearml use-metrics-service "
            "tb-project-name tb-experiment-name"),
    // The option that names the episodes' code turns them on.
    ignored("use-agentic-rollout"),

    only("reward-key", "score", "a reward is one number, so choose it with --rm-type"),
    only("custom-generate-function-path", "none",
         "such a function calls its own stack's server, so use --tools, --gym-env or --agent-command"),
    only("opd-type", "megatron", "the teacher runs on the job's own devices, so pass it as --teacher-model")
        .in("grpo"),

    combined("load ref-load colocate actor-num-nodes actor-num-gpus-per-node num-gpus-per-node use-kl-loss"),
    combined("use-opd custom-tis-function-path").in("grpo"),
});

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

bool is_same_path(const Flag& flag, const Flag* other) {
  const auto normal = [](const Flag& path) { return (fs::absolute(path.value()) / "").lexically_normal(); };
  return other != nullptr && !flag.value().empty() && !other->value().empty() &&
         normal(flag) == normal(*other);
}

// slime starts from the weights in either, whatever --hf-checkpoint is.
void combine_folders(Translation& job) {
  for (const char* name : {"load", "ref-load"}) {
    const Flag* flag = job.theirs(name);
    if (flag == nullptr) continue;
    const bool is_the_model = is_same_path(*flag, job.ours("model"));
    if (!is_the_model && holds_a_megatron_checkpoint(flag->value())) refuse_megatron_checkpoint(*flag);
    if (std::error_code ignored;
        !is_the_model && fs::exists(fs::path(flag->value()) / "config.json", ignored)) {
      refuse(
          "--{} {} is another model than --model, which is both the start and the reference; pass it as "
          "--model, or leave it out",
          name, flag->value());
    }
    if (flag->name == "load" && is_same_path(*flag, job.ours("output-dir"))) {
      job.imply("resume", "true");
    } else if (flag->name == "load" && !is_the_model) {
      refuse_megatron_checkpoint(*flag);
    } else {
      job.ignored.push_back(*flag);
    }
  }
}

std::optional<int64_t> devices_in(const Flag* flag) {
  constexpr int64_t kMostDevices = 4096;
  return flag == nullptr ? std::nullopt : std::optional(flag->count(kMostDevices));
}

// Without --colocate, slime samples on devices of its own, and waits for each round.
void combine_devices(Translation& job) {
  const bool colocates = job.theirs("colocate") != nullptr && job.theirs("colocate")->is_on();
  const bool says_if_async = job.ours("fully-async") != nullptr;
  if (colocates && says_if_async && job.ours("fully-async")->is_on())
    refuse("--colocate and --fully-async contradict each other; drop one");
  if (colocates) job.imply("fully-async", "false");

  const auto actor_hosts = devices_in(job.theirs("actor-num-nodes"));
  const auto actor_devices = devices_in(job.theirs("actor-num-gpus-per-node"));
  auto per_host = devices_in(job.theirs("num-gpus-per-node"));
  if (actor_hosts && !actor_devices) refuse("--actor-num-nodes needs --actor-num-gpus-per-node; add it");
  if (actor_devices) {
    if (job.ours("resource") != nullptr)
      refuse("--resource and --actor-num-gpus-per-node are alternatives; drop one");
    const int64_t samplers = colocates ? 0 : devices_in(job.ours("rollout-num-gpus")).value_or(0);
    job.flags.push_back(
        {"resource",
         {to_text({{"actor", {actor_hosts.value_or(1), *actor_devices}}, {"rollout", {1, samplers}}})}});
    if (samplers > 0 && !says_if_async) {
      job.imply("fully-async", "true");
      job.imply("max-staleness", "0");
    }
    if (!per_host && actor_hosts > 1) per_host = actor_devices;
  }
  if (per_host)
    job.imply(job.ours("resource") != nullptr ? "devices-per-node" : "nproc-per-node",
              std::to_string(*per_host));
  if (const Flag* samplers = job.ours("rollout-num-gpus"); samplers != nullptr && colocates) {
    job.ignored.push_back(*samplers);
    std::erase_if(job.flags, [](const Flag& flag) { return flag.name == "rollout-num-gpus"; });
  }
}

void combine_slime(Translation& job) {
  combine_folders(job);
  combine_devices(job);
  if (const Flag* function = job.theirs("custom-tis-function-path")) {
    if (!function->value().ends_with(".icepop_function"))
      refuse(
          "--custom-tis-function-path runs only slime's own icepop_function; use --tis-mode and --tis-level");
    job.imply("tis-mode", "mask");
  }
  if (const Flag* uses = job.theirs("use-opd");
      uses != nullptr && uses->is_on() != (job.ours("teacher-model") != nullptr))
    refuse(
        "--use-opd and --opd-teacher-load go together; give both, with a Hugging Face model as the teacher, "
        "or neither");
  // Without it the job would train on single answers.
  if (const Flag* uses = job.theirs("use-agentic-rollout");
      uses != nullptr && uses->is_on() && job.ours("agent-command") == nullptr)
    refuse("--use-agentic-rollout needs the episodes' code; pass --agent-command");
}

// Onefold's own names prove nothing, though many come from here.
bool is_slimes(const PastedJob& job) {
  return job.has_any(
      "hf-checkpoint ref-load actor-num-nodes actor-num-gpus-per-node num-gpus-per-node colocate sglang- "
      "use-kl-loss reward-key balance-data use-dynamic-batch-size megatron-to-hf-mode max-actor-ckpt-to-keep "
      "qkv-format use-fault-tolerance num-data-storage-units log-passrate use-metrics-service use-clearml "
      "use-agentic-rollout use-opd opd-type");
}

StackDefaults defaults_of_slime(const PastedJob& job) {
  if (!job.is_of(kSampling)) return {};
  StackDefaults defaults{{{"eps-clip-high", {to_text(job.value("eps_clip"))}},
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
  if (job.value("advantage_estimator") == "cispo") defaults.add({{"calculate-per-token-loss", {"false"}}});
  if (!job.is_on("use-kl-loss")) defaults.overrides.push_back({"kl-loss-coef", {"0"}});
  if (!job.value("custom_rm_path").empty()) defaults.overrides.push_back({"rm-type", {}});
  return defaults;
}

}  // namespace

const Stack& slime_stack() {
  static const Stack kStack{"slime and Relax", kSlimeOptions, combine_slime,
                            nullptr,           is_slimes,     defaults_of_slime};
  return kStack;
}

}  // namespace onefold
