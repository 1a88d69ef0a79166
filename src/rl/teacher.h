#pragma once

#include "rl/teacher_text.h"
#include "train/reference.h"

namespace onefold {

// What a frozen teacher makes of one replica's samples. Only the last pipeline stage gets results.
class Teacher {
 public:
  // For the whole vocabulary, the head is kept apart, and cut as the student's is.
  Teacher(const ModelSpec& spec, const WeightSource& weights, const TeacherText& text, const Decoder& student,
          bool keeps_head_apart, bool offloads);

  const TeacherText& text() const { return text_; }
  int64_t words() const { return reference_.spec().vocabulary; }

  // [targets]: of the sampled tokens.
  Tensor logprobs(const Dealt& own, double temperature) const;
  // [targets, hidden], in host memory: what the head turns into the whole distribution.
  Tensor hidden_states(const Dealt& own) const;
  const Tensor& head() const { return head_; }  // [the student's own vocabulary, hidden]

 private:
  Reference reference_;
  const TeacherText& text_;
  Tensor head_;
};

// With the words that both heads have. If its head is kept apart, the model itself needs none but its
// embedding.
ModelSpec teacher_spec(ModelSpec teacher, const ModelSpec& student, bool keeps_head_apart);

}  // namespace onefold
