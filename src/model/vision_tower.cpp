#include "model/vision_tower.h"

#include <cmath>
#include <cstring>

#include <ATen/ops/cat.h>
#include <ATen/ops/gelu.h>
#include <ATen/ops/layer_norm.h>
#include <ATen/ops/stack.h>

#include "base/progress.h"
#include "device/backend.h"
#include "ops/attention.h"
#include "ops/rows.h"

namespace onefold {
namespace {

constexpr double kLayerNormEpsilon = 1e-6;

// In the order of the tokens, and within each row by row. `visit` gets a patch's row and column.
void for_each_patch(const Image& image, int64_t merge, const auto& visit) {
  for (int64_t token = 0; token < image.tokens(); ++token) {
    for (int64_t patch = 0; patch < merge * merge; ++patch)
      visit((token / image.columns * merge) + (patch / merge),
            (token % image.columns * merge) + (patch % merge));
  }
}

// Where a patch lies between two entries of the table, whose corners are the image's.
struct Between {
  Between(int64_t patch, int64_t patches, int64_t side) {
    const float place =
        static_cast<float>(patch * (side - 1)) / static_cast<float>(std::max<int64_t>(patches - 1, 1));
    const auto below = static_cast<int64_t>(place);
    entries = {below, std::min(below + 1, side - 1)};
    weights = {1 - (place - static_cast<float>(below)), place - static_cast<float>(below)};
  }

