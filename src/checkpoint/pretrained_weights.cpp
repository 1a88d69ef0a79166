#include "checkpoint/pretrained_weights.h"

#include "base/error.h"
#include "device/backend.h"

namespace onefold {
namespace {

bool are_equal(const TensorFiles& files, const std::string& first, const std::string& second) {
  const Shape& shape = files.info(first).shape;
  if (shape != files.info(second).shape) return false;
  bool equal = true;
  for_each_row_range(shape[0], shape[1], [&](Slice rows) {
    equal = equal && files.read_rows(first, rows).equal(files.read_rows(second, rows));
  });
  return equal;
}

bool is_of_a_prediction_layer(const std::string& name, const ModelSpec& spec) {
  constexpr int64_t kMostLayers = 64;
  for (int64_t i = 0; i < std::min(spec.prediction_layers, kMostLayers); ++i) {
    if (name.starts_with(formatted("model.layers.{}.", std::ssize(spec.layers) + i))) return true;
  }
  return false;
}

}  // namespace

PretrainedWeights::PretrainedWeights(const Pretrained& pretrained, const Decoder& model)
    : files_(std::make_shared<TensorFiles>(pretrained.open_weights())),
      naming_(Naming::found_in(*files_, model.parameters())) {
  const fs::path& folder = pretrained.folder();
  const std::string embedding = naming_.file_name(kEmbeddingName);
  const std::vector<std::string> names = files_->names();
  std::set<std::string> unused(names.begin(), names.end());
  if (model.spec().is_reward_model) unused.erase(kHeadName);
  for (const Parameter& parameter : model.parameters()) {
    if (parameter.name == kScoreName ? pretrained.has_new_score_head()
                                     : parameter.kind == ParameterKind::kAdapter)
      continue;
    for (auto& [name, shape, region, is_transposed] : naming_.tensors_of(parameter)) {
      // Of two tied tensors, some writers keep the head.
      if (model.spec().tied_head && name == embedding && !files_->contains(name) &&
          files_->contains(kHeadName))
        name = kHeadName;
      check_tensor(*files_, name, shape, folder);
      unused.erase(name);
      pieces_[parameter.name].push_back({files_, name, is_transposed ? Region::whole(shape) : region});
    }
  }
  if (unused.erase(kHeadName) > 0 && model.mesh().world().leads() &&
      !are_equal(*files_, embedding, kHeadName)) {
    refuse(
        R"({}: {} differs from the embedding that the config ties it to; set "tie_word_embeddings" to false)",
        folder.string(), kHeadName);
  }
  for (const std::string& name : unused) {
    if (name.ends_with(".rotary_emb.inv_freq")) continue;
    if (with_plain_root(name).starts_with("model.layers.") && !is_of_a_prediction_layer(name, model.spec())) {
      refuse("{} holds {}, which its config has no place for; make the two agree", folder.string(), name);
    }
    carried_.push_back(name);
  }
}

WeightSource PretrainedWeights::source() const {
  return [this](const ParameterSpec& parameter, const Region& region) {
    if (!naming_.transposed.contains(parameter.name)) return read_region(pieces_.at(parameter.name), region);
    Region stored = region;
    std::swap(stored.slices[1], stored.slices[2]);
    return read_region(pieces_.at(parameter.name), stored).transpose(1, 2).contiguous();
  };
}

std::vector<TensorSource> PretrainedWeights::carried_tensors() const {
  std::vector<TensorSource> tensors;
  tensors.reserve(carried_.size());
  for (const std::string& name : carried_) {
    tensors.push_back({name, files_->info(name),
                       [files = files_, name](Slice rows) { return files->read_rows(name, rows); }});
  }
  return tensors;
}

void check_tensor(const TensorFiles& files, const std::string& name, const Shape& shape,
                  const fs::path& source) {
  if (!files.contains(name))
    refuse("{} has no tensor {}; check that it is complete and matches its config", source.string(), name);
  const TensorInfo& info = files.info(name);
  if (info.shape != shape || !c10::isFloatingType(info.dtype)) {
    refuse("{}: {} is {} {}, but the model needs floating point {}; check that the weights match the config",
           source.string(), name, dtype_name(info.dtype), shape_text(info.shape), shape_text(shape));
  }
}

}  // namespace onefold
