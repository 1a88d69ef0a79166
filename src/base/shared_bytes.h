#pragma once

#include <memory>
#include <string>
#include <string_view>

#include "base/interface.h"

namespace onefold {

class ByteSource : public Interface {
 public:
  virtual std::string_view bytes_at(int64_t offset, int64_t count) const = 0;
};

// Bytes that are never copied with their holder. Those of a mapped file take no memory until they are read.
class SharedBytes {
 public:
  SharedBytes() = default;
  explicit SharedBytes(std::string bytes)
      : size_(std::ssize(bytes)), source_(std::make_shared<InMemory>(std::move(bytes))) {}
  SharedBytes(std::shared_ptr<const ByteSource> source, int64_t offset, int64_t size)
      : size_(size), offset_(offset), source_(std::move(source)) {}

  std::string_view view() const { return size_ == 0 ? "" : source_->bytes_at(offset_, size_); }
  // The same for all copies.
  std::pair<const void*, int64_t> place() const { return {source_.get(), offset_}; }

 private:
  struct InMemory final : ByteSource {
    explicit InMemory(std::string given) : bytes(std::move(given)) {}
    std::string_view bytes_at(int64_t offset, int64_t count) const override {
      return std::string_view(bytes).substr(offset, count);
    }

    std::string bytes;
  };

  int64_t size_ = 0;
  int64_t offset_ = 0;
  std::shared_ptr<const ByteSource> source_;
};

}  // namespace onefold
