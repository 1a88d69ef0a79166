#include "checkpoint/fp8.h"

#include <ATen/ops/arange.h>

#include "base/error.h"

namespace onefold {
namespace {

constexpr const char* kQuantization = "quantization_config";

Tensor read_scaled(const TensorFiles& files, const std::string& name, const std::string& factors_name,
                   const Shape& block, const Shape& start, const Shape& shape) {
  Tensor factors =
      files.read(factors_name, Shape(shape.size()), files.info(factors_name).shape).to(at::kFloat);
  for (int64_t i = 0; i < std::ssize(shape); ++i)
    factors =
        factors.index_select(i, at::arange(start[i], start[i] + shape[i], at::kLong).div(block[i], "floor"));
  return factors.mul_(files.read(name, start, shape).to(at::kFloat)).to(at::kBFloat16);
}

}  // namespace

Shape take_fp8_block(Json& config, const fs::path& path) {
  Shape block =
      member(config, "text_config").is_object() ? take_fp8_block(config["text_config"], path) : Shape();
  const Json settings = member(config, kQuantization);
  if (settings.is_null()) return block;
  const Json& sizes = member(settings, "weight_block_size");
  const bool has_blocks =
      sizes.is_array() && sizes.size() == 2 &&
      std::ranges::all_of(sizes, [](const Json& size) { return size.is_number_integer() && size > 0; });
  if (member(settings, "quant_method") != "fp8" || !has_blocks) {
    refuse(
        R"({}: the model is quantised, and "{}" is not that of FP8 in blocks; use its unquantised release)",
        path.string(), kQuantization);
  }
  config.erase(kQuantization);
  return sizes.get<Shape>();
}

TensorFiles dequantized(TensorFiles files, const Shape& block, const fs::path& folder) {
  const auto stored = std::make_shared<const TensorFiles>(files);
  for (const std::string& name : stored->names()) {
    const auto& [dtype, shape] = stored->info(name);
    if (dtype != at::kFloat8_e4m3fn) continue;
    if (block.empty() || shape.size() < block.size()) {
      refuse(R"({}: {} is in FP8, and the config's "{}" gives it no blocks; use an unquantised model)",
             folder.string(), name, kQuantization);
    }
    // Fused experts have one more dimension.
    Shape extents(shape.size() - block.size(), 1);
    extents.insert(extents.end(), block.begin(), block.end());
    Shape blocks(shape.size());
    std::ranges::transform(shape, extents, blocks.begin(), ceil_div);
    const std::string factors = name + "_scale_inv";
    if (!stored->contains(factors) || stored->info(factors).shape != blocks ||
        !c10::isFloatingType(stored->info(factors).dtype)) {
      refuse(
          "{}: {} needs {}, floating point of shape {}; check that the model is complete and matches its "
          "config",
          folder.string(), name, factors, shape_text(blocks));
    }
    files.hide(factors);
    files.present_as(name, at::kBFloat16, [=](const Shape& start, const Shape& box) {
      return read_scaled(*stored, name, factors, extents, start, box);
    });
  }
  return files;
}

}  // namespace onefold
