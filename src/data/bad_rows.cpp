#include "data/bad_rows.h"

#include <algorithm>

#include "base/error.h"

namespace onefold {
namespace {

constexpr size_t kMostReasons = 8;

struct Problem {
  std::string text;  // empty if the row is good
  bool has_remedy = false;
};

Problem problem_of(const Row& row, const std::function<void()>& use) {
  if (!row.problem.empty()) return {row.problem};
  try {
    use();
  } catch (const BadRow& error) {
    return {error.what()};
  } catch (const Refusal& error) {
    return {error.what(), /*has_remedy=*/true};
  } catch (const Json::exception& error) {
    return {"a field has the wrong type (" + reason_of(error) + ")"};
  }
  return {};
}

struct SkippedRows {
  std::string reason;  // a problem without its numbers and details
  std::string first;
  int64_t count = 0;
};

void count_skipped(std::vector<SkippedRows>& skipped, const std::string& problem,
                   const std::string& location) {
  std::string reason = problem.substr(0, problem.find('('));
  std::erase_if(reason, [](unsigned char letter) { return std::isdigit(letter) != 0; });
  const auto is_known = [&] {
    return std::ranges::find(skipped, reason, &SkippedRows::reason) != skipped.end();
  };
  if (!is_known() && skipped.size() >= kMostReasons) reason.clear();
  if (!is_known()) skipped.push_back({reason, location + ": " + problem});
  ++std::ranges::find(skipped, reason, &SkippedRows::reason)->count;
}

}  // namespace

RowCount for_each_row(const Rows& rows, BadRows policy, const std::function<void(const Row&, int64_t)>& use) {
  RowCount count;
  bool any_is_good = false;
  std::vector<SkippedRows> skipped;
  rows.each([&](const Row& row) {
    const auto [problem, has_remedy] = problem_of(row, [&] { use(row, count.rows); });
    ++count.rows;
    if (problem.empty()) {
      any_is_good = true;
    } else if (policy == BadRows::kSkip) {
      count_skipped(skipped, problem, row.location);
    } else if (has_remedy) {
      refuse("{}: {}", row.location, problem);
    } else {
      refuse("{}: {}; fix the row{}", row.location, problem,
             policy == BadRows::kRefuse ? "" : " or pass --skip-bad-rows");
    }
  });
  if (!any_is_good && !skipped.empty()) refuse("every row is bad; the first is {}", skipped.front().first);
  for (const SkippedRows& kind : skipped) {
    count.warnings.push_back(formatted("skipped {}{}; the first is {}", counted(kind.count, "bad row"),
                                       kind.reason.empty() ? " for other reasons" : "", kind.first));
  }
  return count;
}

}  // namespace onefold
