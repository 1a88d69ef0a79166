#pragma once

#include "base/log.h"
#include "base/random.h"
#include "data/examples.h"

namespace onefold {

struct DatasetOptions {
  ExampleRules rules() const {
    return {examples.split_turns, examples.trained_tokens,
            truncates ? std::optional(max_length.value_or(kDefaultMaxLength)) : std::nullopt};
  }
  // A longer text is not tokenised.
  std::optional<int64_t> longest_text() const {
    return truncates ? std::nullopt : std::optional(max_length.value_or(kDefaultMaxLength));
  }

  std::vector<std::string> datasets;
  std::vector<std::string> validation_sets;
  double split_ratio = 0;
  std::optional<int64_t> max_length;
  // For SFT.
  ExampleRules examples;
  bool truncates = false;
  bool packing = false;
};

// Moves a random share of the rows out, and keeps the order of the rest.
template <typename T>
Records<T> hold_out(Records<T>& training, double share, int64_t seed, int64_t T::* row) {
  if (share == 0) return training.none();
  const int64_t rows = training.source().rows;
  const int64_t count = share_rounded_up(share, rows);
  const auto rank = random_permutation(rows, RandomKey(seed) / "validation");
  Records<T> held_out = training;
  held_out.drop_if([&](const T& item) { return rank[item.*row] >= count; });
  training.drop_if([&](const T& item) { return rank[item.*row] < count; });
  if (training.empty()) refuse("--split-dataset-ratio {} leaves no row to train on; lower it", share);
  return held_out;
}

// The examples or pairs that can be trained, and those that are held out.
template <typename T>
struct Splits {
  // `read` takes data specs and a RowUse.
  Splits(const DatasetOptions& options, int64_t seed, const auto& read)
      : training(read(training_sets_of(options), RowUse::kTraining)) {
    if (options.split_ratio > 0) validation = hold_out(training, options.split_ratio, seed, &T::row);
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
};

inline void warn_if_beyond_context(int64_t longest, int64_t context) {
  if (longest > context)
    warn("the longest row has {} tokens, and the model was made for {}", longest, context);
}

}  // namespace onefold
