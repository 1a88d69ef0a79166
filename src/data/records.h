#pragma once

#include "base/wire.h"
#include "data/bad_rows.h"
#include "data/record_file.h"

namespace onefold {

// Some of the encoded rows in a file, whose last record is their RowCount. Each is decoded when it is used.
template <typename T>
class Records {
 public:
  explicit Records(std::shared_ptr<const RecordFile> file)
      : file_(std::move(file)), offsets_(file_->offsets()) {
    source_ = from_wire<RowCount>(file_->record_at(offsets_.back()));
    offsets_.pop_back();
  }

  const RowCount& source() const { return source_; }
  int64_t size() const { return std::ssize(offsets_); }
  bool empty() const { return offsets_.empty(); }
  T operator[](int64_t index) const { return at_offset(offsets_[index]); }

  void each(const std::function<void(const T&)>& use) const {
    for (const int64_t offset : offsets_) use(at_offset(offset));
  }

  std::vector<T> all() const {
    std::vector<T> items;
    each([&](const T& item) { items.push_back(item); });
    return items;
  }

  Records none() const {
    Records copy = *this;
    copy.offsets_ = {};
    return copy;
  }

  void drop_if(const std::function<bool(const T&)>& predicate) {
    std::erase_if(offsets_, [&](int64_t offset) { return predicate(at_offset(offset)); });
  }

 private:
  T at_offset(int64_t offset) const {
    return WireReader(file_->record_at(offset), file_, offset + int64_t{sizeof(int64_t)}).read<T>();
  }

  std::shared_ptr<const RecordFile> file_;
  std::vector<int64_t> offsets_;
  RowCount source_;
};

}  // namespace onefold
