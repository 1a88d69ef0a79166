#pragma once

#include <atomic>
#include <memory>

#include "base/files.h"
#include "base/hash.h"
#include "base/shared_bytes.h"

namespace onefold {

// Writes records of bytes, each after its length, and last a checksum of them all.
class RecordWriter {
 public:
  explicit RecordWriter(File& file) : file_(file) {}

  void add(std::string_view record);
  void finish();

 private:
  void flush();

  File& file_;
  std::string pending_;
  Checksum checksum_;
};

// Such a file, mapped. It may be deleted meanwhile. Few of its pages stay resident, however many are read.
class RecordFile final : public ByteSource {
 public:
  // Null if the file is missing, cut off or damaged.
  static std::shared_ptr<const RecordFile> open(const fs::path& path);

  explicit RecordFile(const File& file);
  ~RecordFile() override;

  const fs::path& path() const { return path_; }
  int64_t size() const { return std::ssize(bytes_); }
  std::string_view checksum() const;

  // Where each record starts. Its bytes follow its length.
  std::vector<int64_t> offsets() const;
  std::string_view record_at(int64_t offset) const;
  std::string_view bytes_at(int64_t offset, int64_t count) const override;

 private:
  fs::path path_;
  std::span<char> bytes_;
  mutable std::atomic<int64_t> touched_bytes_ = 0;
};

}  // namespace onefold
