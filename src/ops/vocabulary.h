#pragma once

#include "parallel/group.h"
#include "parallel/region.h"

namespace onefold::ops {

// The rows of the embedding and the head that each rank of a tensor group has.
struct VocabularySplit {
  // Some tokens' places among this rank's words.
  struct Lookup {
    Tensor index;       // some valid place where the word is another rank's
    Tensor is_foreign;  // undefined where the rank has every word
  };

  Lookup find(const Tensor& tokens) const;
  // Over every rank's words. values [rows, own words] -> the same shape, in fp32.
  Tensor log_softmax(const Tensor& values) const;
  // [rows, own words] -> [this rank's block of the rows, every word]. Where all ranks have equally many, it
  // is [those rows, ranks, own words] instead, which saves a copy.
  Tensor whole_rows(const Tensor& logits) const;

  Group group;
  std::vector<Slice> words;  // by rank; not needed for a group of one
};

}  // namespace onefold::ops
