#include "run/run_folder.h"

#include <random>
#include <sstream>
#include <thread>

#include <fmt/chrono.h>

#include "base/progress.h"
#include "base/stopwatch.h"
#include "cli/command_line.h"
#include "data/data_spec.h"

namespace onefold {
namespace {

constexpr const char* kConfigFile = "config.yaml";
constexpr const char* kMetricsFile = "metrics.jsonl";

bool holds_a_run(const fs::path& folder) {
  return std::ranges::any_of(
      std::array{kConfigFile, kMetricsFile, "checkpoints", "final", "merged", "report.html", "status.json"},
      [&](const char* name) { return fs::exists(folder / name); });
}

// NFS remembers that a name was missing until its folder is listed again.
bool exists_by_now(const fs::path& path) {
  fs::path folder;
  for (const fs::path& part : fs::absolute(path).parent_path()) {
    std::error_code ignored;
    const fs::directory_iterator listing(folder /= part, ignored);
  }
  return fs::exists(path);
}

// Also drops a last line that a kill cut short.
std::string metrics_up_to(const fs::path& path, int64_t last_step, Concerns& concerns) {
  std::string kept;
  std::istringstream lines(fs::exists(path) ? read_file(path) : "");
  for (std::string line; std::getline(lines, line);) {
    const Json metrics = Json::parse(line, nullptr, /*allow_exceptions=*/false);
    if (!member(metrics, "step").is_number() || metrics["step"] > last_step) continue;
    kept += line + "\n";
    concerns.add(metrics, /*is_last=*/false);
  }
  return kept;
}

}  // namespace

RunFolder::RunFolder(const OutputOptions& options, Host& host)
    : options_(options),
      host_(host),
      path_(options.folder),
      checkpoints_(path_ / "checkpoints"),
      to_log_([this](const std::string& line) { log(line); }, /*keeps_details=*/true) {
  if (path_.empty() || (fs::exists(path_) && !fs::is_directory(path_))) {
    refuse(R"(--output-dir "{}" is not a folder; choose another path)", path_.string());
  }
  // Our launcher has checked the folder before a restart. torchrun would also restart a job that was refused
  // it.
  if (holds_a_run(path_) && !options.resume && !options.overwrites &&
      !host.cluster.place().value_or(RankPlace{}).is_restart) {
    refuse(
        "--output-dir {} already holds a run; pass --resume to continue it or --overwrite to delete it, or "
        "choose another folder",
        path_.string());
  }
}

void RunFolder::open(const World& world) {
  world_ = world;
  if (world.leads()) host_.observer.check_trackers(options_.report_to);

  if (!world.from_leader([&] { return holds_a_run(path_); })) return;
  if (world.leads()) lock();
  if (options_.overwrites) return;
  resumed_ = checkpoints_.newest_whole(world);
  if (!resumed_ && world.from_leader([&] { return !checkpoints_.steps().empty(); })) {
    refuse(
        "no checkpoint in {} can be read, and nothing was changed; restore one, or choose another "
        "--output-dir to start again",
        (path_ / "checkpoints").string());
  }
  if (!resumed_ && fs::exists(path_ / "final")) {
    refuse(
        "{} holds a finished run and no whole checkpoint; to train on, pass its final/ with another "
        "--output-dir",
        path_.string());
  }
  if (!resumed_) note("{} has no checkpoint to resume from; starting at step 1", path_.string());
}

// The leader leaves a mark for the others to find, and then removes it and any folder made for it.
void RunFolder::check_shared(const World& job) const {
  if (job.size() == 1) return;
  // A network file system may take a moment to show a new file.
  constexpr double kSecondsToAppear = 10;
  std::vector<fs::path> made;
  const std::string mark = job.from_leader([&] {
    for (fs::path folder = fs::absolute(path_); !fs::exists(folder); folder = folder.parent_path())
      made.push_back(folder);
    const std::string name = formatted(".mark-{:x}.incomplete", std::random_device()());
    try {
      make_directories(path_ / name);
    } catch (const Failure& error) {
      refuse("--output-dir: {}", error.what());
    }
    return name;
  });
  const Stopwatch watch;
  while (!exists_by_now(path_ / mark) && watch.seconds() < kSecondsToAppear) {
    mark_progress();
    std::this_thread::sleep_for(std::chrono::milliseconds(100));
  }
  const int64_t outsider = job.max(fs::exists(path_ / mark) ? 0 : job.rank());
  std::error_code ignored;
  if (job.leads()) fs::remove(path_ / mark, ignored);
  for (const fs::path& folder : made) fs::remove(folder, ignored);
  if (outsider != 0) {
    refuse("rank {} does not see rank 0's --output-dir {}; put it on a file system that all hosts share",
           outsider, path_.string());
  }
}

void RunFolder::lock() {
  if (lock_) return;
  lock_ = std::make_unique<File>(path_, File::Mode::kRead);
  if (!lock_->try_lock())
    refuse("another process is running in {}; stop it, or choose another --output-dir", path_.string());
}

void RunFolder::begin(const Json& option_values, int64_t steps_done, int64_t steps_recorded,
                      int64_t total_steps) {
  // Another rank may yet refuse.
  world_.barrier();
  if (world_.leads()) {
    Json config{{kConfigVersionKey, kConfigVersion}};
    config.update(option_values);
    // Every host may rerun the file.
    config.erase("node_rank");
    // These are for one start.
    config.erase("overwrite");
    config.erase("debug_rewards");
    prepare(config, steps_done, steps_recorded);
    report_.emplace(path_, config, steps_recorded + 1, total_steps, host_.observer);
  }
  world_.barrier();
  open_log(world_.rank());
}

void RunFolder::open_log(int64_t rank) {
  make_directories(path_ / "logs");
  log_ = std::make_unique<File>(path_ / "logs" / formatted("rank-{}.log", rank), File::Mode::kAppend);
  log_->write(std::exchange(unwritten_log_, ""));
}

void RunFolder::warn_if_short_of(int64_t disk_bytes) const {
  std::error_code error;
  const auto free = static_cast<int64_t>(fs::space(path_, error).available);
  // A resumed run has part of its needs on the disk already.
  if (error || resumed_ || free >= disk_bytes) return;
  warn(
      "checkpoints and the result may take {}, and {} has {} free; lower --max-ckpt-to-keep, or pass "
      "--no-save-optim",
      byte_size(disk_bytes), path_.string(), byte_size(free));
}

void RunFolder::delete_old_run(const Json& config) const {
  if (!fs::exists(path_ / kConfigFile) ||
      !host_.files.read_yaml(path_ / kConfigFile).contains(kConfigVersionKey))
    refuse("--overwrite: {} has files of another program; choose another folder", path_.string());
  const fs::path folder = fs::canonical(path_);
  std::vector<fs::path> entries;
  if (fs::exists(folder / "adapter/adapter_config.json")) entries.push_back(folder / "adapter");
  // A scheduler may write its own logs there.
  for (const fs::path& log : fs::directory_iterator(folder / "logs")) {
    if (log.filename().string().starts_with("rank-")) entries.push_back(log);
  }
  for (const char* name : {"checkpoints", "final", "merged", "rollouts", "evaluations", "profile",
                           "tensorboard", "report.html", "status.json", kMetricsFile, kConfigFile})
    entries.push_back(folder / name);

  for (const auto& [option, values] : config.items()) {
    for (const Json& value : values) {
      if (!value.is_string() || !value.get<std::string>().starts_with('/')) continue;
      std::error_code ignored;
      const std::string input = fs::weakly_canonical(DataSpec::parse(value).path, ignored).string() + "/";
      if (std::ranges::none_of(
              entries, [&](const fs::path& entry) { return input.starts_with(entry.string() + "/"); }))
        continue;
      refuse("--overwrite would delete --{} {}; choose another --output-dir", replaced(option, "_", "-"),
             to_plain_text(value));
    }
  }
  for (const fs::path& entry : entries) fs::remove_all(entry);
  note("deleted the run that {} held", path_.string());
}

void RunFolder::prepare(const Json& config, int64_t steps_done, int64_t steps_recorded) {
  try {
    make_directories(path_ / "logs");
  } catch (const Failure& error) {
    refuse("--output-dir: {}", error.what());
  }
  lock();
  if (options_.overwrites && holds_a_run(path_)) delete_old_run(config);
  remove_leftovers(path_);
  checkpoints_.set_aside_after(steps_done);

  write_file_atomically(path_ / kConfigFile, host_.files.to_yaml(config));
  concerns_ = Concerns(config);
  write_file_atomically(path_ / kMetricsFile, metrics_up_to(path_ / kMetricsFile, steps_recorded, concerns_));
  for (const Concern& concern : concerns_.all()) {
    if (concern.is_present) warn("before the stop, {}", concern.text);
  }
  metrics_ = std::make_unique<File>(path_ / kMetricsFile, File::Mode::kAppend);
}

void RunFolder::log(const std::string& line) {
  const auto now = std::chrono::time_point_cast<std::chrono::seconds>(std::chrono::system_clock::now());
  unwritten_log_ += formatted("{:%Y-%m-%dT%H:%M:%SZ} {}\n", now, line);
  if (log_) log_->write(std::exchange(unwritten_log_, ""));
}

void RunFolder::record(const Json& metrics, bool is_last) {
  if (!world_.leads()) return;
  metrics_->write(to_text(metrics) + "\n");
  for (const Concern& concern : concerns_.add(metrics, is_last)) warn("{}", concern.text);
  if (report_) report_->track(metrics);
}

void RunFolder::end(const std::string& state) {
  if (report_) report_->end(state);
}

void RunFolder::sync_metrics() {
  if (world_.leads()) metrics_->sync();
}

void RunFolder::write_lines(const fs::path& file, const std::string& lines) const {
  make_directories((path_ / file).parent_path());
  write_file_atomically(path_ / file, lines);
}

}  // namespace onefold
