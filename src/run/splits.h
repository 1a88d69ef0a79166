#pragma once

#include "base/log.h"
#include "base/random.h"
#include "data/records.h"

namespace onefold {

struct DatasetOptions {
  std::vector<std::string> datasets;
  std::vector<std::string> validation_sets;
  double split_ratio = 0;
  std::optional<int64_t> max_length;
  // For SFT.
  bool split_turns = false;
  bool packing = false;
};

// The examples or pairs that can be trained, and those that are held out.
template <typename T>
struct Splits {
  // `read` takes data specs and a RowUse.
  Splits(const DatasetOptions& options, int64_t seed, const auto& read)
      : training(read(training_sets_of(options), RowUse::kTraining)) {
    if (options.split_ratio > 0) hold_out(options.split_ratio, seed);
    if (!options.validation_sets.empty()) validation = read(options.validation_sets, RowUse::kHeldOut);
    keep_trainable(training, options.max_length);
    if (validation) keep_trainable(*validation, options.max_length);
  }

  // In tokens; 0 if no row has one.
  int64_t largest_image() const {
    return std::max(training.source().largest_image, validation ? validation->source().largest_image : 0);
  }

  Records<T> training;
  std::optional<Records<T>> validation;

 private:
  static std::vector<std::string> training_sets_of(const DatasetOptions& options) {
    if (options.split_ratio > 0 && !options.validation_sets.empty())
      refuse("--val-dataset and --split-dataset-ratio are alternatives; drop one");
    return options.datasets;
  }

  // Moves a random share of the rows out, and keeps the order of the rest.
  void hold_out(double share, int64_t seed) {
    const int64_t rows = training.source().rows;
    const int64_t count = share_rounded_up(share, rows);
    if (count >= rows) refuse("--split-dataset-ratio {} leaves no row to train on; lower it", share);
    const auto rank = random_permutation(rows, RandomKey(seed) / "validation");
    validation.emplace(training).drop_if([&](const T& item) { return rank[item.row] >= count; });
    training.drop_if([&](const T& item) { return rank[item.row] < count; });
  }
};

inline void warn_if_beyond_context(int64_t longest, int64_t context) {
  if (longest > context)
    warn("the longest row has {} tokens, and the model was made for {}", longest, context);
}

}  // namespace onefold
