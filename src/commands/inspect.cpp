#include "base/stop_signal.h"
#include "commands/commands.h"
#include "commands/options/sft_options.h"
#include "run/data_loader.h"

namespace onefold {
namespace {

struct InspectOptions {
  void declare(Parser& parser) {
    declare_model(parser, model);
    auto add = parser.section("Data");
    add("dataset", data.datasets, "Files or folders of rows, as for sft or dpo").required().names_a_path();
    declare_rows(add, data, /*of_sft=*/true);
    add("pairs", pairs, "Read the rows as dpo does (default: if the first is a pair that sft would refuse)");
    add("json", json,
        "Print input_ids and labels, as one JSON line per row; a pair has them under chosen and rejected");
    declare_text(parser, text);
    declare_device(parser, device);
  }

  ModelOptions model;
  TextOptions text;
  DeviceOptions device;  // unused, so that the options of a training command can be pasted
  DatasetOptions data;
  std::optional<bool> pairs;
  bool json = false;
};

Json ids_and_labels(const Example& example) {
  TokenIds labels = example.tokens;
  for (size_t i = 0; i < labels.size(); ++i) {
    if (example.is_target[i] == 0) labels[i] = kIgnoredLabel;
  }
  return {{"input_ids", plain_ids(example.tokens, example.images)}, {"labels", labels}};
}

std::string shown(const Example& example, const std::string& title, const Encoder& encoder) {
  std::string text = formatted("--- {}: {} tokens, {} trained ⟦like this⟧\n", title, example.length(),
                               std::count(example.is_target.begin() + 1, example.is_target.end(), 1));
  for (const Image& image : example.images) {
    text += formatted("--- {}: {} tokens, at {} x {} pixels\n",
                      image.path.empty() ? "an embedded image" : image.path, image.tokens(),
                      image.columns * image.token_side, image.rows * image.token_side);
  }
  for (auto begin = example.is_target.begin(); begin != example.is_target.end();) {
    const auto end = std::find(begin, example.is_target.end(), 1 - *begin);
    const auto ids = std::span(example.tokens).subspan(begin - example.is_target.begin(), end - begin);
    std::string piece = encoder.decode(ids, /*keep_special_tokens=*/true);
    if (const TokenIds plain = plain_ids(ids, example.images); piece.empty())
      piece = shape_text({plain.begin(), plain.end()});
    text += *begin == 0 ? piece : "⟦" + piece + "⟧";
    begin = end;
  }
  return text;
}

bool starts_with_a_pair(const InspectOptions& options, const ModelSource& source) {
  // A pipe has been read already.
  const auto is_pipe = [](const std::string& spec) { return fs::is_other(DataSpec::parse(spec).path); };
  if (std::ranges::any_of(options.data.datasets, is_pipe)) return false;
  RowAccess access = source.row_access(options.text);
  access.use = RowUse::kTraining;
  std::optional<bool> first;
  Rows(options.data.datasets, access).each([&](const Row& row) {
    if (!first && row.problem.empty()) first = is_pair(row.value);
  });
  return first == true;
}

void show_examples(Records<Example> examples, const InspectOptions& options, const Encoder& encoder,
                   Console& console) {
  keep_trainable(examples, options.data.max_length);
  for (int64_t i = 0; i < std::ssize(examples); ++i) {
    throw_if_stop_requested();
    const Json row = ids_and_labels(examples[i]);
    console.emit(row, options.json ? to_text(row) : shown(examples[i], std::to_string(i + 1), encoder));
  }
}

void show_pairs(Records<Pair> pairs, const InspectOptions& options, const Encoder& encoder,
                Console& console) {
  keep_trainable(pairs, options.data.max_length);
  for (int64_t i = 0; i < pairs.size(); ++i) {
    throw_if_stop_requested();
    const Pair pair = pairs[i];
    const Json row{{"chosen", ids_and_labels(pair.chosen)}, {"rejected", ids_and_labels(pair.rejected)}};
    console.emit(row, options.json ? to_text(row)
                                   : shown(pair.chosen, formatted("{}, chosen", i + 1), encoder) + "\n" +
                                         shown(pair.rejected, formatted("{}, rejected", i + 1), encoder));
  }
}

}  // namespace

void run_inspect(const Arguments& arguments, Host& host) {
  const auto [options, line] = parse<InspectOptions>(
      {"inspect", "--model Qwen/Qwen3-0.6B --dataset 'train.jsonl#3'"}, arguments, host.files);

  const ModelSource source(options.model, host.files, /*with_weights=*/false);
  const Encoder encoder = source.make_encoder(options.text, options.data.longest_text());
  const DataLoader loader(source, options.text, encoder, host.files);
  std::optional<Records<Example>> examples;
  try {
    if (options.pairs != true)
      examples = loader.examples(options.data.datasets, RowUse::kTraining, options.data.rules());
  } catch (const Refusal&) {
    if (options.pairs || !starts_with_a_pair(options, source)) throw;
  }
  if (examples) {
    show_examples(*examples, options, encoder, host.console);
  } else {
    show_pairs(loader.pairs(options.data.datasets, RowUse::kTraining, {}), options, encoder, host.console);
  }
}

}  // namespace onefold
