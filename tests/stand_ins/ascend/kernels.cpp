// A kernel is logged with its tensors, as in `aclnnMuls f32[4,8] f32[4,8]`. torch_npu describes those one by
// one, asks for the size of the kernel's workspace, and then launches it, perhaps from another thread.

#include <algorithm>
#include <list>
#include <map>
#include <mutex>
#include <utility>

#include "ascend/acl.h"

namespace stand_in::ascend {
namespace {

// A tensor's handle points to its description.
thread_local std::list<std::string> described;
std::mutex prepared_mutex;
std::multimap<std::string, std::string> prepared;  // operands, by kernel

std::string dtype_name(int code) {
  static const std::map<int, std::string> kNames{{0, "f32"},   {1, "f16"},  {2, "i8"},  {3, "i32"},
                                                 {4, "u8"},    {6, "i16"},  {9, "i64"}, {11, "f64"},
                                                 {12, "bool"}, {27, "bf16"}};
  return kNames.contains(code) ? kNames.at(code) : "type" + std::to_string(code);
}

void require_shadow(const std::string& kernel, Handle stream) {
  if (!is_shadowed(stream)) throw Misuse(kernel + " is outside the shadow's ops, so it would have no values");
  if (is_held(stream)) throw Misuse(kernel + " follows a replay that has had no update");
}

}  // namespace

extern "C" {

void* aclCreateTensor(const int64_t* sizes, uint64_t dimensions, int dtype) {
  std::string text = dtype_name(dtype) + "[";
  for (uint64_t i = 0; i < dimensions; ++i) text += (i > 0 ? "," : "") + std::to_string(sizes[i]);
  return &described.emplace_back(text + "]");
}

void* aclCreateTensorList(const std::string* const* tensors, uint64_t count) {
  std::string text;
  for (uint64_t i = 0; i < count; ++i) {
    if (tensors[i] != nullptr) text += (text.empty() ? "" : ";") + *tensors[i];
    described.remove_if([&](const std::string& entry) { return &entry == tensors[i]; });
  }
  return &described.emplace_back("{" + text + "}");
}

void* aclCreateIntArray() { return new_handle(); }
void* aclCreateFloatArray() { return new_handle(); }
void* aclCreateBoolArray() { return new_handle(); }
void* aclCreateScalar() { return new_handle(); }
void* aclCreateScalarList() { return new_handle(); }
void* aclCreateDataBuffer() { return new_handle(); }
void* aclCreateTensorDesc() { return new_handle(); }
void* aclopCreateAttr() { return new_handle(); }

// The two halves of every aclnn kernel, whose functions symbols.py writes.
int stand_in_prepare_kernel(const char* name) {
#ifdef __x86_64__
  described.reverse();  // There, GCC evaluates a call's arguments from the right.
#endif
  std::string operands;
  for (const std::string& tensor : std::exchange(described, {}))
    operands += (operands.empty() ? "" : " ") + tensor;
  const std::scoped_lock lock(prepared_mutex);
  prepared.emplace(name, std::move(operands));
  return 0;
}

int stand_in_launch_kernel(const char* name, Handle stream) {
  Event event{"kernel", name};
  {
    const std::scoped_lock lock(prepared_mutex);
    event.detail = prepared.extract(prepared.lower_bound(name)).mapped();
  }
  return checked([&] {
    require_shadow(name, stream);
    submit(stream, {event});
  });
}

int aclnnFusedInferAttentionScoreV3GetMaxWorkspaceSize() {
  described.clear();
  return 0;
}

// An op with no aclnn kernel, which CANN compiles while the job runs.
int aclopCompileAndExecute(const char* name) {
  log({"fallback", "compiled", 0, name});
  return checked([] {
    if (is_any_capturing()) throw Misuse("an op that is compiled at run time cannot be captured");
  });
}

int aclopCompileAndExecuteV2(const char* name) { return aclopCompileAndExecute(name); }

}  // extern "C"
}  // namespace stand_in::ascend
