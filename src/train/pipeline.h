#pragma once

#include "model/decoder.h"
#include "train/micro_batch.h"

namespace onefold {

// What to do with each micro-batch on this pipeline stage.
struct StageWork {
  // `input` comes from the stage before, if there is one.
  std::function<Tensor(MicroBatch&, const Tensor& input, bool is_last_pass)> forward;
  // On the last stage, if there are targets: takes the hidden states that predict this context rank's, which
  // may be none, and, if autograd is on, gives their gradient.
  std::function<Tensor(MicroBatch&, const Tensor& hidden)> head;
};

// Takes the shares through the stages, and back again if autograd is on: once the pipeline is full, one
// forward and one backward, so that a stage holds no more micro-batches than there are stages from it on.
void run_pipeline(const Decoder& model, const std::vector<Share>& shares, const StageWork& work,
                  std::optional<RandomKey> dropout_key = {});

}  // namespace onefold
