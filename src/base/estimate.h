#pragma once

#include <optional>

#include "base/json.h"

namespace onefold {

// A mean over cases, such as prompts, and how far it might be off with others like them. The values of one
// case, such as its answers' rewards, are not independent of each other.
class Estimate {
 public:
  struct Interval {
    double low;
    double high;
  };

  // A case with `count` values.
  void add(double sum, double count = 1);
  double mean() const;
  // At 95%. Wilson's if every case is all 0 or all 1, and else Student's. None for one case.
  std::optional<Interval> interval() const;

  // NAME/ci_low and NAME/ci_high.
  void add_interval_to(Json& metrics, const std::string& name) const;
  // "; 95% interval 0.31 to 0.52", or nothing.
  std::string interval_text() const;

 private:
  double cases_ = 0;
  double sums_ = 0;
  double counts_ = 0;
  double squared_sums_ = 0;
  double squared_counts_ = 0;
  double products_ = 0;
  bool is_all_or_nothing_ = true;
};

}  // namespace onefold
