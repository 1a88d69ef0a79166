#include "device/backend.h"

#include <exception>

#include "base/error.h"
#include "base/log.h"

namespace onefold {
namespace {

Backend* active_backend = nullptr;

}  // namespace

void Backend::report_fallback(const std::string& text) {
  const std::scoped_lock lock(fallbacks_mutex_);
  if (std::ranges::count(fallbacks_, text) > 0) return;
  fallbacks_.push_back(text);
  note("fallback {}", text);
}

std::vector<std::string> Backend::fallbacks() const {
  const std::scoped_lock lock(fallbacks_mutex_);
  return fallbacks_;
}

BackendScope::BackendScope(std::unique_ptr<Backend> backend) : backend_(std::move(backend)) {
  if (active_backend != nullptr) refuse("another job is running in this process; wait for it to end");
  active_backend = backend_.get();
}

BackendScope::~BackendScope() {
  active_backend = nullptr;
  // After a device error this would throw again, and hide the first one.
  if (std::uncaught_exceptions() == 0) backend_->release_cached_memory();
}

Backend& backend() {
  if (active_backend == nullptr) fail("no backend is active; open a BackendScope first");
  return *active_backend;
}

std::string dtype_name(DType dtype) {
  if (dtype == at::kFloat) return "float32";
  if (dtype == at::kHalf) return "float16";
  if (dtype == at::kLong) return "int64";
  return lowercased(c10::toString(dtype));
}

}  // namespace onefold