  std::array<int64_t, 2> entries{};
  std::array<float, 2> weights{};
};

}  // namespace

bool is_of_a_merger(std::string_view name) { return name.find("merger") != kNowhere; }

VisionTower::LayerNorm::LayerNorm(Parameters& parameters, const std::string& module, int64_t width)
    : weight(parameters.add(ParameterSpec{module + ".weight", {width}, {}, Initializer::kOnes})),
      bias(parameters.add(ParameterSpec{module + ".bias", {width}, {}, Initializer::kZeros})) {}

Tensor VisionTower::LayerNorm::operator()(const Tensor& input) const {
  return at::layer_norm(input, {input.size(1)}, ops::tracked(weight), ops::tracked(bias), kLayerNormEpsilon);
}

VisionTower::VisionTower(const Blueprint& blueprint, VisionSpec spec) : spec_(std::move(spec)) {
  Parameters& parameters = blueprint.parameters;
  const std::string root(kVisionRoot);
  const int64_t hidden = spec_.hidden;
  const auto linear = [&](const std::string& module, int64_t outputs, int64_t inputs) {
    return blueprint.linear({{module, outputs, inputs, {}, /*has_bias=*/true}});
  };

  parameters.freeze(!spec_.trains_blocks);
  patch_weight_ = parameters.add(
      ParameterSpec{root + "patch_embed.proj.weight", {hidden, 3, spec_.frames, spec_.patch, spec_.patch}});
  patch_bias_ =
      parameters.add(ParameterSpec{root + "patch_embed.proj.bias", {hidden}, {}, Initializer::kZeros});
  position_table_ =
      parameters.add(ParameterSpec{root + "pos_embed.weight", {spec_.table_side * spec_.table_side, hidden}});
  for (int64_t i = 0; i < spec_.depth; ++i) {
    const std::string block = formatted("{}blocks.{}.", root, i);
    blocks_.push_back({{parameters, block + "norm1", hidden},
                       linear(block + "attn.qkv", 3 * hidden, hidden),
                       linear(block + "attn.proj", hidden, hidden),
                       {parameters, block + "norm2", hidden},
                       linear(block + "mlp.linear_fc1", spec_.feed_forward, hidden),
                       linear(block + "mlp.linear_fc2", hidden, spec_.feed_forward)});
  }

  parameters.freeze(!spec_.trains_mergers);
  const int64_t width = hidden * spec_.patches_per_token();
  for (int64_t i = 0; i < spec_.outputs(); ++i) {
    const std::string merger =
        i == 0 ? root + "merger." : formatted("{}deepstack_merger_list.{}.", root, i - 1);
    mergers_.push_back({{parameters, merger + "norm", i == 0 ? hidden : width},
                        linear(merger + "linear_fc1", width, width),
                        linear(merger + "linear_fc2", blueprint.spec.hidden, width)});
  }
  parameters.freeze(false);

  for (const Parameter& parameter : parameters) {
    if (is_of_vision(parameter.name) && parameter.is_trained)
      (is_of_a_merger(parameter.name) ? trains_mergers_ : trains_blocks_) = true;
  }
}

// Queries and keys are turned in fp32.
int64_t VisionTower::working_bytes(const VisionSpec& spec, int64_t element_size) {
  return spec.patches_per_token() * ((element_size * ((8 * spec.hidden) + (2 * spec.feed_forward))) +
                                     (kFp32Bytes * std::max(6 * spec.hidden, spec.patch_values())));
}

int64_t VisionTower::kept_bytes(const VisionSpec& spec, int64_t element_size, bool trains_blocks,
                                bool recomputes) {
  const int64_t of_block = recomputes ? spec.hidden : (10 * spec.hidden) + (2 * spec.feed_forward);
  return spec.patches_per_token() * element_size *
         ((4 * spec.hidden * spec.outputs()) +
          (trains_blocks ? spec.patch_values() + (spec.depth * of_block) : 0));
}

Tensor VisionTower::TowerBlock::operator()(const Tensor& input, const Patches& patches, int64_t heads) const {
  const Tensors parts =
      query_key_value(attention_norm(input), patches.adapters).unflatten(1, {3, heads, -1}).unbind(1);
  const Tensor attended = ops::image_attention(ops::rotary_in_fp32(parts[0], patches.angles),
                                               ops::rotary_in_fp32(parts[1], patches.angles),
                                               parts[2].contiguous(), patches.offsets);
  const Tensor mixed = input + output(attended.flatten(1), patches.adapters);
  return mixed + down(at::gelu(up(feed_forward_norm(mixed), patches.adapters), "tanh"), patches.adapters);
}

Tensor VisionTower::Merger::operator()(const Tensor& patches, const AdapterUse& adapters) const {
  const Tensor tokens = norm(patches.view({-1, norm.weight.value.size(0)})).view({-1, up.weight().size(1)});
  return down(at::gelu(up(tokens, adapters)), adapters);
}

// The convolution's stride is its size, so it is one product.
Tensor VisionTower::embed_patches(const Images& images, PixelLoader& pixels) const {
  const int64_t side = spec_.patch;
  const at::Device device = backend().device();
  Tensors all;
  for (const Image& image : images) {
    const std::string bytes = pixels.take(image);
    const Tensor rgb =
        at::empty({image.rows, spec_.merge, side, image.columns, spec_.merge, side, 3}, at::kByte);
    std::memcpy(rgb.data_ptr(), bytes.data(), rgb.nbytes());
    all.push_back(rgb.permute({0, 3, 1, 4, 6, 2, 5}).reshape({-1, 3, 1, side * side}));
  }
  const Tensor bytes = at::cat(all);
  const auto by_channel = [&](const std::vector<float>& values) {
    return to_tensor(values, device).view({3, 1, 1});
  };
  Tensor values = staging_for(device, bytes.sizes(), at::kByte)
                      .copy_(bytes)
                      .to(device, at::kByte, /*non_blocking=*/true)
                      .to(at::kFloat);
  values =
      values.mul_(by_channel(spec_.pixel_scale)).add_(by_channel(spec_.pixel_offset)).to(backend().dtype());
  values = values.expand({-1, -1, spec_.frames, -1}).reshape({-1, spec_.patch_values()});
  // The autograd graph starts here.
  values.requires_grad_(trains_blocks_ && c10::GradMode::is_enabled());
  const ops::Weight matrix{patch_weight_.value.flatten(1),
                           patch_weight_.trainable() ? patch_weight_.gradient.flatten(1) : Tensor()};
  return ops::linear(values, matrix, patch_bias_, {});
}

Tensor VisionTower::embed_positions(const Images& images) const {
  const Tensor table = ops::tracked(position_table_);
  Tensor sum;
  for (size_t corner = 0; corner < 4; ++corner) {
    Shape entries;
    std::vector<float> weights;
    for (const Image& image : images) {
      for_each_patch(image, spec_.merge, [&](int64_t row, int64_t column) {
        const Between down(row, image.rows * spec_.merge, spec_.table_side);
        const Between across(column, image.columns * spec_.merge, spec_.table_side);
        entries.push_back((down.entries.at(corner / 2) * spec_.table_side) + across.entries.at(corner % 2));
        weights.push_back(down.weights.at(corner / 2) * across.weights.at(corner % 2));
      });
    }
    const Tensor term = ops::gather_rows(table, to_tensor(entries, table.device())) *
                        to_tensor(weights, table.device()).unsqueeze(1);
    sum = sum.defined() ? sum + term : term;
  }
  return sum.to(backend().dtype());
}

// Half of a head's pairs turn with the row, and half with the column.
ops::RotaryAngles VisionTower::angles_of(const Images& images) const {
  Shape places;
  for (const Image& image : images)
    for_each_patch(image, spec_.merge,
                   [&](int64_t row, int64_t column) { places.insert(places.end(), {row, column}); });
  const int64_t pairs = spec_.head_size() / 2;
  Shape axes;
  std::vector<float> frequencies;
  for (int64_t pair = 0; pair < pairs; ++pair) {
    axes.push_back(2 * pair / pairs);
    frequencies.push_back(
        1 / std::pow(spec_.theta, static_cast<float>(2 * pair % pairs) / static_cast<float>(pairs)));
  }
  const at::Device device = backend().device();
  return ops::rotary_angles(to_tensor(places, device).view({-1, 2}).index_select(1, to_tensor(axes, device)),
                            to_tensor(frequencies, device), at::kFloat);
}

Tensor VisionTower::operator()(const Images& images, PixelLoader& pixels, bool use_adapters,
                               bool recompute) const {
  Shape lengths;
  for (const Image& image : images) lengths.push_back(image.tokens() * spec_.patches_per_token());
  const Patches patches{angles_of(images), {lengths, backend().device()}, {use_adapters}};
  const auto merged = [&](size_t merger, const Tensor& hidden) {
    const bool starts_graph = trains_mergers_ && !trains_blocks_ && c10::GradMode::is_enabled();
    return mergers_[merger](starts_graph ? hidden.detach().requires_grad_() : hidden, patches.adapters);
  };

  Tensor hidden = embed_patches(images, pixels) + embed_positions(images);
  Tensors outputs(1);
  for (int64_t i = 0; i < spec_.depth; ++i) {
    const auto block = [this, i, patches](const Tensors& x) {
      return blocks_[i](x[0], patches, spec_.heads);
    };
    hidden = recompute && trains_blocks_ ? ops::recomputed({hidden}, block) : block({hidden});
    if (std::ranges::count(spec_.deepstack, i) > 0) outputs.push_back(merged(outputs.size(), hidden));
    mark_progress();
  }
  outputs.front() = merged(0, hidden);
  return at::stack(outputs, 1);
}

}  // namespace onefold
