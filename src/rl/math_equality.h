#pragma once

#include <string_view>

namespace onefold {

// Whether two answers are the same number, or the same text once markup is gone. Nothing is evaluated, so the
// work is bounded: 2^{10} is not 1024. An empty answer equals nothing.
bool same_math_answer(std::string_view left, std::string_view right);

}  // namespace onefold
