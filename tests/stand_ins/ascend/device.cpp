// Versions, cards and errors.

#include <unistd.h>

#include <array>
#include <atomic>
#include <cstring>
#include <sstream>
#include <vector>

#include "ascend/acl.h"

namespace stand_in::ascend {
namespace {

std::atomic<int> opened_device = -1;
thread_local int current_device = -1;
thread_local std::string recent_error;

std::vector<int> visible_cards() {
  const auto count = static_cast<int>(setting("STAND_IN_CARDS", 1));
  std::string all;
  for (int card = 0; card < count; ++card) all += std::to_string(card) + ",";
  std::istringstream list(setting("ASCEND_RT_VISIBLE_DEVICES", all.c_str()));
  std::vector<int> cards;
  for (int card = 0; list >> card && card < count; list.ignore()) {
    if (!cards.empty() && card <= cards.back()) return {};
    cards.push_back(card);
  }
  return cards;
}

std::string hccl_variables() {
  std::string text;
  for (char** entry = environ; *entry != nullptr; ++entry)
    if (std::string_view(*entry).starts_with("HCCL_")) text += std::string(*entry) + " ";
  return text;
}

int give_text(char* result, const std::string& text) {
  std::memcpy(result, text.c_str(), text.size() + 1);
  return 0;
}

}  // namespace

int checked(const std::function<void()>& action) {
  try {
    action();
    return 0;
  } catch (const Misuse& misuse) {
    report(misuse);
    recent_error = misuse.what();
    return kRuntimeError;
  }
}

int opened_card() { return opened_device < 0 ? -1 : visible_cards().at(opened_device); }

extern "C" {

const char* aclGetRecentErrMsg() { return recent_error.c_str(); }
const char* aclrtGetSocName() { return "Ascend910B3"; }

int aclsysGetCANNVersion(int /*package*/, char* version) {
  return give_text(version, setting("STAND_IN_CANN", "9.1.0"));
}

int aclsysGetVersionStr(const char* package, char* version) {
  return std::strcmp(package, "driver") == 0 ? give_text(version, "25.5.0")
                                             : aclsysGetCANNVersion(0, version);
}

int aclGetCannAttributeList(const int** attributes, size_t* count) {
  static constexpr std::array kAll{0, 1, 2};
  *attributes = kAll.data();
  return give(count, kAll.size());
}

int aclGetCannAttribute(int /*attribute*/, int* is_supported) { return give(is_supported, 1); }
int aclGetDeviceCapability(uint32_t /*device*/, int /*kind*/, int64_t* cores) { return give(cores, 24); }
int aclrtGetDeviceInfo(uint32_t /*device*/, int /*kind*/, int64_t* cores) { return give(cores, 24); }
size_t aclGetCompileoptSize() { return sizeof("disable"); }
int aclGetCompileopt(int /*option*/, char* value) { return give_text(value, "disable"); }

int drvGetDevNum(int* count) { return give(count, setting("STAND_IN_CARDS", 1)); }
int aclrtGetDeviceCount(uint32_t* count) { return give(count, visible_cards().size()); }

int aclrtSetDevice(int device) {
  return checked([&] {
    if (device >= std::ssize(visible_cards())) throw Misuse("there is no such card");
    int opened = -1;
    if (opened_device.compare_exchange_strong(opened, device)) {
      log({"open", "card", opened_card(), hccl_variables()});
    } else if (opened != device) {
      throw Misuse("a process opens two cards");
    }
    current_device = device;
  });
}

int aclrtGetDevice(int* device) { return current_device < 0 ? kNoContext : give(device, current_device); }

int aclrtGetPrimaryCtxState(int device, uint32_t* /*flags*/, int* is_open) {
  return give(is_open, device == opened_device);
}

// A context is its device's number, plus one.
int aclrtGetCurrentContext(intptr_t* context) {
  return current_device < 0 ? kNoContext : give(context, current_device + 1);
}

int aclrtSetCurrentContext(intptr_t context) { return give(&current_device, context - 1); }

}  // extern "C"
}  // namespace stand_in::ascend
