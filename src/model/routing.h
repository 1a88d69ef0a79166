#pragma once

#include <map>

#include "model/spec.h"
#include "ops/collectives.h"
#include "ops/context.h"
#include "ops/expert_dispatch.h"

namespace onefold {

using ExpertId = uint16_t;

// The experts that one forward pass chooses. They can be replayed, read back and balanced.
class Routing {
 public:
  // [tokens, layers with experts, experts per token], to be used instead of the routers' own choice.
  void replay(Tensor choices) { replayed_ = std::move(choices); }
  // Call before the forward pass, if balancing_loss() is to follow it.
  void track_balance() { balance_gradient_ = std::make_shared<Tensor>(); }

  // scores [own tokens, experts] -> those of each token's experts. `best` gives the router's own choice, [own
  // tokens, experts per token], int64. A layer that is computed again repeats its choice.
  Tensor choose(int64_t layer, const Tensor& scores, const ops::TokenSplit& tokens,
                const std::function<Tensor()>& best);

  // For the layer's choice. A layer that is computed again reuses it, and so does not wait.
  const ops::ExpertDispatch& dispatch(int64_t layer, int64_t experts, const Group& group) {
    return dispatches_.try_emplace(layer, chosen_.at(layer), experts, group).first->second;
  }

  // A decode step's choice, which is made elsewhere.
  void record(int64_t layer, Tensor experts) { chosen_[layer] = std::move(experts); }

  // [own tokens, layers with experts, experts per token], int32.
  Tensor own_choices() const;
  // Every token's choices, layer after layer, on every rank of the group. Waits for the device.
  std::vector<ExpertId> choices(const ops::TokenSplit& tokens) const;

  // `weight` x experts x the sum over the experts of choices per token x mean probability, both pooled over
  // the pass's layers. The backward pass adds `coefficient` times its gradient. Each context rank gets its
  // share.
  Tensor balancing_loss(double weight, double coefficient, const ops::TokenSplit& tokens,
                        const ops::ContextSplit& context);

 private:
  Tensor replayed_;
  std::map<int64_t, Tensor> chosen_;
  std::map<int64_t, ops::ExpertDispatch> dispatches_;
  std::map<int64_t, Tensor> probability_sums_;
  std::shared_ptr<Tensor> balance_gradient_;  // by any token's probabilities
};

}  // namespace onefold
