#include "data/rows.h"

#include <algorithm>
#include <bit>
#include <limits>
#include <set>

#include "base/error.h"
#include "base/log.h"
#include "base/random.h"
#include "base/stop_signal.h"
#include "data/keys.h"

namespace onefold {
namespace {

constexpr const char* kFormats = "JSON, JSON Lines, CSV, TSV or Parquet";

std::set<fs::path> data_files_in(const fs::path& folder) {
  // What the datasets library saves beside its rows.
  const bool is_saved_data_set =
      fs::exists(folder / "dataset_info.json") && fs::exists(folder / "state.json");
  std::set<fs::path> files;
  for (const auto& entry : fs::directory_iterator(folder)) {
    const fs::path& file = entry.path();
    if (file.filename().string().starts_with('.') || entry.is_directory()) continue;
    if (is_saved_data_set ? file.extension() == ".arrow" : is_named_as_data(file)) files.insert(file);
  }
  return files;
}

// Says which files it leaves out.
std::set<fs::path> files_for(RowUse use, const fs::path& folder, const std::set<fs::path>& files) {
  const auto of_splits = [&](std::initializer_list<Split> splits) {
    std::set<fs::path> found = files;
    std::erase_if(found,
                  [&](const fs::path& file) { return std::ranges::count(splits, split_of(file)) == 0; });
    return found;
  };
  std::set<fs::path> chosen = files;
  if (use == RowUse::kTraining) chosen = of_splits({Split::kTraining, Split::kUnnamed});
  if (use == RowUse::kHeldOut) {
    for (const Split split : {Split::kValidation, Split::kTest, Split::kUnnamed, Split::kTraining}) {
      chosen = of_splits({split});
      if (!chosen.empty()) break;
    }
  }
  if (chosen.empty())
    refuse("{} holds only test and validation files; to train on one, name it", folder.string());
  std::vector<std::string> others;
  for (const fs::path& file : files) {
    if (!chosen.contains(file)) others.push_back(file.filename());
  }
  if (!others.empty()) {
    note("data     {} without {}, {}; name a file to read it anyway", folder.string(), joined(others, ", "),
         use == RowUse::kTraining ? "since test and validation files are not trained on"
                                  : "which are of another split");
  }
  return chosen;
}

// One flag per row. NumPy's RandomState.permutation, to the bit, so that the rows are those that ms-swift
// takes.
std::vector<bool> random_rows(int64_t size, int64_t count, std::mt19937& random) {
  std::vector<int64_t> order = identity_permutation(size);
  for (uint64_t last = size - 1; last > 0; --last) {
    uint64_t other = last + 1;
    while (other > last) other = random() & (std::bit_ceil(last + 1) - 1);
    std::swap(order[last], order[other]);
  }
  std::vector<bool> is_taken(size);
  for (const int64_t row : std::span(order).first(count)) is_taken[row] = true;
  return is_taken;
}

std::string name_without_format(const fs::path& file) {
  return (lowercased(file.extension().string()) == ".gz" ? file.stem() : file).stem();
}

void read_table(DataFile& file, const std::string& name, const TakeRow& take) {
  for (auto rows = file.next_rows(); !rows.empty(); rows = file.next_rows()) {
    for (TableRow& row : rows) {
      std::string location = name + " " + row.place;
      if (!take(row.problem.empty() ? parse_json_row(std::move(row.json), std::move(location))
                                    : Row{{}, std::move(location), std::move(row.problem)})) {
        return;
      }
    }
  }
}

}  // namespace

Rows::Rows(const std::vector<std::string>& specs, RowAccess access) : access_(std::move(access)) {
  for (const std::string& text : specs) {
    DataSpec spec = DataSpec::parse(text);
    if (const auto& most = access_.most_rows; most && spec.begin.value_or(0) >= 0) {
      const int64_t end = spec.begin.value_or(0) + std::min(*most, spec.count.value_or(*most));
      spec.end = spec.end.value_or(-1) < 0 ? end : std::min(end, spec.end.value_or(end));
      spec.count.reset();
    }
    selections_.push_back({text, spec, sources_of(spec.path)});
  }
}

std::vector<Rows::Source> Rows::sources_of(const std::string& name) const {
  if (fs::is_directory(name)) return sources_in(name);
  if (fs::is_regular_file(name)) return {{name, name}};
  if (fs::exists(name)) {
    const auto copy = std::make_shared<ScratchFile>(fs::temp_directory_path());
    File(name, File::Mode::kRead).read_in_parts([&](std::string_view part) {
      throw_if_stop_requested();
      copy->file().write(part);
    });
    return {{name, copy->file().path(), copy}};
  }
  if (!access_.files_on_hub || !could_be_hub_id(name) || fs::exists(fs::path(name).parent_path()))
    refuse("{} does not exist; pass a file of {}, or a folder of them", name, kFormats);
  std::vector<Source> sources;
  try {
    const std::vector<fs::path> files = access_.files_on_hub(name);
    for (const fs::path& file : std::set(files.begin(), files.end())) sources.push_back({file, file});
  } catch (const Refusal& error) {
    refuse("{} does not exist here, and {}", name, error.what());
  }
  return sources;
}

// Beside JSON files, those of other formats are often their originals, or notes.
std::vector<Rows::Source> Rows::sources_in(const fs::path& folder) const {
  std::set<fs::path> files = data_files_in(folder);
  if (files.empty()) {
    refuse("{} has no rows in {} files; pass the folder that holds them, since subfolders are not read",
           folder.string(), kFormats);
  }
  files = files_for(access_.use, folder, files);
  std::set<std::string> in_json;
  for (const fs::path& file : files) {
    if (is_named_as_json(file)) in_json.insert(name_without_format(file));
  }
  std::vector<Source> sources;
  for (const fs::path& file : files) {
    std::string reason;
    if (!in_json.empty() && !is_named_as_json(file)) {
      reason = in_json.contains(name_without_format(file))
                   ? file.string() + " has the name of a JSON file beside it; to read both, name each"
                   : lack_of_known_columns({file, file});
    }
    if (reason.empty()) {
      sources.push_back({file, file});
    } else {
      warn("passing over a file: {}", reason);
    }
  }
  return sources;
}

// Empty if it has one. A file that is damaged is refused.
std::string Rows::lack_of_known_columns(const Source& source) const {
  try {
    open(source);
    return "";
  } catch (const UnknownColumns& error) {
    return error.what();
  }
}

std::unique_ptr<DataFile> Rows::open(const Source& source) const {
  std::vector<std::string> columns = access_.own_keys;
  columns.insert(columns.end(), kPromptKeys.begin(), kPromptKeys.end());
  columns.emplace_back("chosen");
  columns.insert(columns.end(), kLabelKeys.begin(), kLabelKeys.end());
  return access_.open(source.path, {{"name", source.name},
                                    {"encoding", access_.encoding},
                                    {"columns", columns},
                                    {"nested_columns", kNestedKeys},
                                    {"largest_row", kLargestRowBytes}});
}

void Rows::read(const Selection& selection, const TakeRow& take) const {
  bool wants_more = true;
  for (const Source& source : selection.sources) {
    const TakeRow pass_on = [&, folder = fs::absolute(source.name).parent_path()](Row row) {
      throw_if_stop_requested();
      row.folder = folder;
      return wants_more = take(std::move(row));
    };
    const std::unique_ptr<DataFile> file = open(source);
    if (file->is_table()) {
      read_table(*file, source.name, pass_on);
    } else {
      read_json_rows([&] { return file->next_text(); }, source.name, pass_on);
    }
    if (!wants_more) return;
  }
}

void Rows::select(const Selection& selection, std::mt19937& random,
                  const std::function<void(Row)>& use) const {
  constexpr int64_t kAll = std::numeric_limits<int64_t>::max();
  const DataSpec& spec = selection.spec;
  int64_t size = 0;
  const auto count_rows = [&] {
    if (size == 0) read(selection, [&](const Row& /*row*/) { return ++size > 0; });
    return size;
  };
  const auto from_start = [&](int64_t bound) { return bound < 0 ? bound + count_rows() : bound; };
  const int64_t begin = from_start(spec.begin.value_or(0));
  const int64_t end = from_start(spec.end.value_or(kAll));

  // Whole copies of the slice, and then a sample of it.
  int64_t taken = 0;
  do {
    std::vector<bool> is_taken;
    if (spec.count && access_.sample_seed) {
      const int64_t sliced = std::min(end, count_rows()) - std::max<int64_t>(0, begin);
      if (*spec.count - taken < sliced) is_taken = random_rows(sliced, *spec.count - taken, random);
    }
    int64_t index = 0;
    read(selection, [&](Row row) {
      if (index >= begin && index < end &&
          (is_taken.empty() || is_taken.at(index - std::max<int64_t>(0, begin)))) {
        use(std::move(row));
        ++taken;
      }
      return ++index < end && taken < spec.count.value_or(kAll);
    });
    if (index == 0) refuse("{} has no rows; pass {} with at least one", spec.path, kFormats);
    if (taken == 0)
      refuse("{} selects none of the {}; widen the slice", selection.text, counted(count_rows(), "row"));
  } while (taken < spec.count.value_or(0));
}

void Rows::each(const std::function<void(const Row&)>& use) const {
  std::mt19937 random(access_.sample_seed.value_or(0));
  for (const Selection& selection : selections_) {
    select(selection, random, [&](Row row) {
      access_.placeholders.fill(row.value);
      use(row);
    });
  }
}

Json Rows::identity() const {
  Json parts{access_.encoding, access_.own_keys, access_.placeholders.name, access_.placeholders.author,
             or_null(access_.sample_seed)};
  for (const auto& [text, spec, sources] : selections_) {
    parts.push_back({or_null(spec.begin), or_null(spec.end), or_null(spec.count)});
    // The name too, since warnings that quote it are kept with the tokens.
    for (const Source& source : sources)
      parts.push_back({fs::absolute(source.name).string(), file_checksum(source.path)});
  }
  return parts;
}

}  // namespace onefold
