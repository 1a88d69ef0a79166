// Collectives between the processes of one host, through files in $STAND_IN_FOLDER. Stricter than a vendor's:
// a call holds the host until its peers have made theirs, for $STAND_IN_SECONDS at most, and calls that do
// not match are a Misuse where the real ones would hang or corrupt.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "streams.h"

namespace stand_in {

enum class Number : uint8_t { kInt32, kInt64, kFloat, kBFloat16 };
enum class Reduction : uint8_t { kSum, kMax };

// A call in two halves, so that a group of calls can send everything before it receives anything.
struct Transfer {
  std::string name;
  int64_t bytes = 0;
  std::function<void()> send;
  std::function<void()> receive;
};

// They count as one collective.
void submit(Handle stream, std::vector<Transfer> transfers);

// What one rank gives its peers to form a Communicator. Shorter than 32 characters.
std::string new_communicator_id();

class Communicator {
 public:
  Communicator(std::string id, int rank, int size);

  int rank() const { return rank_; }
  int size() const { return size_; }

  Transfer send(const void* input, int64_t bytes, int peer);
  Transfer receive(void* output, int64_t bytes, int peer);
  Transfer broadcast(const void* input, void* output, int64_t bytes, int root);
  // Here `bytes` and `count` are those of one rank's part.
  Transfer all_gather(const void* input, void* output, int64_t bytes);
  Transfer all_to_all(const void* input, void* output, int64_t bytes);
  Transfer reduce_scatter(const void* input, void* output, int64_t count, Number number, Reduction reduction);
  Transfer all_reduce(const void* input, void* output, int64_t count, Number number, Reduction reduction);
  // Returns when all ranks have called it. They have that many `seconds`, if it is not 0.
  void meet(const std::string& occasion, int64_t seconds = 0);

 private:
  std::string path(int from, int to, int64_t number) const;
  void post(int peer, const std::string& call, const void* data, int64_t bytes);
  void take(int peer, const std::string& call, void* data, int64_t bytes);
  // Rank r gets `bytes` from `input + r * step` of every rank, in their order.
  Transfer exchange(const std::string& call, const void* input, int64_t step, void* output, int64_t bytes);
  Transfer reduce(const std::string& call, const void* input, bool scatters, void* output, int64_t count,
                  Number number, Reduction reduction);

  std::string id_;
  int rank_;
  int size_;
  std::vector<int64_t> posted_;  // by peer
  std::vector<int64_t> taken_;
};

}  // namespace stand_in
