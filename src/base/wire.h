#pragma once

#include <map>
#include <tuple>
#include <utility>

#include "base/error.h"
#include "base/json.h"
#include "base/shared_bytes.h"

namespace onefold {

// Values as bytes, for the ranks and the token cache. No other build reads them, so there is no version.
// A struct takes part through `static auto fields(auto& self) { return std::tie(...); }`.

template <typename T>
concept PlainBytes = std::is_trivially_copyable_v<T>;

template <typename T>
concept PlainArray = PlainBytes<std::remove_pointer_t<decltype(std::declval<T&>().data())>>;

template <typename T>
concept HasFields = requires(T& value) { T::fields(value); };

class WireWriter {
 public:
  template <typename T>
  void write(const T& value) {
    if constexpr (PlainBytes<T>) {
      write_bytes(&value, sizeof(value));
    } else if constexpr (HasFields<T>) {
      std::apply([this](const auto&... fields) { (this->write(fields), ...); }, T::fields(value));
    } else if constexpr (std::is_same_v<T, Json>) {
      write(Json::to_cbor(value));
    } else if constexpr (PlainArray<T>) {
      write(value.size());
      write_bytes(value.data(), value.size() * sizeof(value[0]));
    } else if constexpr (requires { value.second; }) {
      write(value.first);
      write(value.second);
    } else {
      write(value.size());
      for (const auto& item : value) write(item);
    }
  }

  // Each is written once, however many values hold it.
  void write(const SharedBytes& value) {
    const auto [entry, is_new] = shared_.try_emplace(value.place(), shared_.size());
    write(entry->second);
    if (!is_new) return;
    const std::string_view bytes = value.view();
    write(bytes.size());
    write_bytes(bytes.data(), bytes.size());
  }

  std::string take() { return std::move(bytes_); }

 private:
  // Inlined, it makes GCC 12 warn of an overflow that cannot happen.
  [[gnu::noinline]] void write_bytes(const void* source, size_t count) {
    bytes_.append(static_cast<const char*>(source), count);
  }

  std::string bytes_;
  std::map<std::pair<const void*, int64_t>, size_t> shared_;
};

class WireReader {
 public:
  // If the bytes are at an `offset` of some `source`, SharedBytes stay there.
  explicit WireReader(std::string_view bytes, std::shared_ptr<const ByteSource> source = {},
                      int64_t offset = 0)
      : rest_(bytes), source_(std::move(source)), end_(offset + std::ssize(bytes)) {}

  template <typename T>
  T read() {
    T value{};
    read_into(value);
    return value;
  }

 private:
  template <typename T>
  void read_into(T& value) {
    if constexpr (PlainBytes<T>) {
      read_bytes(&value, sizeof(value));
    } else if constexpr (HasFields<T>) {
      std::apply([this](auto&... fields) { (this->read_into(fields), ...); }, T::fields(value));
    } else if constexpr (std::is_same_v<T, Json>) {
      value = Json::from_cbor(read<std::vector<uint8_t>>());
    } else if constexpr (PlainArray<T>) {
      value.resize(read<size_t>());
      read_bytes(value.data(), value.size() * sizeof(value[0]));
    } else if constexpr (requires { value.second; }) {
      read_into(value.first);
      read_into(value.second);
    } else if constexpr (requires { typename T::mapped_type; }) {
      for (auto left = read<size_t>(); left > 0; --left) read_into(value[read<typename T::key_type>()]);
    } else {
      value.resize(read<size_t>());
      for (auto& item : value) read_into(item);
    }
  }

  void read_into(SharedBytes& value) {
    const auto number = read<size_t>();
    if (number == shared_.size()) {
      const std::string_view bytes = next(read<size_t>());
      shared_.push_back(
          source_ ? SharedBytes(source_, end_ - std::ssize(rest_) - std::ssize(bytes), std::ssize(bytes))
                  : SharedBytes(std::string(bytes)));
    }
    value = shared_.at(number);
  }

  std::string_view next(size_t count) {
    if (rest_.size() < count) fail("a message from another rank ends early");
    return std::exchange(rest_, rest_.substr(count)).substr(0, count);
  }
  void read_bytes(void* destination, size_t count) {
    next(count).copy(static_cast<char*>(destination), count);
  }

  std::string_view rest_;
  std::shared_ptr<const ByteSource> source_;
  int64_t end_;
  std::vector<SharedBytes> shared_;
};

template <typename T>
std::string to_wire(const T& value) {
  WireWriter writer;
  writer.write(value);
  return writer.take();
}

template <typename T>
T from_wire(std::string_view bytes) {
  return WireReader(bytes).read<T>();
}

}  // namespace onefold
