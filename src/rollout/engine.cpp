#include "rollout/engine.h"

#include "base/error.h"
#include "device/backend.h"

namespace onefold {
namespace {

struct AgreedStep {
  bool is_prefill;
  StepShape shape;
};

// Replicas that share experts meet in every layer. So all prefill if one does, and else all decode as many
// rows as the fullest.
AgreedStep agree_on(const StepPlan& plan, const Mesh& mesh) {
  DrawNeeds needs;
  for (const StepPlan::Chunk& chunk : plan.chunks) ops::include_rule(needs, chunk.sequence->rule);
  Shape votes{plan.is_prefill ? 1 : 0, std::ssize(plan.chunks), needs.greedy ? 1 : 0, needs.truncates ? 1 : 0,
              needs.exceeds_large_top_k ? 1 : 0};
  if (mesh.layout().engine_ranks() > mesh.layout().tensor)
    votes = to_vector<int64_t>(mesh.engine_on_host().max(to_tensor(votes, at::kCPU)));
  return {votes[0] != 0, {votes[1], {votes[2] != 0, votes[3] != 0, votes[4] != 0}}};
}

}  // namespace

RolloutEngine::RolloutEngine(const Decoder& model, SamplingConfig sampling, const SchedulerLimits& limits)
    : model_(model),
      sampling_(std::move(sampling)),
      // Without the kernel a step gathers each row's keys, and with a cache any number of rows may share
      // them.
      scheduler_(limits.with_window_of(model.spec()),
                 backend().profile().counts_shared_blocks ||
                     (limits.caches_prefixes && !backend().kernels().paged_decode),
                 model.spec().layers_with(Mixer::kDeltaNet) > 0),
      runner_(model, limits.with_window_of(model.spec()), sampling_.records_routes),
      // Running ahead computes a row too many for each answer that stops, which only a device makes up for.
      runs_ahead_(!backend().profile().is_host() || backend().kernels().graphs),
      caches_prefixes_(limits.caches_prefixes) {}

// A graph must outlive its replay.
RolloutEngine::~RolloutEngine() {
  if (std::uncaught_exceptions() == 0) in_flight_.results.wait();
}

void RolloutEngine::add(const GroupRequest& request) {
  const int64_t length = std::ssize(request.prompt);
  model_.expect(request.images);
  scheduler_.add({.trajectory = {.prompt_index = request.prompt_index,
                                 .group = request.group,
                                 .sample = request.first_sample,
                                 .prompt_length = length,
                                 .tokens = request.prompt,
                                 .loss_mask = std::vector<uint8_t>(length, 0),
                                 .request = request.id,
                                 .images = request.images},
                  .key = request.key,
                  .rule = request.rule.value_or(sampling_.rule),
                  .max_length = length + request.max_new_tokens,
                  .answers = request.answers,
                  .ignores_stop_tokens = request.ignores_stop_tokens,
                  .stop_strings = request.stop_strings,
                  .streams = request.streams,
                  .shared_tokens = caches_prefixes_ ? request.shared_tokens : 0});
}

std::vector<Trajectory> RolloutEngine::step(int64_t weight_version) {
  Launched due = launch(scheduler_.plan(), weight_version);
  if (runs_ahead_) std::swap(due, in_flight_);
  collect(due);
  std::vector<Trajectory> finished = scheduler_.take_finished();
  for (Trajectory& answer : finished) {
    answer.images.clear();
    // Running ahead has computed the last token too.
    if (!answer.routes.empty())
      answer.routes.resize((answer.tokens.size() - 1) * model_.spec().choices_per_token());
  }
  return finished;
}

Trajectory RolloutEngine::probe(const TokenIds& prompt, int64_t new_tokens, RandomKey key) {
  const int64_t length = std::ssize(prompt);
  if (length + new_tokens > KvCache::kProbeTokens)
    fail("a probe has at most {} tokens", KvCache::kProbeTokens);
  collect(std::exchange(in_flight_, {}));
  Sequence sequence{
      .trajectory = {.prompt_length = length, .tokens = prompt, .loss_mask = std::vector<uint8_t>(length, 0)},
      .key = key,
      .max_length = length + new_tokens,
      .blocks = runner_.cache().for_probe().blocks,
      .slot = runner_.cache().for_probe().slot,
      .ignores_stop_tokens = true};
  while (!sequence.finished) {
    const StepPlan plan{sequence.computed == 0, {{&sequence, sequence.length() - sequence.computed}}};
    collect(launch(plan, /*weight_version=*/0));
  }
  return std::move(sequence.trajectory);
}

RolloutEngine::Launched RolloutEngine::launch(const StepPlan& plan, int64_t weight_version) {
  const c10::NoGradGuard no_graph;
  runner_.cache().make_copies(plan);
  const auto [is_prefill, shape] = agree_on(plan, model_.mesh());
  if (shape.rows == 0) return {};
  const auto chunks = is_prefill == plan.is_prefill ? plan.chunks : std::span<const StepPlan::Chunk>();
  for (const StepPlan::Chunk& chunk : chunks) computed_tokens_ += chunk.tokens;

  Launched step = is_prefill ? launch_prefill(chunks) : launch_decode(chunks, shape);
  step.weight_version = weight_version;
  for (int32_t row = 0; Sequence* sequence : step.sequences) {
    sequence->trajectory.tokens.push_back(0);
    sequence->drawn_row = row++;
    ++sequence->in_flight;
  }
  return step;
}

RolloutEngine::Launched RolloutEngine::launch_prefill(std::span<const StepPlan::Chunk> chunks) {
  const Tensor hidden = runner_.prefill(chunks);
  const KvCache& cache = runner_.cache();
  Launched step;
  DrawNeeds needs;
  std::vector<int64_t> rows;
  int64_t row_end = 0;
  for (const StepPlan::Chunk& chunk : chunks) {
    row_end += chunk.tokens;
    for (Sequence* sequence : scheduler_.advance(chunk)) {
      if (sequence != chunk.sequence && cache.has_slots())
        cache.copy_slot(chunk.sequence->slot, sequence->slot);
      ops::include_rule(needs, sequence->rule);
      step.sequences.push_back(sequence);
      rows.push_back(row_end - 1);
    }
    if (const auto slot = scheduler_.cache_prompt(*chunk.sequence))
      cache.copy_slot(chunk.sequence->slot, *slot);
  }
  if (!rows.empty())
    step.results =
        runner_.draw(step.sequences, hidden.index_select(0, to_tensor(rows, hidden.device())), needs);
  return step;
}

RolloutEngine::Launched RolloutEngine::launch_decode(std::span<const StepPlan::Chunk> chunks,
                                                     const StepShape& shape) {
  Launched step;
  for (const StepPlan::Chunk& chunk : chunks) {
    scheduler_.advance(chunk);
    step.sequences.push_back(chunk.sequence);
  }
  step.results = runner_.decode(step.sequences, shape);
  return step;
}

// kLength if it would go on.
FinishReason RolloutEngine::finish_at(TokenId token, Sequence& sequence) const {
  if (!sequence.ignores_stop_tokens && sampling_.stop_tokens.contains(token)) return FinishReason::kStop;
  if (sequence.stop_strings.empty() || token >= std::ssize(sampling_.token_texts))
    return FinishReason::kLength;
  std::string& text = sequence.last_text += sampling_.token_texts[token];
  size_t longest = 0;
  for (const std::string& stop : sequence.stop_strings) {
    if (text.find(stop) != kNowhere) return FinishReason::kStopString;
    longest = std::max(longest, stop.size());
  }
  text.erase(0, text.size() - std::min(text.size(), longest));
  return FinishReason::kLength;
}

void RolloutEngine::collect(const Launched& step) {
  step.results.wait();
  for (int64_t row = 0; row < std::ssize(step.sequences); ++row) {
    Sequence& sequence = *step.sequences[row];
    Trajectory& trajectory = sequence.trajectory;
    --sequence.in_flight;
    if (const Tensor& routes = step.results.routes; routes.defined()) {
      const int32_t* own = routes.const_data_ptr<int32_t>() + (row * routes.size(1));
      trajectory.routes.insert(trajectory.routes.end(), own, own + routes.size(1));
    }
    // It stopped in the step before, when this one was under way.
    if (sequence.finished) {
      trajectory.tokens.pop_back();
      continue;
    }
    const float* drawn = step.results.drawn.const_data_ptr<float>() + (row * ops::kDrawnColumns);
    if (!std::isfinite(drawn[ops::kDrawnLogprob]))
      fail("the model's logits are not finite; check its weights, or train with a lower --lr");
    const auto token = static_cast<TokenId>(drawn[ops::kDrawnToken]);
    trajectory.tokens[trajectory.loss_mask.size()] = token;
    trajectory.loss_mask.push_back(1);
    trajectory.logprobs.push_back(drawn[ops::kDrawnLogprob]);
    trajectory.versions.push_back(step.weight_version);
    if (sequence.rule.truncates()) trajectory.cutoffs.push_back(drawn[ops::kDrawnCutoff]);
    if (sequence.streams) drawn_.push_back({trajectory.request, token, trajectory.logprobs.back()});
    trajectory.finish_reason = finish_at(token, sequence);
    sequence.finished = !trajectory.truncated() || std::ssize(trajectory.loss_mask) >= sequence.max_length;
  }
}

}  // namespace onefold
