#include "cli/stack.h"

#include <algorithm>

#include "base/error.h"

namespace onefold {

bool is_none(const Flag& flag) { return flag.value() == "None" || flag.value() == "null"; }

bool PastedJob::has_any(std::string_view names) const {
  return std::ranges::any_of(typed,
                             [&](const Flag& flag) { return flag.is_one_of(names) && !is_none(flag); });
}

const Flag* PastedJob::find(std::string_view name) const {
  const Flag* flag = last_named(typed, name);
  return flag == nullptr || is_none(*flag) ? nullptr : flag;
}

bool PastedJob::is_on(std::string_view name, bool otherwise) const {
  const Flag* flag = find(name);
  return flag == nullptr ? otherwise : flag->is_on();
}

std::string PastedJob::text(std::string_view name, std::string_view otherwise) const {
  const Flag* flag = find(name);
  return flag == nullptr ? std::string(otherwise) : flag->value();
}

double PastedJob::number(std::string_view name, double otherwise) const {
  const Flag* flag = find(name);
  if (flag == nullptr) return otherwise;
  const std::optional<double> number = flag->number();
  if (!number) refuse("{} {} is not allowed; give a number", flag->spelled(), flag->value());
  return *number;
}

}  // namespace onefold
