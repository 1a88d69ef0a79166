#include "mailbox.h"

#include <unistd.h>

#include <algorithm>
#include <bit>
#include <chrono>
#include <cstdio>
#include <cstring>
#include <fstream>
#include <thread>
#include <utility>

#include "memory.h"

namespace stand_in {
namespace {

thread_local std::vector<std::string> untaken;
thread_local std::chrono::seconds patience;

void wait_until(const std::string& path, bool exists, const std::string& what) {
  using std::chrono::microseconds;
  using std::chrono::steady_clock;
  const auto deadline = steady_clock::now() + patience;
  for (microseconds pause(50); (access(path.c_str(), F_OK) == 0) != exists;) {
    if (steady_clock::now() > deadline) throw Misuse("no peer came to " + what);
    std::this_thread::sleep_for(pause);
    pause = std::min(pause * 2, microseconds(3000));
  }
}

void carry_out(const std::vector<Transfer>& transfers, int64_t seconds = 0) {
  patience = std::chrono::seconds(seconds > 0 ? seconds : setting("STAND_IN_SECONDS", 120));
  untaken.clear();
  for (const Transfer& transfer : transfers)
    if (transfer.send) transfer.send();
  for (const Transfer& transfer : transfers)
    if (transfer.receive) transfer.receive();
  for (const std::string& path : untaken) wait_until(path, false, "take a message");
}

struct BFloat16 {
  explicit BFloat16(float value = 0) {
    const auto wide = std::bit_cast<uint32_t>(value);
    bits = (wide + 0x7fff + ((wide >> 16) & 1)) >> 16;
  }
  explicit operator float() const { return std::bit_cast<float>(uint32_t{bits} << 16); }

  uint16_t bits;
};

// Rounds after each part, as a ring does.
template <typename Stored, typename Wide = Stored>
void fold(const char* part, char* total, int64_t count, Reduction reduction) {
  const auto* terms = reinterpret_cast<const Stored*>(part);
  auto* results = reinterpret_cast<Stored*>(total);
  for (int64_t i = 0; i < count; ++i) {
    const auto left = static_cast<Wide>(results[i]);
    const auto right = static_cast<Wide>(terms[i]);
    results[i] = Stored(reduction == Reduction::kSum ? left + right : std::max(left, right));
  }
}

auto size_and_fold(Number number) {
  if (number == Number::kInt32) return std::pair(4, &fold<int32_t>);
  if (number == Number::kInt64) return std::pair(8, &fold<int64_t>);
  if (number == Number::kFloat) return std::pair(4, &fold<float>);
  return std::pair(2, &fold<BFloat16, float>);
}

}  // namespace

void submit(Handle stream, std::vector<Transfer> transfers) {
  if (transfers.empty()) return;
  Event event{"collective", transfers.front().name};
  for (const Transfer& transfer : transfers) event.bytes += transfer.bytes;
  submit(stream, Task{event, [transfers = std::move(transfers)] { carry_out(transfers); }});
}

std::string new_communicator_id() {
  return std::to_string(getpid()) + "_" + std::to_string(reinterpret_cast<uintptr_t>(new_handle()));
}

Communicator::Communicator(std::string id, int rank, int size)
    : id_(std::move(id)), rank_(rank), size_(size), posted_(size), taken_(size) {
  log({"communicator", "new", 0, std::to_string(size)});
}

std::string Communicator::path(int from, int to, int64_t number) const {
  return setting("STAND_IN_FOLDER") + "/mail." + id_ + "-" + std::to_string(from) + "-" + std::to_string(to) +
         "-" + std::to_string(number);
}

void Communicator::post(int peer, const std::string& call, const void* data, int64_t bytes) {
  const std::string name = path(rank_, peer, posted_.at(peer)++);
  const std::string draft = name + "~";
  (std::ofstream(draft) << call << ' ' << bytes << '\n')
      .write(on_host(data, bytes), keeps_values(bytes) ? bytes : 0);
  std::rename(draft.c_str(), name.c_str());
  untaken.push_back(name);
}

void Communicator::take(int peer, const std::string& call, void* data, int64_t bytes) {
  const std::string name = path(peer, rank_, taken_.at(peer)++);
  const std::string own = call + ' ' + std::to_string(bytes);
  wait_until(name, true, own);
  std::ifstream file(name);
  std::remove(name.c_str());
  std::string theirs;
  std::getline(file, theirs);
  if (theirs != own) throw Misuse("the collective '" + own + "' meets '" + theirs + "'");
  if (keeps_values(bytes)) file.read(on_host(data, bytes), bytes);
}

Transfer Communicator::send(const void* input, int64_t bytes, int peer) {
  return {"send", bytes, [=, this] { post(peer, "send", input, bytes); }};
}

Transfer Communicator::receive(void* output, int64_t bytes, int peer) {
  return {"receive", 0, nullptr, [=, this] { take(peer, "send", output, bytes); }};
}

Transfer Communicator::broadcast(const void* input, void* output, int64_t bytes, int root) {
  return {"broadcast", bytes,
          [=, this] {
            for (int peer = 0; peer < size_ && rank_ == root; ++peer) post(peer, "broadcast", input, bytes);
          },
          [=, this] { take(root, "broadcast", output, bytes); }};
}

Transfer Communicator::exchange(const std::string& call, const void* input, int64_t step, void* output,
                                int64_t bytes) {
  return {call, bytes * size_,
          [=, this] {
            for (int peer = 0; peer < size_; ++peer)
              post(peer, call, static_cast<const char*>(input) + (peer * step), bytes);
          },
          [=, this] {
            for (int peer = 0; peer < size_; ++peer)
              take(peer, call, static_cast<char*>(output) + (peer * bytes), bytes);
          }};
}

Transfer Communicator::all_gather(const void* input, void* output, int64_t bytes) {
  return exchange("all_gather", input, 0, output, bytes);
}

Transfer Communicator::all_to_all(const void* input, void* output, int64_t bytes) {
  return exchange("all_to_all", input, bytes, output, bytes);
}

Transfer Communicator::reduce(const std::string& call, const void* input, bool scatters, void* output,
                              int64_t count, Number number, Reduction reduction) {
  const int64_t bytes = count * size_and_fold(number).first;
  const std::string full_call = call + " of type " + std::to_string(static_cast<int>(number)) +
                                (reduction == Reduction::kSum ? " sum" : " max");
  return {call, scatters ? bytes * size_ : bytes,
          exchange(full_call, input, scatters ? bytes : 0, nullptr, bytes).send, [=, this] {
            take(0, full_call, output, bytes);
            std::vector<char> part(keeps_values(bytes) ? bytes : 0);
            for (int peer = 1; peer < size_; ++peer) {
              take(peer, full_call, part.data(), bytes);
              size_and_fold(number).second(part.data(), on_host(output), part.empty() ? 0 : count, reduction);
            }
          }};
}

Transfer Communicator::reduce_scatter(const void* input, void* output, int64_t count, Number number,
                                      Reduction reduction) {
  return reduce("reduce_scatter", input, true, output, count, number, reduction);
}

Transfer Communicator::all_reduce(const void* input, void* output, int64_t count, Number number,
                                  Reduction reduction) {
  return reduce("all_reduce", input, false, output, count, number, reduction);
}

void Communicator::meet(const std::string& occasion, int64_t seconds) {
  carry_out({exchange(occasion, nullptr, 0, nullptr, 0)}, seconds);
}

}  // namespace stand_in
