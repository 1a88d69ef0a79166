// HCCL's calls and rules, over the mailbox. torch_npu itself refuses the dtypes that HCCL does not take.

#include <fcntl.h>
#include <unistd.h>

#include <array>
#include <cstring>
#include <map>
#include <mutex>
#include <set>

#include "ascend/acl.h"
#include "driver/mailbox.h"
#include "driver/memory.h"

namespace stand_in::ascend {
namespace {

// The start of HcclCommConfig.
struct Config {
  std::array<char, 24> reserved;
  uint32_t buffer_mib;
  uint32_t is_deterministic;
  std::array<char, 128> name;
};

struct Group : Communicator {
  using Communicator::Communicator;

  int64_t buffer_bytes = 0;
};

int64_t size_of(int dtype) {
  constexpr std::array kSizes{1, 2, 4, 2, 4, 8, 8, 1, 2, 4, 8, 2};
  return kSizes.at(dtype);
}

Number number_of(int dtype) {
  static const std::map<int, Number> kNumbers{
      {2, Number::kInt32}, {4, Number::kFloat}, {5, Number::kInt64}, {11, Number::kBFloat16}};
  if (!kNumbers.contains(dtype)) throw Misuse("no reduction of that dtype is simulated");
  return kNumbers.at(dtype);
}

Reduction reduction_of(int code) {
  if (code != 0 && code != 2) throw Misuse("only sums and maxima are simulated");
  return code == 0 ? Reduction::kSum : Reduction::kMax;
}

void claim_name(const std::string& name) {
  static std::mutex mutex;
  static std::set<std::string> names;
  const std::scoped_lock lock(mutex);
  if (!name.empty() && !names.insert(name).second) throw Misuse("two communicators are called " + name);
}

void claim_card(const std::string& id) {
  const std::string path = setting("STAND_IN_FOLDER") + "/card." + id + "." + std::to_string(opened_card());
  const int file = open(path.c_str(), O_CREAT | O_EXCL | O_CLOEXEC, 0644);
  if (file < 0) throw Misuse("two ranks of a communicator share a card");
  close(file);
}

int transfer(Handle stream, const std::function<Transfer()>& make) {
  return in_order(stream, [=] { submit(stream, std::vector{make()}); });
}

}  // namespace

extern "C" {

uint32_t HcclGetCommConfigCapability() { return 8; }
int HcclSetConfig() { return 0; }
int HcclGetCommAsyncError(Group* /*group*/, int* error) { return give(error, 0); }

int HcclGetRootInfo(char* id) {
  const std::string text = new_communicator_id();
  std::memcpy(id, text.c_str(), text.size() + 1);
  return 0;
}

int HcclCommInitRootInfoConfig(int ranks, const char* id, int rank, const Config* config, Group** group) {
  return checked([&] {
    if (is_any_capturing()) throw Misuse("a communicator is made inside a capture");
    if (setting("HCCL_HOST_SOCKET_PORT_RANGE").empty() || setting("HCCL_NPU_SOCKET_PORT_RANGE").empty())
      throw Misuse("another job has HCCL's fixed port");
    claim_name(config->name.data());
    claim_card(id);
    *group = new Group(id, rank, ranks);
    (*group)->meet("connect within HCCL_CONNECT_TIMEOUT", setting("HCCL_CONNECT_TIMEOUT", 120));
    // One buffer to send from, and one to receive into.
    (*group)->buffer_bytes = 2 * (int64_t{config->buffer_mib} << 20);
    if (!take_memory((*group)->buffer_bytes)) throw Misuse("the card has no room for HCCL's buffers");
  });
}

// The group stays, since a graph may still name it.
int HcclCommDestroy(Group* group) {
  take_memory(-group->buffer_bytes);
  return 0;
}

int HcclAllReduce(const void* input, void* output, int64_t count, int dtype, int reduction, Group* group,
                  Handle stream) {
  return transfer(stream, [=] {
    return group->all_reduce(input, output, count, number_of(dtype), reduction_of(reduction));
  });
}

int HcclReduceScatter(const void* input, void* output, int64_t count, int dtype, int reduction, Group* group,
                      Handle stream) {
  return transfer(stream, [=] {
    return group->reduce_scatter(input, output, count, number_of(dtype), reduction_of(reduction));
  });
}

int HcclAllGather(const void* input, void* output, int64_t count, int dtype, Group* group, Handle stream) {
  return transfer(stream, [=] { return group->all_gather(input, output, count * size_of(dtype)); });
}

int HcclBroadcast(void* values, int64_t count, int dtype, int root, Group* group, Handle stream) {
  return transfer(stream, [=] { return group->broadcast(values, values, count * size_of(dtype), root); });
}

int HcclSend(const void* input, int64_t count, int dtype, int peer, Group* group, Handle stream) {
  return transfer(stream, [=] { return group->send(input, count * size_of(dtype), peer); });
}

int HcclRecv(void* output, int64_t count, int dtype, int peer, Group* group, Handle stream) {
  return transfer(stream, [=] { return group->receive(output, count * size_of(dtype), peer); });
}

int HcclAlltoAll(const void* input, int64_t count, int dtype, void* output, int64_t /*count*/, int /*dtype*/,
                 Group* group, Handle stream) {
  return transfer(stream, [=] { return group->all_to_all(input, output, count * size_of(dtype)); });
}

int HcclAlltoAllV(const char* input, const int64_t* input_counts, const int64_t* input_starts, int dtype,
                  char* output, const int64_t* output_counts, const int64_t* output_starts, int /*dtype*/,
                  Group* group, Handle stream) {
  const int64_t size = size_of(dtype);
  std::vector<Transfer> parts;
  for (int peer = 0; peer < group->size(); ++peer) {
    parts.push_back(group->send(input + (input_starts[peer] * size), input_counts[peer] * size, peer));
    parts.push_back(group->receive(output + (output_starts[peer] * size), output_counts[peer] * size, peer));
  }
  parts.front().name = "all_to_all";
  return in_order(stream, [=] { submit(stream, parts); });
}

}  // extern "C"
}  // namespace stand_in::ascend
