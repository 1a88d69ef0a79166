#pragma once

#include <cmath>
#include <cstdint>
#include <vector>

namespace onefold {

using TokenId = int32_t;
using TokenIds = std::vector<TokenId>;
using Shape = std::vector<int64_t>;

constexpr int64_t ceil_div(int64_t value, int64_t divisor) { return (value + divisor - 1) / divisor; }
constexpr int64_t round_up(int64_t value, int64_t unit) { return ceil_div(value, unit) * unit; }

// numerator / denominator as a real number, and 0 where there is nothing to divide by.
constexpr double ratio(auto numerator, auto denominator) {
  return denominator == 0 ? 0 : static_cast<double>(numerator) / static_cast<double>(denominator);
}

// The margin keeps 0.07 x 100 from becoming 8.
inline int64_t share_rounded_up(double share, int64_t whole) {
  return static_cast<int64_t>(std::ceil((share * static_cast<double>(whole)) - 1e-9));
}

class Mean {
 public:
  void add(auto value) {
    sum_ += static_cast<double>(value);
    ++count_;
  }
  double value() const { return ratio(sum_, count_); }
  double sum() const { return sum_; }
  int64_t count() const { return count_; }

 private:
  double sum_ = 0;
  int64_t count_ = 0;
};

}  // namespace onefold
