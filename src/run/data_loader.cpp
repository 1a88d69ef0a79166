#include "run/data_loader.h"

#include "base/log.h"
#include "base/stopwatch.h"
#include "data/first_rules.h"
#include "data/token_cache.h"

namespace onefold {
namespace {

constexpr int64_t kBytesSentAtOnce = int64_t{16} << 20U;
constexpr double kSecondsBetweenCounts = 10;
constexpr size_t kMostKeysNamed = 30;

// `file` is null but on the leader.
std::shared_ptr<const RecordFile> on_every_rank(std::shared_ptr<const RecordFile> file, const World& world) {
  const Json facts = world.from_leader([&] {
    return Json{{"path", file->path().string()}, {"checksum", file->checksum()}, {"size", file->size()}};
  });
  if (!world.leads()) file = RecordFile::open(facts["path"].get<std::string>());
  const bool needs_a_copy = !file || file->checksum() != facts["checksum"].get<std::string>();
  if (!world.any(needs_a_copy)) return file;

  std::optional<ScratchFile> copy;
  if (needs_a_copy) copy.emplace(fs::temp_directory_path());
  for (int64_t at = 0; at < facts["size"]; at += kBytesSentAtOnce) {
    const std::string part =
        world.from_leader([&] { return std::string(file->bytes_at(at, kBytesSentAtOnce)); });
    if (copy) copy->file().write(part);
  }
  return copy ? std::make_shared<RecordFile>(File(copy->file().path(), File::Mode::kRead)) : file;
}

template <typename T>
Records<T> with_warnings(Records<T> records) {
  for (const std::string& warning : records.source().warnings) warn("{}", warning);
  const std::vector<std::string>& unused = records.source().unused_keys;
  if (!unused.empty()) note("unused   keys of the rows: {}", joined(unused, ", "));
  return records;
}

}  // namespace

DataLoader::DataLoader(const ModelSource& source, const TextOptions& text, const Encoder& encoder,
                       Files& files, World world)
    : access_(source.row_access(text)),
      has_first_rules_(text.has_first_rules()),
      bad_rows_(text.bad_rows()),
      encoder_(encoder),
      files_(files),
      world_(std::move(world)) {}

RowAccess DataLoader::access_for(RowUse use) const {
  RowAccess access = access_;
  if (!has_first_rules_) access.use = use;
  return access;
}

Records<Example> DataLoader::examples(const std::vector<std::string>& specs, RowUse use,
                                      bool split_turns) const {
  const auto encode = [&](const Json& /*row*/, Fields& read, int64_t index, RecordWriter& writer) {
    for (Example& example : examples_of(read, encoder_, split_turns)) {
      example.row = index;
      writer.add(to_wire(example));
    }
  };
  return with_warnings(Records<Example>(load(specs, access_for(use), {"examples", split_turns}, encode)));
}

Records<Pair> DataLoader::pairs(const std::vector<std::string>& specs, RowUse use,
                                const PairRules& rules) const {
  const auto encode = [&](const Json& /*row*/, Fields& read, int64_t index, RecordWriter& writer) {
    Pair pair = pair_of(read, encoder_, rules);
    pair.row = index;
    writer.add(to_wire(pair));
  };
  const Json key{"pairs", rules.scores_whole, or_null(rules.padding)};
  return with_warnings(Records<Pair>(load(specs, access_for(use), key, encode)));
}

Records<Prompt> DataLoader::prompts(const std::vector<std::string>& specs, RowUse use,
                                    const PromptRules& rules) const {
  RowAccess access = access_for(use);
  access.own_keys = {rules.input_key, rules.label_key};
  const auto encode = [&](const Json& row, Fields& read, int64_t index, RecordWriter& writer) {
    writer.add(to_wire(prompt_of(row, read, index, encoder_, rules)));
    if (!rules.passes_on_columns) return;
    for (const std::string& key : read.unread()) read.read(key);
  };
  const Json key{"prompts",
                 rules.needs_label,
                 rules.refuses_weights,
                 rules.passes_on_columns,
                 rules.opens_episodes,
                 rules.needs_prompt,
                 rules.keeps_messages,
                 rules.tools};
  auto prompts = with_warnings(Records<Prompt>(load(specs, access, key, encode)));
  keep_short(prompts, rules.max_length);
  return prompts;
}

std::shared_ptr<const RecordFile> DataLoader::load(const std::vector<std::string>& specs,
                                                   const RowAccess& access, const Json& rules,
                                                   const EncodeRow& encode) const {
  if (!world_.leads()) return on_every_rank(nullptr, world_);
  const Rows rows(specs, access);
  const auto fill = [&](RecordWriter& writer) {
    Stopwatch watch;
    std::set<std::string> unused;
    RowCount count = for_each_row(rows, bad_rows_, [&](const Json& row, int64_t index) {
      const Json as_then = has_first_rules_ ? under_first_rules(row, access.own_keys) : Json();
      Fields read(has_first_rules_ ? as_then : row);
      encode(row, read, index, writer);
      for (const std::string& key : read.unread()) {
        if (unused.size() < kMostKeysNamed) unused.insert(to_text(key));
      }
      if (watch.seconds() < kSecondsBetweenCounts) return;
      note("tokenising: {} so far", counted(index + 1, "row"));
      watch = {};
    });
    count.unused_keys.assign(unused.begin(), unused.end());
    writer.add(to_wire(count));
  };
  const Json key{files_.build(),  rows.identity(), encoder_.identity(), rules, bad_rows_ == BadRows::kSkip,
                 has_first_rules_};
  return on_every_rank(cached_records(files_.cache_folder() / "tokens", key, fill), world_);
}

}  // namespace onefold
