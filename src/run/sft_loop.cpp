#include "run/sft_loop.h"

#include <numeric>

#include "base/estimate.h"
#include "train/scorer.h"

namespace onefold {

SftLoop::Step SftLoop::load(int64_t number) {
  Step step;
  for (const int64_t sample : order_.batch(number, batch_size_)) {
    const Pack rows = data_.rows_of(sample);
    for (const int64_t row : rows) {
      step.samples.push_back(sample_of(step.examples.emplace_back(data_.training[row])));
      step.samples.back().continues_pack = row != rows.front();
    }
  }
  return step;
}

void SftLoop::train() {
  while (run_.begin_step()) {
    const Step step = load(run_.steps_done() + 1);
    if (run_.model().spec().vision) {
      run_.expect(step.samples);
      run_.expect(load(run_.steps_done() + 2).samples);
    }
    CrossEntropy objective(count_targets(step.samples));
    run_.accumulate(step.samples, objective);
    run_.end_step(run_.apply());
  }
}

Json SftLoop::evaluate() {
  constexpr int64_t kValidationRowsAtOnce = 4096;
  if (!data_.validation) return Json::object();
  const Records<Example>& rows = *data_.validation;
  Estimate loss;
  for (int64_t done = 0; done < rows.size(); done += kValidationRowsAtOnce) {
    std::deque<Example> examples;
    std::vector<Sample> samples;
    for (int64_t row = done; row < std::min(done + kValidationRowsAtOnce, rows.size()); ++row) {
      samples.push_back(sample_of(examples.emplace_back(rows[row])));
    }
    const auto logprobs = to_vector<double>(score_samples(run_.model(), samples, run_.limit()).logprobs);
    for (auto next = logprobs.begin(); const Sample& sample : samples) {
      const auto end = next + sample.targets();
      loss.add(-std::accumulate(std::exchange(next, end), end, 0.0), static_cast<double>(sample.targets()));
    }
  }
  note("eval/loss {:.4f}{}", loss.mean(), loss.interval_text());
  Json metrics{{"eval/loss", loss.mean()}};
  loss.add_interval_to(metrics, "eval/loss");
  return metrics;
}

}  // namespace onefold
