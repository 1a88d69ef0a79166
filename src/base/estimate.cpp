#include "base/estimate.h"

#include <array>

#include "base/numbers.h"
#include "base/text.h"

namespace onefold {
namespace {

constexpr double kNormalQuantile = 1.959964;

// The same for Student's t. From six degrees of freedom on, Fisher's series is within 0.002.
double t_quantile(double freedom) {
  constexpr std::array kFirst{12.706, 4.303, 3.182, 2.776, 2.571};
  if (freedom <= kFirst.size()) return kFirst.at(static_cast<size_t>(freedom) - 1);
  return kNormalQuantile + ((2.37227 + ((2.82250 + (2.55585 / freedom)) / freedom)) / freedom);
}

}  // namespace

void Estimate::add(double sum, double count) {
  if (count == 0) return;
  ++cases_;
  sums_ += sum;
  counts_ += count;
  squared_sums_ += sum * sum;
  squared_counts_ += count * count;
  products_ += sum * count;
  is_all_or_nothing_ &= sum == 0 || sum == count;
}

double Estimate::mean() const { return ratio(sums_, counts_); }

std::optional<Estimate::Interval> Estimate::interval() const {
  if (cases_ < 2) return std::nullopt;
  const double value = mean();
  if (is_all_or_nothing_) {
    const double pull = kNormalQuantile * kNormalQuantile / cases_;
    const double centre = (value + (pull / 2)) / (1 + pull);
    const double half = std::sqrt((pull * value * (1 - value)) + (pull * pull / 4)) / (1 + pull);
    return Interval{std::clamp(centre - half, 0.0, value), std::clamp(centre + half, value, 1.0)};
  }
  const double residuals = squared_sums_ - (2 * value * products_) + (value * value * squared_counts_);
  const double half =
      t_quantile(cases_ - 1) * std::sqrt(std::max(0.0, residuals) * cases_ / (cases_ - 1)) / counts_;
  return Interval{value - half, value + half};
}

void Estimate::add_interval_to(Json& metrics, const std::string& name) const {
  if (const auto bounds = interval())
    metrics.update({{name + "/ci_low", bounds->low}, {name + "/ci_high", bounds->high}});
}

std::string Estimate::interval_text() const {
  const auto bounds = interval();
  return bounds ? formatted("; 95% interval {:.4f} to {:.4f}", bounds->low, bounds->high) : "";
}

}  // namespace onefold
