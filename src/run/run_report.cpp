#include "run/run_report.h"

#include <ctime>
#include <random>

#include "base/error.h"
#include "base/log.h"
#include "base/numbers.h"
#include "report/run_files.h"
#include "report/run_summary.h"

namespace onefold {
namespace {

constexpr const char* kStatusFile = "status.json";
constexpr double kLeastSecondsBetweenReports = 5;
constexpr double kMostTimeSpentOnReports = 0.01;

double seconds_of_this_thread() {
  timespec time{};
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
  return static_cast<double>(time.tv_sec) + ratio(time.tv_nsec, 1e9);
}

void save_status(const fs::path& folder, const Json& status) {
  write_file_atomically(folder / kStatusFile,
                        status.dump(2, ' ', false, Json::error_handler_t::replace) + "\n");
}

fs::path write_report(const fs::path& folder, const Json& status, const Json& options,
                      RunObserver& observer) {
  Json summary = summarize_run(folder, options, status["state"] != "running");
  summary.update(
      {{"name", fs::canonical(folder).filename().string()}, {"status", status}, {"options", options}});
  write_file_atomically(folder / "report.html", observer.render_report(summary));
  return folder / "report.html";
}

// No report is worth a run.
void warn_if_it_fails(const fs::path& folder, const std::function<void()>& report) try {
  report();
} catch (const std::exception& error) {
  warn("cannot write the report: {}; onefold report {} tries again", gist_of(error.what()), folder.string());
}

}  // namespace

Json read_status(const fs::path& folder) {
  Json status{{"version", 1},     {"state", "unknown"}, {"error", ""},
              {"total_steps", 0}, {"identity", ""},     {"started", 0}};
  try {
    status.update(read_json_object(folder / kStatusFile));
    return status;
  } catch (const Refusal&) {
    return status;
  }
}

RunReport::RunReport(fs::path folder, Json options, int64_t first_step, int64_t total_steps,
                     RunObserver& observer)
    : folder_(std::move(folder)),
      options_(std::move(options)),
      observer_(observer),
      status_(read_status(folder_)) {
  const std::chrono::duration<double> now = std::chrono::system_clock::now().time_since_epoch();
  status_.update(
      {{"state", "running"}, {"error", ""}, {"total_steps", total_steps}, {"started", now.count()}});
  // Trackers know a resumed run by it.
  if (std::random_device draw; status_["identity"] == std::string())
    status_["identity"] = formatted("{:08x}{:08x}{:08x}{:08x}", draw(), draw(), draw(), draw());
  save_status(folder_, status_);
  observer_.open(folder_,
                 {{"options", options_}, {"first_step", first_step}, {"identity", status_["identity"]}});
  refresh();
  if (first_step == 1) pause_seconds_ = kLeastSecondsBetweenReports;
}

void RunReport::refresh() {
  since_refresh_ = {};
  const double before = seconds_of_this_thread();
  warn_if_it_fails(folder_, [&] { write_report(folder_, status_, options_, observer_); });
  pause_seconds_ =
      std::max(kLeastSecondsBetweenReports, (seconds_of_this_thread() - before) / kMostTimeSpentOnReports);
}

void RunReport::track(const Json& metrics) {
  if (const Json start = start_of(metrics); !start.is_null()) observer_.track(start);
  observer_.track(metrics);
  if (since_refresh_.seconds() >= pause_seconds_) refresh();
}

void RunReport::end(const std::string& state) {
  status_["state"] = state;
  warn_if_it_fails(folder_, [&] { save_status(folder_, status_); });
  refresh();
  observer_.close();
}

void record_ending(const fs::path& folder, const std::string& state, const std::string& error,
                   bool with_report, Host& host) {
  const LogSink to_console([&](const std::string& line) { host.console.message(line); });
  Json status = read_status(folder);
  status.update({{"state", state}, {"error", error}});
  warn_if_it_fails(folder, [&] {
    save_status(folder, status);
    if (with_report)
      write_report(folder, status, host.files.read_yaml(folder / "config.yaml"), host.observer);
  });
}

fs::path rewrite_report(const fs::path& folder, Host& host) try {
  Json status = read_status(folder);
  // A run holds a lock on its folder for as long as it lives.
  if (status["state"] == "running" && File(folder, File::Mode::kRead).is_surely_unlocked())
    status.update(
        {{"state", "failed"}, {"error", "its process has gone, so it was killed or its host went down"}});
  return write_report(folder, status, host.files.read_yaml(folder / "config.yaml"), host.observer);
} catch (const std::exception& error) {
  refuse("cannot write the report of {}: {}; check its files", folder.string(), gist_of(error.what()));
}

}  // namespace onefold
