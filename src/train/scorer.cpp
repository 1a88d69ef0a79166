#include "train/scorer.h"

#include "base/stop_signal.h"
#include "train/chunked_head.h"

namespace onefold {

ops::TokenScores score_micro_batch(const Decoder& model, MicroBatch& micro, const ScoreRequest& request,
                                   const ForwardOptions& options) {
  const c10::NoGradGuard no_graph;
  const Tensor hidden = model.forward(micro.batch(), micro, options).index_select(0, micro.predicting_rows);
  return ChunkedHead(model, hidden, micro.targets, micro.cutoffs, request).scores();
}

ops::TokenScores score_samples(const Decoder& model, Samples samples, const MicroBatchLimit& limit,
                               const ScoreRequest& request, const ForwardOptions& options) {
  std::vector<ops::TokenScores> parts;
  for (const Samples part : split_into_micro_batches(samples, limit)) {
    throw_if_stop_requested();
    MicroBatch micro(part, {});
    parts.push_back(score_micro_batch(model, micro, request, options));
  }
  return concatenate(parts);
}

}  // namespace onefold
