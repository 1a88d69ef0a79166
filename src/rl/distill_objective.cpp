#include "rl/distill_objective.h"

#include <ATen/ops/stack.h>
#include <ATen/ops/zeros.h>

#include "device/backend.h"
#include "ops/product.h"
#include "train/chunked_head.h"

namespace onefold {

DistillObjective::DistillObjective(const Dealt& own, const Teacher& teacher, double beta, double temperature,
                                   int64_t divisor)
    : teacher_(teacher),
      rule_{beta, temperature, teacher.words()},
      divisor_(divisor),
      teacher_hidden_(teacher.hidden_states(own)),
      metric_sums_(at::zeros({2}, backend().options().dtype(at::kFloat))) {}

HeadResult DistillObjective::apply(const Decoder& model, const MicroBatch& micro, const Tensor& hidden) {
  const Tensor theirs = teacher_hidden_.narrow(0, micro.first_own_target(), hidden.size(0))
                            .to(backend().device(), hidden.scalar_type(), /*non_blocking=*/true);
  const Tensor total = hidden.new_zeros({}, at::kFloat);
  const Tensor gradient = backpropagate_head(model, hidden, [&](Slice rows) {
    const ops::Divergence found = ops::divergence(
        ops::product(hidden.narrow(0, rows.start, rows.length), model.head().value),
        ops::product(theirs.narrow(0, rows.start, rows.length), teacher_.head()), rule_, model.vocabulary());
    total.add_(found.value.sum() / divisor_);
    metric_sums_ += at::stack({found.reverse_kl, found.entropy}).sum(1);
    return found.gradient.div_(divisor_);
  });
  return {total, gradient};
}

MetricSums DistillObjective::metric_sums(const Mesh& mesh) const {
  const auto sums = to_vector<double>(mesh.sum_over_replicas(metric_sums_.clone()));
  return {{"train/teacher_kl", sums[0]}, {"train/entropy", sums[1]}};
}

}  // namespace onefold
