#include <array>

#include "base/error.h"
#include "cli/translation.h"

namespace onefold {
namespace {

// TrainingArguments, which TRL and ms-swift both extend.
constexpr auto kTransformersOptions = std::to_array<Entry>({
    renamed("learning-rate", "lr"),
    renamed("max-steps", "train-iters").if_positive(),
    renamed("warmup-ratio", "lr-warmup-fraction"),
    renamed("lr-scheduler-type", "lr-decay-style")
        .with_values("constant_with_warmup=constant cosine_with_min_lr=cosine"),
    renamed("max-grad-norm", "clip-grad"),
    renamed("adam-epsilon", "adam-eps"),
    renamed("per-device-train-batch-size", "micro-batch-size").in(kOffline),
    renamed("torch-dtype", "dtype"),
    renamed("save-steps", "save-interval"),
    renamed("eval-steps", "eval-interval"),
    renamed("save-total-limit", "max-ckpt-to-keep"),
    renamed("save-only-model", "no-save-optim"),
    renamed("project", "project-name"),
    renamed("router-aux-loss-coef", "moe-aux-loss-coeff"),
    means("bf16", "dtype bfloat16"),
    means("use-cpu", "device cpu"),

    // Kernels, memory and ranks.
    ignored("attn-implementation use-liger-kernel liger-kernel-config tf32 bf16-full-eval torch-compile "
            "torch-compile- torch-empty-cache-steps use-cache gradient-checkpointing "
            "gradient-checkpointing-kwargs activation-checkpointing activation-checkpointing-kwargs "
            "auto-find-batch-size ddp- fsdp fsdp-config accelerator-config local-rank full-determinism "
            "average-tokens-across-devices"),
    // Loading data.
    ignored("dataloader-num-workers dataloader-pin-memory dataloader-persistent-workers "
            "dataloader-prefetch-factor dataloader-multiprocessing-context dataloader-in-order "
            "remove-unused-columns label-names length-column-name"),
    // Evaluating, saving and logging.
    ignored("do-train do-eval do-predict eval-strategy eval-delay eval-on-start eval-do-concat-batches "
            "eval-use-gather-object eval-accumulation-steps per-device-eval-batch-size prediction-loss-only "
            "batch-eval-metrics include-for-metrics include-num-input-tokens-seen save-strategy "
            "save-on-each-node overwrite-output-dir enable-jit-checkpoint "
            "restore-callback-states-from-checkpoint logging- log-level log-level-replica log-on-each-node "
            "disable-tqdm debug skip-memory-metrics trackio- push-to-hub hub-"),

    only("optim", "adamw_torch adamw_torch_fused", "the optimizer is AdamW"),
    only("optim-args optim-target-modules", "", "the optimizer is AdamW"),
    only("deepspeed", "zero0 zero1 zero2 zero3 zero2_offload zero3_offload",
         "a DeepSpeed file may set anything, so give its settings as options"),
    only("parallelism-config", "", "give the layout as options, such as --tensor-model-parallel-size"),
    only("fp16 fp16-full-eval", "false", "use --dtype bfloat16"),
    ignored("dataloader-drop-last").in(kSampling),
    only("dataloader-drop-last ignore-data-skip", "false", "every row is trained, in its turn"),
    only("train-sampling-strategy", "random", "use --shuffle"),
    only("label-smoothing-factor neftune-noise-alpha", "0", "neither labels nor embeddings get noise"),
    only("load-best-model-at-end metric-for-best-model greater-is-better", "false", "use --keep-best"),

    combined("gradient-accumulation-steps per-device-train-batch-size warmup-steps lr-scheduler-kwargs "
             "resume-from-checkpoint"),
});

// Below 1 the steps are a share, and only constant_with_warmup warms a constant rate up.
void combine_transformers(Translation& job) {
  if (const Flag* steps = job.theirs("warmup-steps"); steps != nullptr && steps->number().value_or(1) > 0)
    job.flags.push_back({steps->number() < 1 ? "lr-warmup-fraction" : "lr-warmup-iters", steps->values});
  if (const Flag* type = job.theirs("lr-scheduler-type"); type != nullptr && type->value() == "constant")
    job.flags.push_back({"lr-warmup-iters", {"0"}});
  if (const Flag* resumes = job.theirs("resume-from-checkpoint")) {
    resumes->check_is_one_of("true false",
                             "--resume continues the run in --output-dir, from its newest checkpoint");
    job.imply("resume", resumes->value());
  }
}

std::vector<Flag> derive_of_transformers(const PastedJob& job) {
  std::vector<Flag> flags;
  const Json settings = parse_json(job.text("lr-scheduler-kwargs", "{}"), "--lr_scheduler_kwargs");
  for (const auto& [key, value] : settings.items()) {
    if (!value.is_number() || (key != "min_lr" && (key != "min_lr_rate" || job.value("lr").is_null())))
      refuse("--lr_scheduler_kwargs may have min_lr or, with --learning_rate, min_lr_rate; drop the rest");
    flags.push_back(
        {"min-lr", {to_text(value.get<double>() * (key == "min_lr" ? 1 : job.value("lr").get<double>()))}});
  }
  return flags;
}

}  // namespace

const Stack& transformers_stack() {
  static const Stack kStack{"transformers", kTransformersOptions, combine_transformers,
                            derive_of_transformers};
  return kStack;
}

}  // namespace onefold
