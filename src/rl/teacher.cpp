#include "rl/teacher.h"

#include <ATen/ops/zeros.h>

#include "device/backend.h"
#include "train/scorer.h"

namespace onefold {

ModelSpec teacher_spec(ModelSpec teacher, const ModelSpec& student, bool keeps_head_apart) {
  teacher.vocabulary = std::min(teacher.vocabulary, student.vocabulary);
  teacher.tied_head |= keeps_head_apart;
  return teacher;
}

Teacher::Teacher(const ModelSpec& spec, const WeightSource& weights, const TeacherText& text,
                 const Decoder& student, bool keeps_head_apart, bool offloads)
    : reference_(teacher_spec(spec, student.spec(), keeps_head_apart), weights, student.mesh(), offloads,
                 {student.image_stores().pixels, std::make_shared<FeatureCache>()}),
      text_(text) {
  if (!keeps_head_apart || !student.mesh()[Axis::kPipeline].is_last()) return;
  const ops::VocabularySplit& split = student.vocabulary();
  const Slice own = split.slices[split.group.rank()];
  head_ = at::zeros({own.length, spec.hidden}, backend().options());
  const ParameterSpec whole{spec.tied_head ? kEmbeddingName : kHeadName, {spec.vocabulary, spec.hidden}};
  if (const int64_t rows = std::min(own.length, words() - own.start); rows > 0)
    fill_from(weights, whole, Region::whole(whole.shape).narrowed(0, {own.start, rows}),
              head_.narrow(0, 0, rows));
}

Tensor Teacher::logprobs(const Dealt& own, double temperature) const {
  constexpr double kLogprobOfPadding = -20;
  const Dealt read = text_.as_read(own, words());
  const Tensor logprobs = score_passes(*reference_.load().model, read.passes(), {temperature})[1].cpu();
  for (int64_t target = 0; const Experience& experience : own.experiences) {
    const Trajectory& answer = experience.trajectory;
    for (size_t i = 1; i < answer.tokens.size(); target += answer.loss_mask[i++]) {
      if (answer.loss_mask[i] != 0 && answer.tokens[i] >= words()) logprobs[target].fill_(kLogprobOfPadding);
    }
  }
  return logprobs;
}

Tensor Teacher::hidden_states(const Dealt& own) const {
  const Dealt read = text_.as_read(own, words());
  const Passes passes = read.passes();
  const int64_t targets = head_.defined() ? count_targets(passes.samples) : 0;
  Tensor all = staging_for(backend().device(), {targets, reference_.spec().hidden}, backend().dtype());
  run_forward(*reference_.load().model, passes, {}, [&](const MicroBatch& micro, const Tensor& hidden) {
    all.narrow(0, micro.first_own_target(), hidden.size(0)).copy_(hidden);
  });
  return all;
}

}  // namespace onefold
