#include "run/sft_data.h"

#include <numeric>

#include "base/log.h"

namespace onefold {

SftData load_sft_data(const DatasetOptions& options, const TextOptions& text, const ModelSource& source,
                      const World& world, Files& files) {
  const int64_t max_length = options.max_length.value_or(kDefaultMaxLength);
  const Encoder encoder = source.make_encoder(text, options.longest_text());
  const DataLoader loader(source, text, encoder, files, world);
  const auto read = [&](const std::vector<std::string>& specs, RowUse use) {
    return loader.examples(specs, use, options.rules());
  };
  SftData data{{options, source.options().seed, read}};
  data.stop_tokens = encoder.stop_tokens();

  std::vector<int64_t> lengths;
  lengths.reserve(data.training.size());
  data.training.each([&](const Example& example) { lengths.push_back(example.length()); });
  warn_if_beyond_context(std::ranges::max(lengths), source.spec().max_positions);
  if (options.packing) data.packs = pack_by_best_fit(lengths, max_length);
  data.longest_sample = options.packing ? max_length : std::ranges::max(lengths);
  note("data     {}{}, {} tokens{}", counted(std::ssize(lengths), "row"),
       options.packing ? " in " + counted(std::ssize(data.packs), "pack") : "",
       std::accumulate(lengths.begin(), lengths.end(), int64_t{0}),
       data.validation ? formatted("; {} for validation", counted(data.validation->size(), "row")) : "");
  if (encoder.has_tokenizer())
    note("sample   the first row trains {}", trained_text(data.training[0], encoder));
  return data;
}

}  // namespace onefold
