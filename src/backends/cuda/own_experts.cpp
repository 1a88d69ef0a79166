#include "backends/cuda/arguments.h"

namespace onefold::cuda {
namespace {

// Calls use<Product>() with the fastest product that can multiply these.
void with_product_of(const Tensor& input, const Tensor& weights, const auto& use) {
  if (input.scalar_type() == at::kBFloat16 && input.size(1) % TiledProduct::kColumns == 0 &&
      comes_in_packs(8, {input, weights})) {
    use.template operator()<TiledProduct>();
  } else {
    with_type_of(input, [&]<typename T> { use.template operator()<PlainProduct<T>>(); });
  }
}

ExpertChoice own_choose_experts(const Tensor& input, const Tensor& router, int64_t per_token,
                                bool normalizes) {
  const int rows = extent(input, 0);
  const int experts = extent(router, 0);
  if (per_token > experts) fail("choose_experts: {} experts per token, of {}", per_token, experts);
  const Tensor logits = new_output(input, {rows, experts}, at::kFloat);
  with_product_of(input, router, [&]<typename Product> {
    using Logits = RouterLogits<Product>;
    using T = const Product::Value;
    start_blocks(
        Logits{as_rows<T>(input), as_rows<T>(router), dense<float>(logits), rows, experts, extent(input, 1)},
        ceil_div(rows, Logits::kRows) * ceil_div(experts, Logits::kExperts));
  });
  ExpertChoice choice{new_output(input, {rows, per_token}, at::kInt),
                      new_output(input, {rows, per_token}, at::kFloat)};
  start_warps(
      ChooseExperts{dense<float>(logits), dense<int32_t>(choice.experts), dense<float>(choice.weights), rows,
                    experts, static_cast<int>(per_token), normalizes ? 1 : 0},
      rows);
  return choice;
}

ExpertChoice own_choose_by_sigmoid(const Tensor& logits, const Tensor& bias, int64_t per_token,
                                   bool normalizes, const SigmoidRule& rule) {
  if (rule.groups > kLanes)
    fail("choose_by_sigmoid: {} groups, and the kernel takes {}", rule.groups, kLanes);
  const int rows = extent(logits, 0);
  ExpertChoice choice{new_output(logits, {rows, per_token}, at::kInt), new_output(logits, {rows, per_token})};
  start_warps(ChooseBySigmoid{.logits = dense<float>(logits),
                              .bias = dense<float>(bias),
                              .chosen = dense<int32_t>(choice.experts),
                              .weights = dense<float>(choice.weights),
                              .rows = rows,
                              .experts = extent(logits, 1),
                              .per_token = static_cast<int>(per_token),
                              .normalizes = normalizes ? 1 : 0,
                              .groups = static_cast<int>(rule.groups),
                              .kept_groups = static_cast<int>(rule.kept_groups),
                              .scale = static_cast<float>(rule.scale),
                              .epsilon = static_cast<float>(kSigmoidSumEpsilon)},
              rows);
  return choice;
}

// The choices within the range, sorted into groups on the device.
class GroupedChoices {
 public:
  GroupedChoices(const Tensor& experts, const Choices& choices)
      : most_groups_(std::min(experts.numel(), choices.own_count + (experts.numel() / kGroupChoices))),
        groups_(new_output(experts, {most_groups_, sizeof(ChoiceGroup) / sizeof(int32_t)})),
        order_(new_output(experts, {experts.numel()})) {
    start_blocks(GroupChoices{choices, groups(), dense<int32_t>(order_), static_cast<int>(most_groups_)}, 1);
  }

  // -> [choices, features]. `detail` is the kernel's own argument.
  template <template <typename> typename K>
  Tensor product(const Tensor& input, const Tensor& matrices, int64_t features, int detail) const {
    Tensor output = new_output(input, {order_.size(0), features});
    const auto pairs = static_cast<int>(ceil_div(matrices.size(1), 2));
    with_product_of(input, matrices, [&]<typename Product> {
      using T = Product::Value;
      const ExpertProduct<Product> product{.groups = groups(),
                                           .order = dense<int32_t>(order_),
                                           .matrices = as_heads<const T>(matrices),
                                           .input = as_rows<const T>(input),
                                           .output = as_rows<T>(output),
                                           .pairs = pairs,
                                           .depth = extent(input, 1)};
      start_blocks(K<Product>{product, detail}, most_groups_ * ceil_div(pairs, K<Product>::kBlockPairs));
    });
    return output;
  }

 private:
  ChoiceGroup* groups() const { return static_cast<ChoiceGroup*>(groups_.data_ptr()); }

  int64_t most_groups_;
  Tensor groups_;
  Tensor order_;
};

Tensor own_run_experts(const Tensor& input, const ExpertChoice& choice, const ExpertRange& range) {
  if (range.count() > kMostOwnExperts)
    fail("run_experts: this rank has {} experts, and the kernel takes {}", range.count(), kMostOwnExperts);
  Tensor output = new_output(input, input.sizes());
  if (output.numel() == 0) return output;
  const int hidden = extent(input, 1);
  const Choices choices{.experts = as_rows<const int32_t>(choice.experts),
                        .rows = extent(input, 0),
                        .per_token = extent(choice.experts, 1),
                        .first_own = static_cast<int>(range.first),
                        .own_count = static_cast<int>(range.count())};
  const GroupedChoices grouped(choice.experts, choices);
  const Tensor activations =
      grouped.product<ExpertsGateAndUp>(input, range.gate_and_up, range.down.size(2), choices.per_token);
  const Tensor results = grouped.product<ExpertsDown>(activations, range.down, hidden, hidden);
  with_pack_of<8>(output, comes_in_packs(8, {results, output}), [&]<typename T, int kPack> {
    start_threads(SumChoices<T, kPack>{choices, as_rows<const float>(choice.weights), dense<T>(results),
                                       dense<T>(output), hidden},
                  output.numel() / kPack);
  });
  return output;
}

}  // namespace

void add_expert_kernels(Kernels& kernels) {
  kernels.choose_experts = {kOwnKernelName, own_choose_experts};
  kernels.choose_by_sigmoid = {kOwnKernelName, own_choose_by_sigmoid};
  kernels.run_experts = {kOwnKernelName, own_run_experts};
}

}  // namespace onefold::cuda
