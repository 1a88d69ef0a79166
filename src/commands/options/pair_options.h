#pragma once

#include "commands/options/sft_options.h"
#include "preference/pair_loss.h"

namespace onefold {

// What `dpo` and `rm` have in common. Dropout is off, so that a pair's answers are compared on equal terms.
struct PairOptions : OfflineOptions {
  PairOptions() {
    has_pairs = true;
    training.lora.dropout = 0;
  }

  PairLoss loss() const;

  std::string loss_type;
  std::optional<double> beta;
  PairLoss given;
};

struct DpoOptions : PairOptions {
  DpoOptions();
  void declare(Parser& parser);
};

struct RmOptions : PairOptions {
  RmOptions();
  void declare(Parser& parser);
};

}  // namespace onefold
