#pragma once

#include "data/pixel_loader.h"
#include "model/layer.h"

namespace onefold {

// Images to the embeddings of their tokens. It is not sharded: ranks divide the images instead.
class VisionTower {
 public:
  VisionTower(const Blueprint& blueprint, VisionSpec spec);

  // For each token of the images: what a pass needs while a block is at work, and keeps for the backward
  // pass.
  static int64_t working_bytes(const VisionSpec& spec, int64_t element_size);
  static int64_t kept_bytes(const VisionSpec& spec, int64_t element_size, bool trains_blocks,
                            bool recomputes);

  // -> [their tokens, spec.outputs(), the decoder's hidden]
  Tensor operator()(const Images& images, PixelLoader& pixels, bool use_adapters, bool recompute) const;

  // Whether any of its parameters has a gradient here.
  bool is_trained() const { return trains_blocks_ || trains_mergers_; }

 private:
  struct LayerNorm {
    LayerNorm(Parameters& parameters, const std::string& module, int64_t width);
    Tensor operator()(const Tensor& input) const;

    ops::Weight weight;
    ops::Weight bias;
  };

  // What the blocks know of the patches.
  struct Patches {
    ops::RotaryAngles angles;
    Offsets offsets;
    AdapterUse adapters;
  };

  struct TowerBlock {
    Tensor operator()(const Tensor& input, const Patches& patches, int64_t heads) const;

    LayerNorm attention_norm;
    Linear query_key_value;
    Linear output;
    LayerNorm feed_forward_norm;
    Linear up;
    Linear down;
  };

  // Its norm is of a patch, or of all patches of a token.
  struct Merger {
    Tensor operator()(const Tensor& patches, const AdapterUse& adapters) const;

    LayerNorm norm;
    Linear up;
    Linear down;
  };

  Tensor embed_patches(const Images& images, PixelLoader& pixels) const;
  Tensor embed_positions(const Images& images) const;
  ops::RotaryAngles angles_of(const Images& images) const;

  VisionSpec spec_;
  ops::Weight patch_weight_;
  ops::Weight patch_bias_;
  ops::Weight position_table_;
  std::vector<TowerBlock> blocks_;
  std::vector<Merger> mergers_;  // the last block's, and then the deepstack's
  bool trains_blocks_ = false;
  bool trains_mergers_ = false;
};

bool is_of_a_merger(std::string_view name);

}  // namespace onefold
