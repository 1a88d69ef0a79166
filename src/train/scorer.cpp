#include "train/scorer.h"

#include "base/stop_signal.h"
#include "train/chunked_head.h"

namespace onefold {

ops::TokenScores score_samples(const Decoder& model, Samples samples, const MicroBatchLimit& limit,
                               const ScoreRequest& request, const ForwardOptions& options) {
  const c10::NoGradGuard no_graph;
  std::vector<ops::TokenScores> parts;
  for (const Samples part : split_into_micro_batches(samples, limit)) {
    throw_if_stop_requested();
    MicroBatch micro(part, {});
    const Tensor hidden = model.forward(micro.batch(), micro, options).index_select(0, micro.predicting_rows);
    parts.push_back(ChunkedHead(model, hidden, micro.targets, micro.cutoffs, request).scores());
  }
  return concatenate(parts);
}

}  // namespace onefold
