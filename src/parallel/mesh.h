#pragma once

#include <array>
#include <cstdint>

namespace onefold {

enum class Axis : uint8_t { kData, kTensor, kPipeline, kExpert };

// This rank's place among the ranks that differ from it along one axis.
struct Group {
  int64_t rank = 0;
  int64_t size = 1;
};

// This rank's place in a job. By default every group has one member, so one device is no special case.
class Mesh {
 public:
  Group& operator[](Axis axis) { return groups_.at(static_cast<size_t>(axis)); }
  const Group& operator[](Axis axis) const { return groups_.at(static_cast<size_t>(axis)); }

 private:
  std::array<Group, 4> groups_;
};

}  // namespace onefold
