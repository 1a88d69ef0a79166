#include "report/status_line.h"

#include <cmath>

#include "base/text.h"
#include "report/concerns.h"

namespace onefold {
namespace {

// Each reward and extra key, unless the sum says it all.
std::vector<std::string> parts_of_reward(const Json& metrics) {
  constexpr std::string_view kPrefix = "rollout/reward/";
  constexpr size_t kMostShown = 8;
  std::vector<std::string> parts;
  std::vector<std::string> extras;
  for (const auto& [name, value] : metrics.items()) {
    if (!name.starts_with(kPrefix)) continue;
    const std::string own = name.substr(kPrefix.size());
    (own.find('/') == kNowhere ? parts : extras)
        .push_back(formatted("{} {:.3g}", own, number_of(metrics, name)));
  }
  if (parts.size() == 1) parts.clear();
  for (std::string& extra : extras) {
    if (parts.size() < kMostShown) parts.push_back(std::move(extra));
  }
  return parts;
}

}  // namespace

std::string status_line(const Json& metrics, const std::string& headline) {
  const Json& value = member(metrics, headline);
  std::string line = formatted("{} {}", replaced(headline.substr(headline.find('/') + 1), "raw_", ""),
                               value.is_number() ? formatted("{:.4f}", value.get<double>()) : "-");
  std::vector<std::string> parts = parts_of_reward(metrics);
  if (const double scored = member_or(metrics, "rollout/scored_ratio", 1.0); scored < 1)
    parts.push_back(formatted("{:.0f}% scored", std::floor(100 * scored)));
  if (!parts.empty()) line += formatted(" ({})", joined(parts, ", "));
  for (const auto& [name, label] : {std::pair{"train/reward_accuracy", "pairs won"},
                                    {"train/teacher_kl", "teacher_kl"},
                                    {"rollout/turns", "turns"},
                                    {"rollout/response_len", "length"},
                                    {"train/entropy", "entropy"},
                                    {"train/grad_norm", "grad norm"}}) {
    if (name == headline || !member(metrics, name).is_number()) continue;
    const double figure = number_of(metrics, name);
    line += figure < 100 ? formatted(", {} {:.3g}", label, figure) : formatted(", {} {:.0f}", label, figure);
    if (const double cut_off = number_of(metrics, "rollout/truncated_ratio");
        cut_off > 0 && label == std::string_view("length"))
      line += formatted(" ({:.0f}% cut off)", std::ceil(100 * cut_off));
  }
  return line + formatted(", {:.0f} tokens/s", number_of(metrics, "perf/tokens_per_s"));
}

}  // namespace onefold
