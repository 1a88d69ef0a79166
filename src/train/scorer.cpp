#include "train/scorer.h"

#include <ATen/ops/zeros.h>

#include "device/backend.h"
#include "train/chunked_head.h"
#include "train/pipeline.h"

namespace onefold {

void run_forward(const Decoder& model, const Passes& passes, const ForwardOptions& options,
                 const std::function<void(const MicroBatch&, const Tensor& hidden)>& use) {
  const c10::NoGradGuard no_graph;
  const auto forward = [&](MicroBatch& micro, const Tensor& input, bool /*is_last_pass*/) {
    return model.forward(micro.batch(), micro, options, input);
  };
  const auto head = [&](MicroBatch& micro, const Tensor& hidden) {
    if (hidden.size(0) > 0) use(micro, hidden);
    return Tensor();
  };
  run_pipeline(model, passes.shares(), {forward, head});
}

Tensor score_passes(const Decoder& model, const Passes& passes, const ScoreRequest& request,
                    const ForwardOptions& options) {
  Tensor all = at::zeros({3, count_targets(passes.samples)}, backend().options().dtype(at::kFloat));
  run_forward(model, passes, options, [&](const MicroBatch& micro, const Tensor& hidden) {
    const ops::TokenScores scores = ChunkedHead(model, micro, hidden, request).scores();
    const Tensor own = all.narrow(1, micro.first_own_target(), hidden.size(0));
    own[0].copy_(scores.logprobs);
    own[1].copy_(scores.full_logprobs);
    if (request.entropy) own[2].copy_(scores.entropy);
  });
  return all.numel() > 0 ? model.mesh()[Axis::kContext].sum(all) : all;
}

ops::TokenScores score_samples(const Decoder& model, Samples samples, const MicroBatchLimit& limit,
                               const ScoreRequest& request, const ForwardOptions& options) {
  const Mesh& mesh = model.mesh();
  const Hand hand = deal(samples, limit, mesh[Axis::kData].size())[mesh[Axis::kData].rank()];
  const Tensor own = score_passes(model, Passes::of(samples, hand), request, options);

  Shape starts{0};
  for (const Sample& sample : samples) starts.push_back(starts.back() + sample.targets());
  Shape places;
  for (const int64_t i : hand.samples) {
    for (int64_t target = starts[i]; target < starts[i + 1]; ++target) places.push_back(target);
  }
  const Tensor all = own.new_zeros({3, starts.back()});
  if (!places.empty() && mesh.speaks_for_replica()) all.index_copy_(1, to_tensor(places, own.device()), own);
  mesh.sum_over_replicas(all);
  return {all[0], all[1], request.entropy ? all[2] : Tensor()};
}

}  // namespace onefold
