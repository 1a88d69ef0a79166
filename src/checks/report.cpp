#include "checks/report.h"

#include <algorithm>

#include "base/random.h"
#include "base/text.h"

namespace onefold {

CheckReport::CheckReport(Json software) : json_(std::move(software)) {
  json_["devices"] = Json::array();
  json_["checks"] = Json::array();
}

void CheckReport::add_checks(const std::string& section, const std::vector<Check>& of_ranks, int64_t ranks) {
  const int64_t count = std::ssize(of_ranks) / ranks;
  for (int64_t index = 0; index < count; ++index) {
    const auto badness = [&](int64_t rank) {
      const Check& check = of_ranks[(rank * count) + index];
      return std::tuple(check.is_a_problem(), !check.passed(), check.error);
    };
    const int64_t rank = std::ranges::max(identity_permutation(ranks), {}, badness);
    const Check& worst = of_ranks[(rank * count) + index];
    const std::string outcome =
        worst.outcome() + (ranks > 1 && !worst.passed() ? formatted(" (rank {})", rank) : "");
    json_["checks"].push_back({{"section", section},
                               {"name", worst.name},
                               {"ok", !worst.is_a_problem()},
                               {"error", worst.failure.empty() ? Json(worst.error) : Json()},
                               {"tolerance", worst.tolerance},
                               {"outcome", outcome}});
    if (worst.is_a_problem()) add_problem(formatted("{}: {} {}", section, worst.name, outcome));
  }
}

Json CheckReport::json() const {
  Json whole = json_;
  whole["ok"] = problems() == 0;
  return whole;
}

std::string CheckReport::text() const {
  std::string text;
  for (const char* part : {"versions", "environment"}) {
    text += json_[part].empty() ? "" : formatted("{}\n", part);
    for (const auto& [name, value] : json_[part].items())
      text += formatted("  {:<30} {}\n", name, to_plain_text(value));
  }
  text += "devices\n";
  for (const Json& device : json_["devices"]) {
    text += formatted("  rank {:<3} {}, {}, {}; {} visible\n", device["rank"].get<int64_t>(),
                      to_plain_text(device["name"]), byte_size(device["memory"]),
                      to_plain_text(device["dtype"]), counted(device["accelerators"], "accelerator"));
  }
  if (json_["devices"].empty()) text += "  none could be opened\n";
  Json section;
  for (const Json& check : json_["checks"]) {
    if (check["section"] != std::exchange(section, check["section"])) text += to_plain_text(section) + "\n";
    text += formatted("  {:<7}{:<48} {}\n", check["ok"] == true ? "ok" : "FAILED",
                      to_plain_text(check["name"]), to_plain_text(check["outcome"]));
  }
  for (const Json& remark : json_["remarks"]) text += formatted("note: {}\n", to_plain_text(remark));
  for (const Json& problem : json_["problems"]) text += formatted("problem: {}\n", to_plain_text(problem));
  return text + (problems() == 0 ? "no problem found" : counted(problems(), "problem") + " found");
}

}  // namespace onefold
