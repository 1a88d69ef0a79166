#pragma once

#include "base/log.h"
#include "checkpoint/store.h"
#include "report/concerns.h"
#include "run/run_report.h"

namespace onefold {

struct OutputOptions {
  std::string folder;
  bool resume = false;
  bool overwrites = false;
  std::optional<int64_t> save_interval;
  int64_t checkpoints_to_keep = 2;
  std::string keep_best;
  bool no_save_optimizer = false;
  std::optional<int64_t> eval_interval;
  bool skips_first_evaluation = false;
  std::optional<int64_t> exit_step;
  std::vector<std::string> report_to{"tensorboard"};
  std::string project_name = "onefold";
  std::string run_name;
  std::vector<int64_t> profile_steps;
};

// The files of a run. Nothing is written before begin(), so a refused command leaves the folder as it was.
class RunFolder {
 public:
  // Refuses a folder that holds a run, unless resuming or overwriting.
  RunFolder(const OutputOptions& options, Host& host);
  // Refuses a folder that the job's ranks do not share.
  void check_shared(const World& job) const;
  // Refuses a folder that another process is using. Every rank of the trainer makes this call and the later
  // ones, but only the leader writes more than its own log.
  void open(const World& world);

  const OutputOptions& options() const { return options_; }
  const World& world() const { return world_; }

  const fs::path& path() const { return path_; }
  const CheckpointStore& checkpoints() const { return checkpoints_; }
  // The checkpoint that the run continues from.
  const std::optional<Checkpoint>& resumed() const { return resumed_; }

  // Drops the checkpoints after `steps_done`, and the metrics after `steps_recorded`.
  void begin(const Json& option_values, int64_t steps_done, int64_t steps_recorded, int64_t total_steps);
  // For a rank that does not train, once the others have begun.
  void open_log(int64_t rank);
  void warn_if_short_of(int64_t disk_bytes) const;
  // Also warns of what needs attention.
  void record(const Json& metrics, bool is_last);
  // "finished" or "stopped".
  void end(const std::string& state);
  // Before a checkpoint, so that one is never ahead of the metrics.
  void sync_metrics();
  // On the leader only.
  void write_lines(const fs::path& file, const std::string& lines) const;

 private:
  void lock();
  void delete_old_run(const Json& config) const;
  void prepare(const Json& config, int64_t steps_done, int64_t steps_recorded);
  void log(const std::string& line);

  const OutputOptions& options_;
  Host& host_;
  World world_;
  fs::path path_;
  CheckpointStore checkpoints_;
  std::optional<Checkpoint> resumed_;
  std::unique_ptr<File> lock_;
  std::unique_ptr<File> metrics_;
  Concerns concerns_{Json::object()};
  std::optional<RunReport> report_;
  std::unique_ptr<File> log_;
  std::string unwritten_log_;
  LogSink to_log_;
};

}  // namespace onefold
