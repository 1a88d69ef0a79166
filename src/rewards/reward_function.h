#pragma once

#include <map>
#include <optional>

#include "base/interface.h"
#include "base/json.h"

namespace onefold {

// In a sample: its environment as the episode left it. A file is never trusted with that key.
constexpr const char* kPickledEnvironment = "pickled_environment";

// What one function says of one sample.
struct Verdict {
  std::optional<double> reward;  // none, and no failure: the function does not apply to this sample
  std::string failure;
  bool was_cut_short = false;  // the call ran out of time, or its process died
  std::string traceback;
  std::map<std::string, double> extras;  // the other numbers of a result such as {"score": 1, "acc": 1}
};

// A function that the host runs in worker processes with a time limit.
class RewardFunction : public Interface {
 public:
  // One verdict per sample, in order.
  virtual std::vector<Verdict> score(const Json& samples) = 0;
  // Changes with its source.
  virtual std::string fingerprint() const = 0;
};

}  // namespace onefold
