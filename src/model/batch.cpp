#include "model/batch.h"

#include "base/error.h"
#include "device/backend.h"

namespace onefold {

namespace {

void add_positions_by_axis(const Segment& segment, Shape& positions) {
  auto image = segment.images.begin();
  int64_t lag = 0;
  for (int64_t token = segment.first_position; token < segment.first_position + std::ssize(segment.tokens);
       ++token) {
    for (; image != segment.images.end() && image->end_token() <= token; ++image)
      lag += position_lag({image, 1}, token);
    if (image == segment.images.end() || token < image->first_token) {
      positions.insert(positions.end(), 3, token - lag);
    } else {
      const int64_t start = image->first_token - lag;
      const int64_t within = token - image->first_token;
      positions.insert(positions.end(),
                       {start, start + (within / image->columns), start + (within % image->columns)});
    }
  }
}

// Those of `images` that lie in a range of their rows, which are then counted from `first`.
void add_rows_within(Slice range, const std::vector<Batch::ImageRows>& images, int64_t first,
                     std::vector<Batch::ImageRows>& kept) {
  for (const auto& [image, tokens, first_row] : images) {
    const int64_t begin = std::max(first_row, range.start);
    const int64_t end = std::min(first_row + tokens.length, range.end());
    if (begin < end)
      kept.push_back({image, {tokens.start + begin - first_row, end - begin}, first + begin - range.start});
  }
}

}  // namespace

int64_t position_lag(std::span<const Image> images, int64_t token) {
  int64_t lag = 0;
  for (const Image& image : images)
    lag += image.end_token() <= token ? image.tokens() - std::max(image.rows, image.columns) : 0;
  return lag;
}

Batch::Batch(const std::vector<Segment>& segments) {
  const bool has_axes =
      std::ranges::any_of(segments, [](const Segment& segment) { return !segment.images.empty(); });
  std::vector<int64_t> flat_tokens;
  std::vector<int64_t> flat_positions;
  std::vector<int64_t> lengths;
  for (const Segment& segment : segments) {
    const int64_t length = std::ssize(segment.tokens);
    if (has_axes) {
      add_positions_by_axis(segment, flat_positions);
      std::vector<ImageRows> in_sequence;
      for (const Image& image : segment.images)
        in_sequence.push_back({&image, {0, image.tokens()}, image.first_token});
      add_rows_within({segment.first_position, length}, in_sequence, std::ssize(flat_tokens), images);
    } else {
      for (int64_t i = 0; i < length; ++i) flat_positions.push_back(segment.first_position + i);
    }
    flat_tokens.insert(flat_tokens.end(), segment.tokens.begin(), segment.tokens.end());
    lengths.push_back(length);
    first_positions.push_back(segment.first_position);
  }
  for (const ImageRows& rows : images)
    std::fill_n(flat_tokens.begin() + rows.first_row, rows.tokens.length, 0);
  if (std::ranges::any_of(flat_tokens, [](int64_t token) { return token < 0; }))
    fail("a sequence has the tokens of an image, and not the image");
  const at::Device device = backend().device();
  tokens = to_tensor(flat_tokens, device);
  positions = to_tensor(flat_positions, device);
  if (has_axes) positions = positions.view({-1, 3});
  offsets = Offsets(lengths, device);
}

void Batch::key_dropout(const std::vector<RandomKey>& keys) {
  std::vector<int32_t> token_keys;
  for (int64_t segment = 0; segment < offsets.sequences(); ++segment) {
    for (int64_t i = 0; i < offsets.length(segment); ++i) {
      token_keys.push_back((keys[segment] / (first_positions[segment] + i)).bits32());
    }
  }
  dropout_keys = to_tensor(token_keys, tokens.device());
}

void Batch::keep_rows(int64_t first, int64_t count) {
  for (Tensor* rows : {&tokens, &positions, &dropout_keys}) {
    if (rows->defined()) *rows = rows->narrow(0, first, count);
  }
  add_rows_within({first, count}, std::exchange(images, {}), 0, images);
}

AttentionLayout Batch::attention_layout() const {
  std::vector<int64_t> key_lengths = first_positions;
  for (int64_t segment = 0; segment < offsets.sequences(); ++segment)
    key_lengths[segment] += offsets.length(segment);
  return {offsets, Offsets(key_lengths, tokens.device())};
}

}  // namespace onefold
