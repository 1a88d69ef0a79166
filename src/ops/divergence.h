#pragma once

#include "ops/vocabulary.h"

namespace onefold::ops {

struct DivergenceRule {
  double beta = 1;  // 0 is KL(teacher‖student), 1 is KL(student‖teacher), and between is the generalised JSD
  double temperature = 1;
  int64_t words = 0;  // that both heads have; the rest is padding, and counts for neither
};

struct Divergence {
  // Each [tokens], fp32, and the same on every rank of the vocabulary's group.
  Tensor value;
  Tensor reverse_kl;
  Tensor entropy;  // the student's
  // Of each value by its token's logits of the student, [tokens, own vocabulary], fp32.
  Tensor gradient;
};

// Of one chunk of logits, both [tokens, own vocabulary], which it overwrites.
Divergence divergence(Tensor student, Tensor teacher, const DivergenceRule& rule,
                      const VocabularySplit& vocabulary);

}  // namespace onefold::ops
