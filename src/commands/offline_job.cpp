#include "commands/offline_job.h"

#include "run/run_saver.h"

namespace onefold {

JobPlan OfflineJob::plan(int64_t longest_sample, int64_t samples, int64_t largest_image) const {
  rank.see_images(largest_image, source, host);
  return plan_job(
      with_saved_sizes(request.with_images(source.spec().vision, std::min(largest_image, longest_sample)),
                       folder, rank.line()),
      rank.device(), {longest_sample, std::min(batch_size, samples)});
}

void run_offline_job(const OfflineOptions& options, const CommandLine& line, const Json& chosen, Host& host,
                     const std::function<void(const OfflineJob&)>& train) {
  const TrainingOptions& training = options.training;
  RunFolder folder(training.output, host);
  ModelSource source(training.model, host.files);
  const Ranks ranks = Ranks::count(training.device, host.cluster);
  const JobRequest request = training.request(line, source, ranks);
  const int64_t batch_size = options.samples_per_step(line, request.workload.layout);
  check_fits(request, ranks);
  if (hand_over_to_launcher(ranks, source.spec(), line, host.cluster)) return;

  const Rank rank(ranks, source, line.with(options.chosen(request, source, batch_size)).with(chosen), host);
  folder.check_shared(rank.world());
  folder.open(rank.world());
  train({request, batch_size, rank, folder, source, host});
}

}  // namespace onefold
