#pragma once

#include <set>

#include "base/error.h"
#include "base/json.h"
#include "checkpoint/pieces.h"
#include "parallel/world.h"

namespace onefold {

constexpr int kCheckpointVersion = 3;

// This rank's part of one tensor of the training state. No other rank has any of it.
struct StateTensor {
  static StateTensor whole(std::string name, const Tensor& values) {
    return {std::move(name), values.sizes().vec(), Region::whole(values.sizes().vec()), values};
  }

  std::string name;
  Shape shape;  // of the whole tensor
  Region region;
  Tensor values;
};

// Every rank writes its own tensors, at the same time. docs/checkpoints.md describes the format. The leader
// calls `describe`, which gives the state and may put further files into the folder; they are checksummed
// with the rest.
void write_checkpoint(const fs::path& folder, const World& world, const std::vector<StateTensor>& tensors,
                      const std::function<Json(const fs::path&)>& describe);

struct DamagedCheckpoint : Refusal {
  using Refusal::Refusal;
};

class Checkpoint {
 public:
  // The ranks verify every file between them. All throw DamagedCheckpoint, or a plain Refusal for a format
  // that is too new.
  explicit Checkpoint(fs::path folder, const World& world = {});

  const fs::path& folder() const { return folder_; }
  const Json& state() const { return state_; }

  std::vector<std::string> names() const { return names_in(tensors_); }
  bool contains(const std::string& name) const { return tensors_.contains(name); }
  const Shape& shape(const std::string& name) const { return tensors_.at(name).shape; }
  Tensor read(const std::string& name) const { return read(name, Region::whole(shape(name))); }
  // Whichever layout wrote it. It opens only the files that hold some of the region.
  Tensor read(const std::string& name, const Region& region) const;

 private:
  struct Stored {
    Shape shape;
    std::vector<std::pair<std::string, Region>> pieces;  // with their files
  };

  void list_tensors(const Json& manifest, const std::set<std::string>& own_files);
  const std::shared_ptr<TensorFiles>& opened(const std::string& file) const;

  fs::path folder_;
  Json state_;
  std::map<std::string, Stored> tensors_;
  mutable std::map<std::string, std::shared_ptr<TensorFiles>> opened_;
};

}  // namespace onefold
