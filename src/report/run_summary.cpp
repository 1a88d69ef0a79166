#include "report/run_summary.h"

#include <algorithm>
#include <map>
#include <set>

#include "base/numbers.h"
#include "base/text.h"
#include "report/concerns.h"
#include "report/evaluation_changes.h"
#include "report/run_files.h"

namespace onefold {
namespace {

constexpr size_t kMostPoints = 600;
constexpr size_t kSamplesShown = 3;

// A curve of bounded size: whenever it is full, neighbours are merged.
class ThinnedCurve {
 public:
  void add(double step, double value) {
    if (points_.empty() || points_.back().count == width_) {
      if (points_.size() == kMostPoints) merge_neighbours();
      points_.emplace_back();
    }
    points_.back() += {step, value, 1};
  }

  Json to_json() const {
    Json pairs = Json::array();
    for (const Sum& point : points_)
      pairs.push_back({ratio(point.steps, point.count), ratio(point.values, point.count)});
    return pairs;
  }

 private:
  struct Sum {
    Sum& operator+=(const Sum& other) {
      return *this = {steps + other.steps, values + other.values, count + other.count};
    }

    double steps = 0;
    double values = 0;
    int64_t count = 0;
  };

  void merge_neighbours() {
    for (size_t i = 0; i < kMostPoints / 2; ++i) points_[i] = points_[2 * i] += points_[(2 * i) + 1];
    points_.resize(kMostPoints / 2);
    width_ *= 2;
  }

  std::vector<Sum> points_;
  int64_t width_ = 1;
};

void add_seconds(const Json& metrics, bool is_asynchronous, std::map<std::string, double>& seconds) {
  const double training = number_of(metrics, "perf/train_time");
  const double waiting = waiting_seconds(metrics);
  const double publishing = number_of(metrics, "perf/update_weights_time");
  seconds["training"] += training;
  seconds[is_asynchronous ? "waiting for samples" : "sampling and rewards"] += waiting;
  seconds["publishing weights"] += publishing;
  seconds["other"] += std::max(0.0, number_of(metrics, "perf/step_time") - training - waiting - publishing);
}

Json best_and_worst(const fs::path& folder, int64_t round) {
  std::vector<Json> samples;
  std::set<std::string> seen;
  std::map<std::string, Json> thumbnails;  // by group
  for_each_line(folder / rollouts_file(round), [&](const Json& line) {
    Json& of_group = thumbnails[to_text(member(line, "group"))];
    if (line.contains("thumbnails")) of_group = line["thumbnails"];
    if (!member(line, "reward").is_number()) return;
    Json sample{{"thumbnails", of_group}};
    for (const char* key :
         {"prompt", "response", "label", "reward", "finish_reason", "spans", "turns", "limit"})
      sample[key] = member(line, key);
    // A group's best answers are often the same.
    if (seen.insert(to_text(sample)).second) samples.push_back(std::move(sample));
  });
  std::ranges::stable_sort(samples, std::greater(),
                           [](const Json& sample) { return number_of(sample, "reward"); });
  const auto count = static_cast<int64_t>(std::min(kSamplesShown, samples.size() / 2));
  return {{"round", round},
          {"best", std::vector(samples.begin(), samples.begin() + count)},
          {"worst", std::vector(samples.rbegin(), samples.rbegin() + count)}};
}

}  // namespace

Json summarize_run(const fs::path& folder, const Json& options, bool has_ended) {
  Concerns concerns(options);
  std::map<std::string, ThinnedCurve> curves;
  std::map<std::string, double> seconds;
  Json last = Json::object();
  Json previous;
  std::set<int64_t> evaluated;
  for_each_line(folder / "metrics.jsonl", [&](Json metrics) {
    for (const Json& of_step : {start_of(metrics), metrics}) {
      const auto step = static_cast<int64_t>(number_of(of_step, "step"));
      for (const auto& [name, value] : of_step.items()) {
        if (value.is_number() && !name.starts_with(kStartPrefix))
          curves[name].add(static_cast<double>(step), value);
        if (name.starts_with("eval/")) evaluated.insert(step);
      }
    }
    add_seconds(metrics, member(options, "fully_async") == true, seconds);
    last.update(metrics);
    if (!previous.is_null()) concerns.add(previous, /*is_last=*/false);
    previous = std::move(metrics);
  });
  if (!previous.is_null()) concerns.add(previous, has_ended);

  Json summary{{"step", static_cast<int64_t>(number_of(last, "step"))},
               {"last", last},
               {"concerns", Json::array()},
               {"series", Json::object()},
               {"seconds", seconds},
               {"samples", best_and_worst(folder, static_cast<int64_t>(number_of(last, "rollout/round")))}};
  summary["changes"] = evaluated.size() < 2
                           ? Json::array()
                           : evaluation_changes(folder, *evaluated.begin(), *evaluated.rbegin());
  for (const auto& [name, text, first_step, last_step, is_present] : concerns.all()) {
    summary["concerns"].push_back({{"name", name},
                                   {"text", text},
                                   {"first_step", first_step},
                                   {"last_step", last_step},
                                   {"is_present", is_present}});
  }
  for (const auto& [name, curve] : curves) summary["series"][name] = curve.to_json();
  return summary;
}

}  // namespace onefold
