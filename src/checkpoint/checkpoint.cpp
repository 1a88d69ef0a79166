#include "checkpoint/checkpoint.h"

#include "base/hash.h"

namespace onefold {
namespace {

constexpr const char* kFormat = "onefold-checkpoint";
constexpr const char* kManifestFile = "manifest.json";
constexpr const char* kStateFile = "state.json";

std::string checksum_of(const Json& value) { return Checksum().add(value.dump()).hex(); }

Json to_json(const Region& region) {
  Json dimensions = Json::array();
  for (const std::vector<Slice>& slices : region.slices) {
    Json& pairs = dimensions.emplace_back(Json::array());
    for (const Slice& slice : slices) pairs.push_back({slice.start, slice.length});
  }
  return dimensions;
}

int64_t size_from(const Json& value) {
  constexpr int64_t kLargestSize = int64_t{1} << 40U;
  if (!value.is_number_unsigned() || value > kLargestSize) refuse("{} has an impossible size", kManifestFile);
  return value;
}

std::vector<Slice> slices_from(const Json& pairs, int64_t extent) {
  std::vector<Slice> slices;
  for (const Json& pair : pairs) {
    const Slice& slice = slices.emplace_back(Slice{size_from(pair.at(0)), size_from(pair.at(1))});
    if (slice.start + slice.length > extent)
      refuse("{} has a piece that lies outside its tensor", kManifestFile);
  }
  return slices;
}

Region region_from(const Json& piece, const Shape& shape) {
  Region region = Region::whole(shape);
  for (size_t i = 0; i < shape.size(); ++i)
    region.slices[i] = slices_from(piece.at("region").at(i), shape[i]);
  return region;
}

// Of any size, since we wrote it.
Json read_own_json(const fs::path& path) {
  Json value = parse_json(read_file(path), path.filename().string());
  if (!value.is_object()) refuse("{} holds no object", path.filename().string());
  return value;
}

// Returns what the manifest must say of it.
Json write_own_file(const fs::path& staging, int64_t rank, const std::vector<StateTensor>& tensors) {
  const std::string file = formatted("rank-{:05}.safetensors", rank);
  std::vector<TensorSource> sources;
  Json descriptions = Json::array();
  for (const StateTensor& tensor : tensors) {
    sources.push_back(TensorSource::of(tensor.name, tensor.values));
    descriptions.push_back(
        {{"name", tensor.name}, {"shape", tensor.shape}, {"region", to_json(tensor.region)}});
  }
  const std::string checksum = write_safetensors(staging / file, sources);
  return {{"file", file}, {"checksum", checksum}, {"tensors", descriptions}};
}

void write_manifest(const fs::path& staging, std::map<std::string, std::string> checksums,
                    const std::vector<Json>& rank_files) {
  std::map<std::string, Json> tensors;
  for (const Json& written : rank_files) {
    checksums[written["file"]] = written["checksum"];
    for (const Json& tensor : written["tensors"]) {
      Json& entry = tensors[tensor["name"]];
      entry["shape"] = tensor["shape"];
      entry["pieces"].push_back({{"file", written["file"]}, {"region", tensor["region"]}});
    }
  }
  Json manifest{
      {"format", kFormat}, {"version", kCheckpointVersion}, {"files", checksums}, {"tensors", tensors}};
  manifest["checksum"] = checksum_of(manifest);
  File(staging / kManifestFile, File::Mode::kCreate).write(to_text(manifest));
}

// The checksum comes first: a damaged version number must not pass for a newer format.
Json read_manifest(const fs::path& folder) {
  Json manifest = read_own_json(folder / kManifestFile);
  const Json recorded = member(manifest, "checksum");
  manifest.erase("checksum");
  if (member(manifest, "format") != kFormat || recorded != checksum_of(manifest)) {
    refuse("{} does not match its checksum", kManifestFile);
  }
  return manifest;
}

// Returns their names.
std::set<std::string> verify_own_files(const fs::path& folder, const Json& checksums, const World& world) {
  std::set<std::string> own;
  int64_t index = 0;
  for (const auto& [name, checksum] : checksums.items()) {
    if (index++ % world.size() != world.rank()) continue;
    const fs::path path = fs::path(name).lexically_normal();
    if (path.is_absolute() || path.string().starts_with("..")) refuse("{} lies outside it", name);
    if (std::error_code ignored; !fs::is_regular_file(folder / name, ignored)) refuse("{} is missing", name);
    if (checksum != file_checksum(folder / name)) refuse("{} does not match its checksum", name);
    own.insert(name);
  }
  return own;
}

std::vector<std::string> of_all_ranks(const World& world, std::vector<std::string> problems) {
  problems = world.to_leader(std::move(problems));
  return world.from_leader([&] { return problems; });
}

struct SharedFailure : Failure {
  using Failure::Failure;
};

// So that no rank is left waiting for one whose disk is full.
void fail_together(const World& world, const std::function<void()>& write) {
  std::vector<std::string> problems;
  try {
    write();
  } catch (const SharedFailure&) {
    throw;
  } catch (const PeerLost&) {
    throw;
  } catch (const Failure& error) {
    problems.emplace_back(error.what());
  } catch (const fs::filesystem_error& error) {
    problems.emplace_back(error.what());
  }
  problems = of_all_ranks(world, std::move(problems));
  if (!problems.empty()) throw SharedFailure(problems.front());
}

// Damage that any rank finds is damage for all.
void blame_damage(const fs::path& folder, const World& world, const std::function<void()>& read) {
  std::vector<std::string> problems;
  try {
    read();
  } catch (const Refusal& error) {
    problems.emplace_back(error.what());
  } catch (const Json::exception& error) {
    problems.push_back(formatted("{} is incomplete ({})", kManifestFile, reason_of(error)));
  }
  problems = of_all_ranks(world, std::move(problems));
  if (!problems.empty())
    throw DamagedCheckpoint(formatted("the checkpoint {} is damaged: {}", folder.string(), problems.front()));
}

}  // namespace

void write_checkpoint(const fs::path& folder, const World& world, const std::vector<StateTensor>& tensors,
                      const std::function<Json(const fs::path&)>& describe) {
  const auto write_with_all_ranks = [&] {
    // The others wait here for the folder, or to hear why the leader could not make it.
    fail_together(world, [] {});
    std::vector<Json> own;
    fail_together(world,
                  [&] { own.push_back(write_own_file(staging_path_of(folder), world.rank(), tensors)); });
    return world.to_leader(std::move(own));
  };
  const auto lead = [&](const fs::path& staging) {
    File(staging / kStateFile, File::Mode::kCreate).write(to_text(describe(staging)));
    std::map<std::string, std::string> checksums;
    for (const auto& entry : fs::recursive_directory_iterator(staging)) {
      if (entry.is_regular_file()) checksums[entry.path().lexically_relative(staging)] = file_checksum(entry);
    }
    write_manifest(staging, checksums, write_with_all_ranks());
  };
  fail_together(world, [&] {
    if (world.leads()) {
      publish_directory(folder, lead);
    } else {
      write_with_all_ranks();
    }
  });
}

Checkpoint::Checkpoint(fs::path folder, const World& world) : folder_(std::move(folder)) {
  Json manifest;
  blame_damage(folder_, world, [&] { manifest = read_manifest(folder_); });
  if (member(manifest, "version") > kCheckpointVersion) {
    refuse("{} has format version {}, and this release reads up to {}; upgrade Onefold", folder_.string(),
           to_text(manifest["version"]), kCheckpointVersion);
  }
  std::set<std::string> own_files;
  blame_damage(folder_, world, [&] { own_files = verify_own_files(folder_, manifest.at("files"), world); });
  blame_damage(folder_, world, [&] {
    state_ = read_own_json(folder_ / kStateFile);
    list_tensors(manifest, own_files);
  });
}

// Each rank compares the manifest with the files that it has verified.
void Checkpoint::list_tensors(const Json& manifest, const std::set<std::string>& own_files) {
  for (const auto& [name, entry] : manifest.at("tensors").items()) {
    Stored& stored = tensors_[name];
    for (const Json& extent : entry.at("shape")) stored.shape.push_back(size_from(extent));
    for (const Json& piece : entry.at("pieces")) {
      const std::string file = piece.at("file");
      if (!manifest["files"].contains(file)) refuse("{} has no checksum", file);
      const Region region = region_from(piece, stored.shape);
      if (own_files.contains(file) &&
          (!opened(file)->contains(name) || opened(file)->info(name).shape != region.shape()))
        refuse("{} does not hold {} as {} describes it", file, name, kManifestFile);
      stored.pieces.emplace_back(file, region);
    }
  }
}

const std::shared_ptr<TensorFiles>& Checkpoint::opened(const std::string& file) const {
  if (!opened_.contains(file)) {
    auto files = std::make_shared<TensorFiles>();
    files->open(folder_ / file);
    opened_[file] = std::move(files);
  }
  return opened_.at(file);
}

Tensor Checkpoint::read(const std::string& name, const Region& region) const {
  std::vector<Piece> needed;
  for (const auto& [file, held] : tensors_.at(name).pieces) {
    if (!overlaps(region, held).empty()) needed.push_back({opened(file), name, held});
  }
  return read_region(needed, region);
}

}  // namespace onefold
