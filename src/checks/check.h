#pragma once

#include <functional>
#include <string>
#include <tuple>

#include "base/json.h"
#include "base/tensor.h"

namespace onefold {

// The outcome of computing something twice: on the device, and plainly on the CPU.
struct Check {
  static auto fields(auto& self) {
    return std::tie(self.name, self.error, self.tolerance, self.failure, self.is_excused, self.is_accident);
  }
  // What `measure` throws becomes the failure.
  static Check of(std::string name, double tolerance, const std::function<double()>& measure);

  static Check from_json(const Json& json);

  Json to_json() const;
  bool passed() const { return failure.empty() && error <= tolerance; }
  bool is_a_problem() const { return !passed() && !is_excused; }
  std::string outcome() const;

  std::string name;
  double error = 0;
  double tolerance = 0;
  std::string failure;       // why it could not be computed at all
  bool is_excused = false;   // it failed, as an optional kernel may
  bool is_accident = false;  // the failure says more of the host and its other jobs than of the kernel
};

// Well above rounding, and well below what a wrong mask, scale or layout gives.
double tolerance_of(DType dtype);

// The worst row's distance as a share of its length, or of the mean length if that is more. Row by row, so
// that a fault at late positions cannot hide behind the larger values of early ones. Infinite for a NaN.
double row_error(const Tensor& actual, const Tensor& expected);
double largest_row_error(const Tensors& actual, const Tensors& expected);

}  // namespace onefold
