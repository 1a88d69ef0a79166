#include "model/families/vision.h"

#include <cmath>

#include "base/error.h"
#include "model/families/readers.h"

namespace onefold {
namespace {

// The axes take turns, for as long as the row and the column have pairs left.
std::vector<int64_t> rotary_axes_of(const Json& text, int64_t pairs, const std::vector<int64_t>& usual) {
  const Json& rope =
      member(text, member(text, "rope_scaling").is_object() ? "rope_scaling" : "rope_parameters");
  const auto sections = member_or(rope, "mrope_section", usual);
  if (sections.size() != 3) refuse(R"("mrope_section" must have three numbers)");
  std::vector<int64_t> axes(pairs);
  for (int64_t pair = 0; pair < pairs; ++pair) axes[pair] = pair / 3 < sections[pair % 3] ? pair % 3 : 0;
  return axes;
}

std::vector<double> by_channel(const Json& preprocessor, const std::string& key,
                               const std::vector<double>& usual) {
  const Json& value = member(preprocessor, key);
  const auto values = value.is_number() ? std::vector<double>(3, value) : member_or(preprocessor, key, usual);
  if (values.size() != 3) refuse(R"(the image processor's "{}" must have three numbers)", key);
  return values;
}

// What is left out is as in transformers' Qwen2VLImageProcessor.
void read_normalisation(const Json& preprocessor, VisionSpec& spec) {
  constexpr int kBicubic = 3;
  require(preprocessor, "resample", kBicubic);
  require(preprocessor, "do_resize", true);
  require(preprocessor, "patch_size", spec.patch);
  require(preprocessor, "merge_size", spec.merge);
  require(preprocessor, "temporal_patch_size", spec.frames);
  const double rescale =
      member_or(preprocessor, "do_rescale", true) ? member_or(preprocessor, "rescale_factor", 1.0 / 255) : 1;
  const bool normalizes = member_or(preprocessor, "do_normalize", true);
  const auto mean = by_channel(preprocessor, "image_mean", {0.48145466, 0.4578275, 0.40821073});
  const auto deviation = by_channel(preprocessor, "image_std", {0.26862954, 0.26130258, 0.27577711});
  for (size_t channel = 0; channel < 3; ++channel) {
    spec.pixel_scale.push_back(static_cast<float>(normalizes ? rescale / deviation[channel] : rescale));
    spec.pixel_offset.push_back(static_cast<float>(normalizes ? -mean[channel] / deviation[channel] : 0));
  }
}

}  // namespace

VisionSpec read_vision(const Json& config, const Json& preprocessor, const ModelSpec& decoder) {
  const Json& tower = member(config, "vision_config");
  const Json& rope = member(tower, "rope_parameters");
  require(tower, "hidden_act", "gelu_pytorch_tanh");
  require(tower, "in_channels", 3);
  require(tower, "out_hidden_size", decoder.hidden);
  require(rope, "rope_type", "axial");
  const bool is_qwen3_vl = decoder.family.starts_with("qwen3_vl");
  const int64_t positions = size_at(tower, "num_position_embeddings", 2304);
  VisionSpec spec{.depth = size_at(tower, "depth", 27),
                  .hidden = size_at(tower, "hidden_size", 1152),
                  .feed_forward = size_at(tower, "intermediate_size", 4304),
                  .heads = size_at(tower, "num_heads", 16),
                  .patch = size_at(tower, "patch_size", 16),
                  .merge = size_at(tower, "spatial_merge_size", 2),
                  .frames = size_at(tower, "temporal_patch_size", 2),
                  .table_side = std::llround(std::sqrt(positions)),
                  .theta = member_or(rope, "rope_theta", 10000.0F),
                  .placeholder = member_or<TokenId>(config, "image_token_id", is_qwen3_vl ? 151655 : 248056),
                  .rotary_axes = rotary_axes_of(
                      member(config, "text_config"), std::ssize(decoder.rotary.frequencies),
                      is_qwen3_vl ? std::vector<int64_t>{24, 20, 20} : std::vector<int64_t>{11, 11, 10})};
  if (is_qwen3_vl)
    spec.deepstack = member_or(tower, "deepstack_visual_indexes", std::vector<int64_t>{8, 16, 24});
  if (spec.table_side * spec.table_side != positions) refuse(R"("num_position_embeddings" must be a square)");
  if (spec.hidden % (4 * spec.heads) != 0) refuse("the size of the tower's heads must be a multiple of 4");
  if (spec.placeholder < 0 || spec.placeholder >= decoder.vocabulary)
    refuse(R"("image_token_id" is {}, beyond the vocabulary)", spec.placeholder);
  for (int64_t before = -1; const int64_t block : spec.deepstack) {
    if (block <= std::exchange(before, block) || block >= spec.depth)
      refuse(R"("deepstack_visual_indexes" must be rising numbers of the tower's {} blocks)", spec.depth);
  }
  read_normalisation(preprocessor, spec);
  return spec;
}

// Both edges count pixels.
ImageRules read_image_rules(const Json& preprocessor, const VisionSpec& vision) {
  const Json& size = member(preprocessor, "size");
  return {.token_side = vision.patch * vision.merge,
          .min_pixels = size_at(preprocessor, "min_pixels", size_at(size, "shortest_edge", int64_t{56} * 56)),
          .max_pixels =
              size_at(preprocessor, "max_pixels", size_at(size, "longest_edge", int64_t{28} * 28 * 1280)),
          .placeholder = vision.placeholder};
}

Json usual_preprocessor() {
  return {{"image_mean", 0.5}, {"image_std", 0.5}, {"min_pixels", 256 * 256}, {"max_pixels", 4096 * 4096}};
}

}  // namespace onefold
