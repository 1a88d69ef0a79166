#include "train/scorer.h"

#include <ATen/ops/zeros.h>

#include "device/backend.h"
#include "train/chunked_head.h"
#include "train/pipeline.h"

namespace onefold {

ops::TokenScores score_samples(const Decoder& model, Samples samples, const MicroBatchLimit& limit,
                               const ScoreRequest& request, const ForwardOptions& options) {
  const c10::NoGradGuard no_graph;
  const Mesh& mesh = model.mesh();
  const Tensor all = at::zeros({3, count_targets(samples)}, backend().options().dtype(at::kFloat));
  const auto forward = [&](MicroBatch& micro, const Tensor& input, bool /*is_last_pass*/) {
    return model.forward(micro.batch(), micro, options, input);
  };
  const auto head = [&](MicroBatch& micro, const Tensor& hidden) {
    const ops::TokenScores scores =
        ChunkedHead(model, hidden, micro.targets, micro.cutoffs, request).scores();
    const Tensor own = all.narrow(1, micro.share.first_target, hidden.size(0));
    own[0].copy_(scores.logprobs);
    own[1].copy_(scores.full_logprobs);
    if (request.entropy) own[2].copy_(scores.entropy);
    return Tensor();
  };
  run_pipeline(model, shares_of({samples}, limit, mesh.layout().position(Axis::kData, mesh.rank())),
               {forward, head});
  mesh.sum_over_replicas(all);
  return {all[0], all[1], request.entropy ? all[2] : Tensor()};
}

}  // namespace onefold
