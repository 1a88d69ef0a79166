// NCCL, over the mailbox.

#include <array>
#include <cstdio>
#include <map>

#include "cuda/card.h"
#include "driver/mailbox.h"

namespace stand_in::cuda {
namespace {

constexpr int kInvalidUsage = 5;

struct UniqueId {
  std::array<char, 128> text;
};

struct Group {
  int depth = 0;
  Handle stream = nullptr;
  std::vector<Transfer> transfers;
};

thread_local Group group;

int64_t bytes_of(int64_t count, int type) {
  constexpr std::array kSizes{1, 1, 4, 4, 8, 8, 2, 4, 8, 2};
  return count * kSizes.at(type);
}

Number number_of(int type) {
  static const std::map<int, Number> numbers{
      {2, Number::kInt32}, {4, Number::kInt64}, {7, Number::kFloat}, {9, Number::kBFloat16}};
  if (!numbers.contains(type)) throw Misuse("no reduction of that type here");
  return numbers.at(type);
}

Reduction reduction_of(int operation) {
  if (operation != 0 && operation != 2) throw Misuse("no such reduction here");
  return operation == 0 ? Reduction::kSum : Reduction::kMax;
}

int submit_group() {
  if (group.depth > 0) return 0;
  return status_of(kInvalidUsage, [] { submit(group.stream, std::exchange(group.transfers, {})); });
}

int add_to_group(Handle stream, const auto& transfer) {
  group.stream = stream;
  const int status = status_of(kInvalidUsage, [&] { group.transfers.push_back(transfer()); });
  return status != 0 ? status : submit_group();
}

}  // namespace

extern "C" {

int ncclGetUniqueId(UniqueId* id) {
  *id = {};
  new_communicator_id().copy(id->text.data(), id->text.size() - 1);
  return 0;
}

int ncclCommInitRank(Communicator** peers, int size, UniqueId id, int rank) {
  return status_of(kInvalidUsage, [&] {
    if (is_any_capturing()) throw Misuse("a new communicator inside a capture");
    *peers = new Communicator(id.text.data(), rank, size);
    (*peers)->meet("init");
  });
}

int ncclCommInitRankConfig(Communicator** peers, int size, UniqueId id, int rank) {
  return ncclCommInitRank(peers, size, id, rank);
}

int ncclCommDestroy(Communicator* peers) {
  return status_of(kInvalidUsage, [&] { peers->meet("destroy"); });
}

STAND_IN_IDLE(ncclCommFinalize)
STAND_IN_IDLE(ncclCommAbort)
int ncclCommGetAsyncError(Communicator* /*peers*/, int* error) { return give(error, 0); }
int ncclCommCount(Communicator* peers, int* size) { return give(size, peers->size()); }
int ncclCommUserRank(Communicator* peers, int* rank) { return give(rank, peers->rank()); }

int ncclGroupStart() {
  ++group.depth;
  return 0;
}

int ncclGroupEnd() {
  --group.depth;
  return submit_group();
}

int ncclSend(const void* input, int64_t count, int type, int peer, Communicator* peers, Handle stream) {
  return add_to_group(stream, [&] { return peers->send(input, bytes_of(count, type), peer); });
}

int ncclRecv(void* output, int64_t count, int type, int peer, Communicator* peers, Handle stream) {
  return add_to_group(stream, [&] { return peers->receive(output, bytes_of(count, type), peer); });
}

int ncclBcast(void* data, int64_t count, int type, int root, Communicator* peers, Handle stream) {
  return add_to_group(stream, [&] { return peers->broadcast(data, data, bytes_of(count, type), root); });
}

int ncclAllGather(const void* input, void* output, int64_t count, int type, Communicator* peers,
                  Handle stream) {
  return add_to_group(stream, [&] { return peers->all_gather(input, output, bytes_of(count, type)); });
}

int ncclAlltoAll(const void* input, void* output, int64_t count, int type, Communicator* peers,
                 Handle stream) {
  return add_to_group(stream, [&] { return peers->all_to_all(input, output, bytes_of(count, type)); });
}

int ncclAllReduce(const void* input, void* output, int64_t count, int type, int operation,
                  Communicator* peers, Handle stream) {
  return add_to_group(stream, [&] {
    return peers->all_reduce(input, output, count, number_of(type), reduction_of(operation));
  });
}

int ncclReduceScatter(const void* input, void* output, int64_t count, int type, int operation,
                      Communicator* peers, Handle stream) {
  return add_to_group(stream, [&] {
    return peers->reduce_scatter(input, output, count, number_of(type), reduction_of(operation));
  });
}

}  // extern "C"
}  // namespace stand_in::cuda
