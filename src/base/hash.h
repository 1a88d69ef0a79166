#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

struct XXH3_state_s;  // NOLINT(readability-identifier-naming)

namespace onefold {

uint64_t hash_of(std::string_view bytes);

template <typename T>
std::string_view bytes_of(const std::vector<T>& values) {
  return {reinterpret_cast<const char*>(values.data()), values.size() * sizeof(T)};
}

// XXH3 over bytes that arrive in parts.
class Checksum {
 public:
  Checksum();
  Checksum& add(std::string_view bytes);
  std::string hex() const;

 private:
  std::shared_ptr<XXH3_state_s> state_;
};

}  // namespace onefold
