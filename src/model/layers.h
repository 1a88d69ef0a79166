#pragma once

#include "model/linear.h"
#include "model/sequence_state.h"
#include "ops/rotary.h"

namespace onefold {

// What every layer is built from.
struct Blueprint {
  const ModelSpec& spec;
  const std::optional<LoraSpec>& lora;
  Parameters& parameters;
};

// What every layer sees of one forward pass.
struct Pass {
  SequenceState* state;
  ops::RotaryAngles angles;
  AdapterUse adapters;
};

class RmsNorm {
 public:
  RmsNorm(const Blueprint& blueprint, const std::string& module, int64_t width);
  Tensor operator()(const Tensor& input) const;

 private:
  ops::Weight weight_;
  double epsilon_;
};

class SelfAttention {
 public:
  SelfAttention(const Blueprint& blueprint, const std::string& module, int64_t layer);
  Tensor operator()(const Tensor& input, const Pass& pass) const;

 private:
  int64_t layer_;
  int64_t head_size_;
  Linear query_key_value_;
  Linear output_;
  std::optional<RmsNorm> query_norm_;
  std::optional<RmsNorm> key_norm_;
};

class FeedForward {
 public:
  FeedForward(const Blueprint& blueprint, const std::string& module);
  Tensor operator()(const Tensor& input, const Pass& pass) const;

 private:
  Linear gate_and_up_;
  Linear down_;
};

// [tokens, hidden] -> [tokens, hidden]
class Block {
 public:
  Block(const Blueprint& blueprint, int64_t layer);
  Tensor operator()(const Tensor& input, const Pass& pass) const;

 private:
  RmsNorm attention_norm_;
  SelfAttention attention_;
  RmsNorm feed_forward_norm_;
  FeedForward feed_forward_;
};

}  // namespace onefold
