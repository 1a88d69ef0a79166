#include "run/run_saver.h"

#include <c10/core/DeviceGuard.h>

#include "cli/option.h"
#include "run/base_model.h"
#include "run/training_state.h"

namespace onefold {
namespace {

constexpr std::array kChosenSizes{std::pair{"max_tokens_per_gpu", &Sizes::micro_batch_tokens},
                                  std::pair{"rollout_max_running", &Sizes::running_sequences},
                                  std::pair{"kv_pool_tokens", &Sizes::pool_tokens}};

}  // namespace

RunSaver::RunSaver(const Parts& parts) : parts_(parts), writers_(parts.model.mesh().world().for_saving()) {
  if (parts.model.lora() || parts.config.needs_reference)
    base_digest_ = onefold::base_digest(parts.source, parts.model);
}

void RunSaver::check_base(const Checkpoint& checkpoint) {
  const Pretrained then(checkpoint.folder() / kCheckpointModelFolder);
  const Pretrained& now = parts_.source.pretrained();
  if (const std::string change = change_of_architecture(then.config(), now.config()); !change.empty())
    refuse("--resume: the config of --model has changed since the run started, in {}; pass the same model",
           change);
  if (then.end_tokens() != now.end_tokens())
    warn("resuming with a change: the model's eos_token_id is different");
  if (base_digest_.empty()) {
    base_digest_ = member_or<std::string>(checkpoint.state(), "base_digest", "");
  } else if (!is_of_base(checkpoint.state(), base_digest_, parts_.source, parts_.model)) {
    refuse("--resume: --model has other weights than when the run started; pass the same model");
  }
}

RunProgress RunSaver::restore(const Checkpoint& checkpoint, Job& job) {
  const Json& state = checkpoint.state();
  if (state.at("command") != parts_.line.command) {
    refuse("{} holds a run of {}; choose another --output-dir", parts_.folder.path().string(),
           to_plain_text(state["command"]));
  }
  parts_.line.compare_with_saved(state.at("options"));
  if (state.at("data") != parts_.config.data_fingerprint) {
    refuse(
        "--resume: the data gives other tokens than when the run started; restore the data, the tokenizer "
        "and the options that shape it, or start a new run in another --output-dir");
  }
  saved_step_ = state.at("step");
  if (saved_step_ > parts_.config.total_steps()) {
    refuse("--resume: the run is at step {}, beyond the {} asked for; ask for more", saved_step_,
           parts_.config.total_steps());
  }

  const bool with_lora = parts_.model.lora().has_value();
  parts_.optimizer.load(saved_weights(checkpoint, parts_.model.parameters(),
                                      with_lora ? ParameterKind::kAdapter : ParameterKind::kBase));
  check_base(checkpoint);
  if (!with_lora) restore_buffers(checkpoint, parts_.model.parameters());
  if (restore_moments(checkpoint, parts_.optimizer)) {
    parts_.optimizer.set_updates(state.at("updates"));
  } else {
    warn(
        "the checkpoint was saved with --no-save-optim, so the optimizer starts afresh and the run will not "
        "match an unbroken one");
  }

  RunProgress progress{saved_step_, state.at("step_is_open"), state.at("non_finite_streak"),
                       state.at("metrics")};
  if (const Json& best = member(state, "best"); !best.is_null() &&
                                                best.at("metric") == parts_.folder.options().keep_best &&
                                                best.at("value").is_number()) {
    progress.best = {best.at("step"), best.at("value")};
  }
  progress.health = state.contains("health") ? HealthRecord::from_json(state["health"])
                                             : HealthRecord{.healthy_checkpoint = saved_step_};
  job.restore(state.at("job"), checkpoint);
  note("resuming from {}", checkpoint.folder().string());
  return progress;
}

Json RunSaver::state_of(const RunProgress& progress, const Job& job) const {
  const Export contents = parts_.source.describe(parts_.model, backend().dtype());
  Json state{{"command", parts_.line.command},
             {"step", progress.steps_done},
             {"step_is_open", progress.step_is_open},
             {"base_digest", base_digest_},
             {"health", progress.health.to_json()},
             {"updates", parts_.optimizer.updates()},
             {"non_finite_streak", progress.non_finite_streak},
             {"options", parts_.line.with({{"output_dir", with_absolute_path(parts_.folder.path())}}).values},
             {"device", backend().profile().kind},
             {"data", parts_.config.data_fingerprint},
             {"metrics", progress.last_metrics},
             {"naming", contents.naming.to_json()},
             {"carried", Json::array()},
             {"job", job.state()}};
  for (const TensorSource& tensor : contents.carried) state["carried"].push_back(tensor.name);
  if (!contents.rope_override.is_null()) state["rope_scaling"] = contents.rope_override;
  if (parts_.model.spec().vision) state["has_tower"] = true;
  if (parts_.model.lora()) state["adapter"] = contents.adapter_config;
  if (const auto& best = progress.best)
    state["best"] = {
        {"metric", parts_.folder.options().keep_best}, {"step", best->step}, {"value", best->value}};
  return state;
}

void RunSaver::start_saving(const RunProgress& progress, const Job& job) {
  finish_saving();
  // A step that was saved while open is closed again on every resume, so it need not be written twice.
  if (has_saved(progress.steps_done)) {
    prune(progress);
    return;
  }
  parts_.folder.sync_metrics();
  saved_step_ = progress.steps_done;
  std::vector<StateTensor> tensors =
      state_tensors(parts_.optimizer, !parts_.folder.options().no_save_optimizer);
  if (!parts_.model.lora())
    std::ranges::move(buffer_tensors(parts_.model.parameters()), std::back_inserter(tensors));
  if (writers_.leads()) std::ranges::move(job.tensors(), std::back_inserter(tensors));
  writing_ = std::async(std::launch::async, [this, progress, tensors = std::move(tensors),
                                             state = writers_.leads() ? state_of(progress, job) : Json()] {
    const c10::DeviceGuard on_own_device(backend().device());
    write_checkpoint(parts_.folder.checkpoints().path_of(progress.steps_done), writers_, tensors,
                     [&](const fs::path& staging) {
                       parts_.source.pretrained().write_side_files(staging / kCheckpointModelFolder,
                                                                   std::nullopt);
                       return state;
                     });
    prune(progress);
  });
}

void RunSaver::finish_saving() {
  if (writing_.valid()) writing_.get();
}

void RunSaver::prune(const RunProgress& progress) const {
  if (writers_.leads()) {
    parts_.folder.checkpoints().prune(parts_.folder.options().checkpoints_to_keep,
                                      progress.best ? std::optional(progress.best->step) : std::nullopt,
                                      progress.health.healthy_checkpoint);
  }
  writers_.barrier();
}

Json as_options(const Sizes& sizes) {
  Json options;
  for (const auto& [key, size] : kChosenSizes) options[key] = or_null(sizes.*size);
  return options;
}

JobRequest with_saved_sizes(JobRequest request, const RunFolder& folder, const CommandLine& line) {
  const std::optional<Checkpoint>& checkpoint = folder.resumed();
  if (!checkpoint || checkpoint->state().at("device") != backend().profile().kind) return request;
  const Json& saved = checkpoint->state().at("options");
  for (const char* key :
       {"nproc_per_node", "nnodes", "tensor_model_parallel_size", "pipeline_model_parallel_size",
        "expert_model_parallel_size", "rollout_num_gpus_per_engine", "rollout_num_gpus"}) {
    if (member(saved, key) != member(line.values, key)) return request;
  }
  if (member_or<int64_t>(saved, "context_parallel_size", 1) != request.workload.layout.context)
    return request;
  for (const auto& [key, size] : kChosenSizes) {
    const bool is_given =
        request.sizes.*size || (size == &Sizes::micro_batch_tokens && request.sizes.micro_batch_samples);
    if (!is_given && !member(saved, key).is_null()) request.sizes.*size = saved[key].get<int64_t>();
  }
  return request;
}

}  // namespace onefold
