#pragma once

#include "data/packing.h"
#include "run/data_loader.h"
#include "run/splits.h"

namespace onefold {

struct SftData : Splits<Example> {
  // A sample is a pack, or else one row.
  int64_t samples() const { return packs.empty() ? training.size() : std::ssize(packs); }
  Pack rows_of(int64_t sample) const { return packs.empty() ? Pack{sample} : packs[sample]; }

  std::vector<Pack> packs;
  int64_t longest_sample = 0;
  std::set<TokenId> stop_tokens;
};

SftData load_sft_data(const DatasetOptions& options, const TextOptions& text, const ModelSource& source,
                      const World& world, Files& files);

}  // namespace onefold
