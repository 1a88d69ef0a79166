#pragma once

#include <deque>

#include "data/order.h"
#include "run/sft_data.h"
#include "run/training_run.h"

namespace onefold {

class SftLoop final : public Job {
 public:
  SftLoop(TrainingRun& run, const SftData& data, DataOrder order, int64_t batch_size)
      : run_(run), data_(data), order_(std::move(order)), batch_size_(batch_size) {}

  void train() override;
  Json evaluate() override;

 private:
  struct Step {
    std::deque<Example> examples;
    std::vector<Sample> samples;  // views of them
  };

  Step load(int64_t number);

  TrainingRun& run_;
  const SftData& data_;
  DataOrder order_;
  int64_t batch_size_;
};

}  // namespace onefold
