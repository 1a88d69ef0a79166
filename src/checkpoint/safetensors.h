#pragma once

#include <map>
#include <memory>

#include "base/files.h"
#include "parallel/region.h"

namespace onefold {

struct TensorInfo {
  int64_t bytes() const;

  DType dtype;
  Shape shape;
};

// Named tensors in one or more safetensors files. Headers are checked on opening; data is read on demand.
class TensorFiles {
 public:
  void open(const fs::path& path);

  bool contains(const std::string& name) const { return entries_.contains(name); }
  std::vector<std::string> names() const;
  const TensorInfo& info(const std::string& name) const { return entries_.at(name).info; }
  // A box of the tensor, and no other bytes.
  Tensor read(const std::string& name, const Shape& start, const Shape& shape) const;
  // A scalar is its own only row.
  Tensor read_rows(const std::string& name, Slice rows) const;
  // From now on the tensor seems to have this dtype, and its boxes come from `decode`.
  using Decode = std::function<Tensor(const Shape& start, const Shape& shape)>;
  void present_as(const std::string& name, DType dtype, Decode decode);
  void hide(const std::string& name) { entries_.erase(name); }
  // Of the names, and the first bytes of some of the tensors.
  std::string fingerprint() const;

 private:
  struct Entry {
    TensorInfo info;
    std::shared_ptr<File> file;
    int64_t offset;
    int64_t stored_bytes;
    Decode decode;
  };

  std::map<std::string, Entry> entries_;
};

// A tensor that is fetched a few rows at a time, when their turn comes, so that writing needs one small
// buffer.
struct TensorSource {
  static TensorSource of(std::string name, const Tensor& tensor);
  void for_each_part(const std::function<void(const Tensor&)>& use) const;

  std::string name;
  TensorInfo info;
  std::function<Tensor(Slice rows)> fetch;  // on any device, of any dtype
};

// Widest dtype first, so that every tensor is aligned for readers that map the file.
std::vector<TensorSource> in_writing_order(std::vector<TensorSource> tensors);
// Syncs the file, and returns its checksum.
std::string write_safetensors(const fs::path& path, std::vector<TensorSource> tensors);

}  // namespace onefold
