#pragma once

#include <memory>
#include <random>

#include "data/data_file.h"
#include "data/data_spec.h"
#include "data/json_rows.h"
#include "data/placeholders.h"

namespace onefold {

constexpr int64_t kUsualDataSeed = 42;

// Which of a folder's files are read.
enum class RowUse : uint8_t { kAny, kTraining, kHeldOut };

// How rows are found and read.
struct RowAccess {
  // `hints` is for the host: see Rows::open.
  std::function<std::unique_ptr<DataFile>(const fs::path&, const Json& hints)> open;
  std::function<std::vector<fs::path>(const std::string& id)> files_on_hub;
  std::string encoding;               // of files with no byte-order mark; UTF-8 if empty
  std::vector<std::string> own_keys;  // that the user has named, by which a table's header is known too
  Placeholders placeholders;
  RowUse use = RowUse::kAny;
  std::optional<int64_t> sample_seed = kUsualDataSeed;  // with none, "#N" takes the first rows
  std::optional<int64_t> most_rows;                     // of each spec, from its start
};

// The rows that some specs name, one after another. They are read anew each time, and never held.
class Rows {
 public:
  Rows(const std::vector<std::string>& specs, RowAccess access);

  void each(const std::function<void(const Row&)>& use) const;
  // Changes with anything that could change a row. It reads every byte of the files.
  Json identity() const;

 private:
  struct Source {
    std::string name;
    fs::path path;
    std::shared_ptr<ScratchFile> copy;  // of a pipe, which can be read only once
  };
  struct Selection {
    std::string text;
    DataSpec spec;
    std::vector<Source> sources;
  };

  std::vector<Source> sources_of(const std::string& name) const;
  std::vector<Source> sources_in(const fs::path& folder) const;
  std::string lack_of_known_columns(const Source& source) const;
  std::unique_ptr<DataFile> open(const Source& source) const;
  void read(const Selection& selection, const TakeRow& take) const;
  void select(const Selection& selection, std::mt19937& random, const std::function<void(Row)>& use) const;

  RowAccess access_;
  std::vector<Selection> selections_;
};

}  // namespace onefold
