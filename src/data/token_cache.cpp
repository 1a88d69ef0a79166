#include "data/token_cache.h"

#include <chrono>

#include "base/error.h"
#include "base/log.h"

namespace onefold {
namespace {

constexpr auto kLongestUnused = std::chrono::days(30);
constexpr const char* kCacheExtension = ".tokens";

void delete_unused(const fs::path& folder) {
  std::error_code error;
  for (const auto& entry : fs::directory_iterator(folder, error)) {
    const bool is_ours = entry.path().extension() == kCacheExtension || ScratchFile::made(entry.path());
    const auto used = entry.last_write_time(error);
    if (is_ours && !error && used < fs::file_time_type::clock::now() - kLongestUnused)
      fs::remove(entry, error);
  }
}

// Other jobs may be writing the same file, or reading it.
std::shared_ptr<const RecordFile> write_records(const fs::path& folder,
                                                const std::optional<fs::path>& kept_as,
                                                const std::function<void(RecordWriter&)>& fill) {
  make_directories(folder);
  ScratchFile scratch(folder);
  RecordWriter writer(scratch.file());
  fill(writer);
  writer.finish();
  if (kept_as) scratch.keep_as(*kept_as);
  return std::make_shared<RecordFile>(File(kept_as.value_or(scratch.file().path()), File::Mode::kRead));
}

}  // namespace

std::shared_ptr<const RecordFile> cached_records(
    const fs::path& folder, const Json& key, const std::function<void(RecordWriter&)>& fill,
    const std::function<bool(const std::shared_ptr<const RecordFile>&)>& is_current) {
  const fs::path path = folder / (Checksum().add(to_text(key)).hex() + kCacheExtension);
  std::error_code ignored;
  auto records = RecordFile::open(path);
  if (records && (!is_current || is_current(records))) {
    fs::last_write_time(path, fs::file_time_type::clock::now(), ignored);
    detail("tokens   from the cache, {}", path.string());
    return records;
  }
  if (!records && fs::exists(path, ignored))
    warn("the cached {} is damaged; tokenising again", path.string());
  delete_unused(folder);
  try {
    return write_records(folder, path, fill);
  } catch (const Failure& error) {
    warn("the tokens are not cached: {}, or set ONEFOLD_CACHE to another folder", error.what());
    return uncached_records(fill);
  }
}

std::shared_ptr<const RecordFile> uncached_records(const std::function<void(RecordWriter&)>& fill) {
  return write_records(fs::temp_directory_path(), std::nullopt, fill);
}

}  // namespace onefold
