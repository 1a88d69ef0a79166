#pragma once

#include <map>
#include <memory>

#include "base/files.h"
#include "base/tensor.h"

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
  Tensor read(const std::string& name) const;

 private:
  struct Entry {
    TensorInfo info;
    std::shared_ptr<File> file;
    int64_t offset;
  };

  std::map<std::string, Entry> entries_;
};

// A tensor that is fetched only when its turn comes, so that writing holds one at a time.
struct TensorSource {
  static TensorSource of(std::string name, const Tensor& tensor);

  std::string name;
  TensorInfo info;
  std::function<Tensor()> fetch;  // on any device, of any dtype
};

// Returns the file's checksum.
std::string write_safetensors(const fs::path& path, std::vector<TensorSource> tensors);

}  // namespace onefold
