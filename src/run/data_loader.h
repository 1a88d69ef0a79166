#pragma once

#include "data/examples.h"
#include "data/pairs.h"
#include "data/prompts.h"
#include "parallel/world.h"
#include "run/model_source.h"

namespace onefold {

// Data specs to tokens, through the cache. The leader alone reads the rows. Every rank of `world` makes each
// call, and maps the leader's file, or a copy of it where it cannot see that.
class DataLoader {
 public:
  DataLoader(const ModelSource& source, const TextOptions& text, const Encoder& encoder, Files& files,
             World world = {});

  // From now on only so many rows of each spec are read, or as many as a few seconds allow, and none is
  // cached.
  void read_only_first(int64_t rows) { access_.most_rows = rows; }

  // All of them, also those that are too long or have nothing to train.
  Records<Example> examples(const std::vector<std::string>& specs, RowUse use,
                            const ExampleRules& rules = {}) const;
  Records<Pair> pairs(const std::vector<std::string>& specs, RowUse use, const PairRules& rules) const;
  Records<Prompt> prompts(const std::vector<std::string>& specs, RowUse use, const PromptRules& rules) const;

 private:
  // Gives the row's images.
  using EncodeRow = std::function<Images(const Json& row, Fields& read, int64_t index)>;

  RowCount encode_rows(const Rows& rows, const RowAccess& access, const EncodeRow& encode) const;
  // `encode` takes a row, its fields and its number, and gives a list of T.
  template <typename T>
  Records<T> load(const std::vector<std::string>& specs, const RowAccess& access, const Json& rules,
                  const auto& encode) const;

  RowAccess access_for(RowUse use) const;

  RowAccess access_;
  bool has_first_rules_;
  BadRows bad_rows_;
  const Encoder& encoder_;
  Files& files_;
  World world_;
};

}  // namespace onefold
