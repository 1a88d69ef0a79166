#include "checkpoint/checkpoint.h"

#include "base/hash.h"

namespace onefold {
namespace {

constexpr const char* kFormat = "onefold-checkpoint";
constexpr const char* kManifestFile = "manifest.json";
constexpr const char* kStateFile = "state.json";
constexpr const char* kTensorFile = "rank-00000.safetensors";

std::string checksum_of(const Json& value) { return Checksum().add(value.dump()).hex(); }

Json describe(const StateTensor& tensor, const Mesh& mesh) {
  Json slices = Json::array();
  for (const Slice& slice : tensor.layout.slices(tensor.shape, mesh))
    slices.push_back({slice.start, slice.length});
  const Json piece{
      {"file", kTensorFile}, {"dimension", tensor.layout.dimension.value_or(0)}, {"slices", slices}};
  return {{"shape", tensor.shape}, {"pieces", Json::array({piece})}};
}

// The checksum comes first: a damaged version number must not pass for a newer format.
Json read_manifest(const fs::path& folder) {
  Json manifest = read_json_object(folder / kManifestFile);
  const Json recorded = member(manifest, "checksum");
  manifest.erase("checksum");
  if (member(manifest, "format") != kFormat || recorded != checksum_of(manifest)) {
    refuse("{} does not match its checksum", kManifestFile);
  }
  return manifest;
}

void verify_files(const fs::path& folder, const Json& checksums) {
  for (const auto& [name, checksum] : checksums.items()) {
    if (!fs::exists(folder / name)) refuse("{} is missing", name);
    if (checksum != file_checksum(folder / name)) refuse("{} does not match its checksum", name);
  }
}

void blame_damage(const fs::path& folder, const std::function<void()>& read) {
  try {
    read();
  } catch (const Refusal& error) {
    throw DamagedCheckpoint(formatted("the checkpoint {} is damaged: {}", folder.string(), error.what()));
  }
}

}  // namespace

void write_checkpoint(const fs::path& folder, const Mesh& mesh, const std::vector<StateTensor>& tensors,
                      const Json& state, const std::function<void(const fs::path&)>& add_files) {
  publish_directory(folder, [&](const fs::path& staging) {
    add_files(staging);
    File(staging / kStateFile, File::Mode::kCreate).write(to_text(state));
    std::map<std::string, std::string> checksums;
    for (const auto& entry : fs::recursive_directory_iterator(staging)) {
      if (entry.is_regular_file()) checksums[entry.path().lexically_relative(staging)] = file_checksum(entry);
    }

    std::vector<TensorSource> sources;
    Json descriptions = Json::object();
    for (const StateTensor& tensor : tensors) {
      sources.push_back(TensorSource::of(tensor.name, tensor.shard));
      descriptions[tensor.name] = describe(tensor, mesh);
    }
    checksums[kTensorFile] = write_safetensors(staging / kTensorFile, sources);

    Json manifest{{"format", kFormat},
                  {"version", kCheckpointVersion},
                  {"files", checksums},
                  {"tensors", descriptions}};
    manifest["checksum"] = checksum_of(manifest);
    File(staging / kManifestFile, File::Mode::kCreate).write(to_text(manifest));
  });
}

Checkpoint::Checkpoint(fs::path folder) : folder_(std::move(folder)) {
  Json manifest;
  blame_damage(folder_, [&] { manifest = read_manifest(folder_); });
  if (manifest.at("version") > kCheckpointVersion) {
    refuse("{} has format version {}, and this release reads up to {}; upgrade Onefold", folder_.string(),
           to_text(manifest["version"]), kCheckpointVersion);
  }
  blame_damage(folder_, [&] { verify_files(folder_, manifest.at("files")); });
  state_ = read_json_object(folder_ / kStateFile);
  tensors_ = manifest.at("tensors");
  for (const auto& file : manifest["files"].items()) {
    if (file.key().ends_with(".safetensors")) files_[file.key()].open(folder_ / file.key());
  }
}

std::vector<std::string> Checkpoint::names() const {
  std::vector<std::string> names;
  for (const auto& tensor : tensors_.items()) names.push_back(tensor.key());
  return names;
}

Tensor Checkpoint::read(const std::string& name) const {
  Tensor whole;
  for (const Json& piece : tensors_.at(name).at("pieces")) {
    Tensor stored = files_.at(piece.at("file")).read(name);
    if (stored.sizes() == shape(name)) return stored;
    if (!whole.defined()) whole = stored.new_empty(shape(name));
    const int64_t dimension = piece.at("dimension");
    int64_t offset = 0;
    for (const auto& [start, length] : piece.at("slices").get<std::vector<std::pair<int64_t, int64_t>>>()) {
      whole.narrow(dimension, start, length).copy_(stored.narrow(dimension, offset, length));
      offset += length;
    }
  }
  return whole;
}

}  // namespace onefold
