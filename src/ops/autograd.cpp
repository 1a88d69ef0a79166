#include "ops/autograd.h"

#include <torch/csrc/autograd/autograd.h>
#include <torch/csrc/autograd/custom_function.h>

namespace onefold::ops {
namespace {

using torch::autograd::AutogradContext;

struct BackwardHolder : torch::CustomClassHolder {
  explicit BackwardHolder(Backward backward) : function(std::move(backward)) {}
  Backward function;
};

struct Closures {
  const std::function<Forward()>* forward;
  c10::intrusive_ptr<BackwardHolder> backward;
};

struct HandWritten : torch::autograd::Function<HandWritten> {
  static Tensor forward(AutogradContext* context, at::TensorList /*inputs*/, const Closures& closures) {
    Forward result = (*closures.forward)();
    context->save_for_backward(std::move(result.saved));
    context->saved_data["backward"] = c10::IValue::make_capsule(closures.backward);
    return result.output;
  }

  static Tensors backward(AutogradContext* context, const Tensors& output_gradients) {
    const auto holder =
        c10::static_intrusive_pointer_cast<BackwardHolder>(context->saved_data["backward"].toCapsule());
    Tensors gradients = holder->function(context->get_saved_variables(), output_gradients[0]);
    gradients.emplace_back();  // for `closures`
    return gradients;
  }
};

}  // namespace

Tensor with_gradient(const Tensors& inputs, const std::function<Forward()>& forward, Backward backward) {
  if (!c10::GradMode::is_enabled()) return forward().output;
  return HandWritten::apply(at::TensorList(inputs),
                            Closures{&forward, c10::make_intrusive<BackwardHolder>(std::move(backward))});
}

void backward(const Tensor& output, const Tensor& output_gradient) {
  torch::autograd::backward({output}, {output_gradient});
}

Tensor recomputed(const Tensors& inputs, const std::function<Tensor(const Tensors&)>& function) {
  return with_gradient(
      inputs, [&] { return Forward{function(inputs), inputs}; },
      [function](Tensors leaves, const Tensor& gradient) {
        const c10::AutoGradMode with_graph(true);
        for (Tensor& leaf : leaves) leaf = leaf.detach().requires_grad_(leaf.requires_grad());
        backward(function(leaves), gradient);
        for (Tensor& leaf : leaves) leaf = Tensor(leaf.grad());
        return leaves;
      });
}

Tensor tracked(const Weight& weight) {
  if (!weight.trainable() || !c10::GradMode::is_enabled()) return weight.value;
  Tensor leaf = weight.value.detach().requires_grad_();
  leaf.register_hook([sum = weight.gradient](const Tensor& gradient) { sum.add_(gradient); });
  return leaf;
}

}  // namespace onefold::ops
