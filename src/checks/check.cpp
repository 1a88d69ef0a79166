#include "checks/check.h"

#include <cmath>
#include <limits>

#include "base/error.h"
#include "base/progress.h"

namespace onefold {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();

}  // namespace

Check Check::of(std::string name, double tolerance, const std::function<double()>& measure) {
  Check check{.name = std::move(name), .tolerance = tolerance};
  try {
    check.error = measure();
    if (std::isnan(check.error)) check.error = kInfinity;
  } catch (const std::exception& error) {
    check.failure = gist_of(error.what());
    check.is_accident = dynamic_cast<const c10::OutOfMemoryError*>(&error) != nullptr ||
                        dynamic_cast<const std::bad_alloc*>(&error) != nullptr;
  }
  mark_progress();
  return check;
}

// JSON has no infinity.
Check Check::from_json(const Json& json) {
  return {json.at("name"),       member_or(json, "error", kInfinity),
          json.at("tolerance"),  json.at("failure"),
          json.at("is_excused"), json.at("is_accident")};
}

Json Check::to_json() const {
  return {{"name", name},       {"error", error},           {"tolerance", tolerance},
          {"failure", failure}, {"is_excused", is_excused}, {"is_accident", is_accident}};
}

std::string Check::outcome() const {
  if (is_excused) return "is not in this release: " + failure;
  if (!failure.empty()) return "does not run: " + failure;
  return formatted("{} {:.1e}, where {:.0e} is allowed", passed() ? "off by" : "is wrong by", error,
                   tolerance);
}

double tolerance_of(DType dtype) { return dtype == at::kFloat ? 1e-3 : 5e-2; }

double row_error(const Tensor& actual, const Tensor& expected) {
  if (actual.sizes() != expected.sizes())
    fail("it gives the shape {} for {}", shape_text(actual.sizes().vec()),
         shape_text(expected.sizes().vec()));
  if (expected.numel() == 0) return 0;
  const Tensor wanted = expected.detach().to(at::kDouble);
  const Tensor lengths = wanted.square().sum(-1).sqrt();
  const Tensor distances = (actual.detach().cpu().to(at::kDouble) - wanted).square().sum(-1).sqrt();
  const auto error = (distances / lengths.clamp_min(lengths.mean() + 1e-30)).max().item<double>();
  return std::isnan(error) ? kInfinity : error;
}

double largest_row_error(const Tensors& actual, const Tensors& expected) {
  double error = 0;
  for (size_t i = 0; i < expected.size(); ++i) error = std::max(error, row_error(actual.at(i), expected[i]));
  return error;
}

}  // namespace onefold
