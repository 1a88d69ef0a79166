#include "run/data_loader.h"

#include "base/log.h"
#include "base/stopwatch.h"
#include "data/first_rules.h"
#include "data/placeholders.h"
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

void report_on(const RowCount& count) {
  for (const std::string& warning : count.warnings) warn("{}", warning);
  for (const auto& [name, rows] : count.placeholders) {
    warn("{{{{{0}}}}} is left in {1}, and the model will see it as it is; pass --model-{0}", name,
         counted(rows, "row"));
  }
  if (!count.unused_keys.empty()) note("unused   keys of the rows: {}", joined(count.unused_keys, ", "));
  if (!count.an_image_file.empty() && stamp_of(count.an_image_file).empty()) {
    refuse(
        "this host cannot see the image {}; give every host the images under the same path, or embed them in "
        "Parquet",
        count.an_image_file);
  }
}

Images images_of(const Pair& pair) {
  Images both = pair.chosen.images;
  both.insert(both.end(), pair.rejected.images.begin(), pair.rejected.images.end());
  return both;
}
const Images& images_of(const auto& item) { return item.images; }

// A row may have been skipped for an image that is there now.
template <typename T>
bool has_current_images(const std::shared_ptr<const RecordFile>& file) {
  const Records<T> records(file);
  bool is_current = std::ranges::all_of(records.source().unread_images,
                                        [](const auto& then) { return stamp_of(then.first) == then.second; });
  if (!is_current || records.source().an_image_file.empty()) return is_current;
  records.each([&](const T& item) {
    for (const Image& image : images_of(item))
      is_current &= image.path.empty() || image.stamp == stamp_of(image.path);
  });
  return is_current;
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

template <typename T>
Records<T> DataLoader::load(const std::vector<std::string>& specs, const RowAccess& access, const Json& rules,
                            const auto& encode) const {
  std::shared_ptr<const RecordFile> file;
  if (world_.leads()) {
    const Rows rows(specs, access);
    const auto fill = [&](RecordWriter& writer) {
      writer.add(to_wire(encode_rows(rows, access, [&](const Json& row, Fields& read, int64_t index) {
        Images images;
        for (const T& item : encode(row, read, index)) {
          writer.add(to_wire(item));
          std::ranges::copy(images_of(item), std::back_inserter(images));
        }
        return images;
      })));
    };
    if (access.most_rows) {
      file = uncached_records(fill);
    } else {
      const Json key{
          files_.build(),  rows.identity(), encoder_.identity(), rules, bad_rows_ == BadRows::kSkip,
          has_first_rules_};
      file = cached_records(files_.cache_folder() / "tokens", key, fill, has_current_images<T>);
    }
  }
  Records<T> records(on_every_rank(file, world_));
  report_on(records.source());
  return records;
}

RowCount DataLoader::encode_rows(const Rows& rows, const RowAccess& access, const EncodeRow& encode) const {
  Stopwatch watch;
  std::set<std::string> unused;
  std::map<std::string, int64_t> placeholders;
  int64_t largest_image = 0;
  std::string an_image_file;
  RowCount count = for_each_row(rows, bad_rows_, [&](const Row& row, int64_t index) {
    if (access.most_rows && watch.seconds() > kSecondsBetweenCounts) return;
    const Json as_then = has_first_rules_ ? under_first_rules(row.value, access.own_keys) : Json();
    Fields read(has_first_rules_ ? as_then : row.value, row.folder);
    for (const Image& image : encode(row.value, read, index)) {
      largest_image = std::max(largest_image, image.tokens());
      if (an_image_file.empty()) an_image_file = image.path;
    }
    for (const std::string& name : placeholders_in(row.value)) ++placeholders[name];
    for (const std::string& key : read.unread()) {
      if (unused.size() < kMostKeysNamed) unused.insert(to_text(key));
    }
    if (access.most_rows || watch.seconds() < kSecondsBetweenCounts) return;
    note("tokenising: {} so far", counted(index + 1, "row"));
    watch = {};
  });
  return {count.rows,
          count.warnings,
          {unused.begin(), unused.end()},
          encoder_.images().unread(),
          largest_image,
          an_image_file,
          placeholders};
}

Records<Example> DataLoader::examples(const std::vector<std::string>& specs, RowUse use,
                                      const ExampleRules& rules) const {
  const auto encode = [&](const Json& /*row*/, Fields& read, int64_t index) {
    std::vector<Example> examples = examples_of(read, encoder_, rules);
    for (Example& example : examples) example.row = index;
    return examples;
  };
  return load<Example>(specs, access_for(use),
                       {"examples", rules.split_turns, rules.trained_tokens, or_null(rules.cut_at)}, encode);
}

Records<Pair> DataLoader::pairs(const std::vector<std::string>& specs, RowUse use,
                                const PairRules& rules) const {
  const auto encode = [&](const Json& /*row*/, Fields& read, int64_t index) {
    Pair pair = pair_of(read, encoder_, rules);
    pair.row = index;
    return std::array{std::move(pair)};
  };
  const Json key{"pairs", rules.scores_whole, or_null(rules.padding)};
  return load<Pair>(specs, access_for(use), key, encode);
}

Records<Prompt> DataLoader::prompts(const std::vector<std::string>& specs, RowUse use,
                                    const PromptRules& rules) const {
  RowAccess access = access_for(use);
  access.own_keys = {rules.input_key, rules.label_key};
  const auto encode = [&](const Json& row, Fields& read, int64_t index) {
    std::array prompt{prompt_of(row, read, index, encoder_, rules)};
    if (!rules.passes_on_columns) return prompt;
    for (const std::string& key : read.unread()) read.read(key);
    return prompt;
  };
  const Json key{"prompts",
                 rules.needs_label,
                 rules.refuses_weights,
                 rules.passes_on_columns,
                 rules.opens_episodes,
                 rules.needs_prompt,
                 rules.keeps_messages,
                 rules.tools};
  auto prompts = load<Prompt>(specs, access, key, encode);
  keep_short(prompts, rules.max_length);
  return prompts;
}

}  // namespace onefold
