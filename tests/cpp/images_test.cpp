#include <gtest/gtest.h>

#include "base/wire.h"
#include "data/pixel_loader.h"
#include "model/batch.h"
#include "support.h"

namespace onefold::testing {
namespace {

using ImagesTest = CpuTest;

Image image_of(const std::string& bytes, int64_t rows, int64_t columns) {
  return {.digest = hash_of(bytes),
          .rows = rows,
          .columns = columns,
          .token_side = 1,
          .placeholder = 9,
          .bytes = SharedBytes(bytes)};
}

TokenIds between_text(const Image& image) {
  TokenIds tokens{1, 2};
  for (int64_t token = 0; token < image.tokens(); ++token) tokens.push_back(image.mark(token));
  tokens.insert(tokens.end(), {3, 4});
  return tokens;
}

TEST_F(ImagesTest, APrefixEndsBeforeAnImageThatDiffersAnywhere) {
  const TokenIds tokens = between_text(image_of("a", 2, 3));
  TokenIds alike_at_first = between_text(image_of("b", 2, 3));
  alike_at_first[2] = tokens[2];
  EXPECT_EQ(common_prefix_length(tokens, tokens), 10);
  EXPECT_EQ(common_prefix_length(tokens, alike_at_first), 2);
  EXPECT_EQ(common_prefix_length(tokens, between_text(image_of("a", 3, 2))), 2);
}

// A checkpoint within a round holds them.
TEST_F(ImagesTest, MarksStayTheSameBetweenReleases) { EXPECT_EQ(image_of("a", 2, 3).mark(1), -681688176); }

TEST_F(ImagesTest, ASegmentThatBeginsWithinOneHasItsPositions) {
  const Images known{image_of("b", 2, 3), image_of("a", 2, 3)};
  const TokenIds tokens = between_text(known[1]);
  const Images images = images_in(tokens, known);
  Batch batch({{std::span(tokens).subspan(4), 4, images}});
  EXPECT_EQ(to_vector<int64_t>(batch.positions.flatten()),
            (Shape{2, 2, 4, 2, 3, 2, 2, 3, 3, 2, 3, 4, 5, 5, 5, 6, 6, 6}));
  batch.keep_rows(1, 4);
  ASSERT_EQ(batch.images.size(), 1);
  EXPECT_EQ(batch.images[0].image->digest, known[1].digest);
  EXPECT_EQ(batch.images[0].tokens, (Slice{3, 3}));
  EXPECT_EQ(batch.images[0].first_row, 0);
}

TEST_F(ImagesTest, AMessageHoldsTheBytesOfAGroupsImageOnce) {
  const std::string bytes(1000, 'x');
  const std::string message = to_wire(Images(8, image_of(bytes, 1, 1)));
  EXPECT_LT(message.size(), 2 * bytes.size());
  EXPECT_EQ(from_wire<Images>(message).back().bytes.view(), bytes);
}

struct RecordingCodec final : ImageCodec {
  std::string fetch(const std::string& /*url*/) override { return ""; }
  std::pair<int64_t, int64_t> measure(const SharedBytes& /*encoded*/) override { return {}; }
  std::string thumbnail(const SharedBytes& /*encoded*/) override { return ""; }
  std::string decode(const SharedBytes& encoded, int64_t /*width*/, int64_t /*height*/) override {
    EXPECT_NE(std::this_thread::get_id(), caller);
    ++decoded;
    return std::string(encoded.view());
  }

  std::thread::id caller = std::this_thread::get_id();
  std::atomic<int64_t> decoded = 0;
};

TEST_F(ImagesTest, TheLoaderDecodesAheadOnlyWhatItHasRoomFor) {
  RecordingCodec codec;
  {
    PixelLoader loader(codec);
    // Each counts as 300 MB.
    const auto large = [](const std::string& bytes) { return image_of(bytes, 10'000, 10'000); };
    for (const char* bytes : {"a", "b", "c", "d"}) loader.expect(large(bytes));
    EXPECT_EQ(loader.take(large("a")), "a");
    EXPECT_EQ(loader.take(image_of("unexpected", 1, 1)), "unexpected");

    Image changed = large("e");
    changed.bytes = SharedBytes("other");
    EXPECT_THROW(loader.take(changed), Failure);
  }
  EXPECT_LE(codec.decoded, 3);
}

}  // namespace
}  // namespace onefold::testing
