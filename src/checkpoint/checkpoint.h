#pragma once

#include "base/error.h"
#include "base/json.h"
#include "checkpoint/safetensors.h"
#include "parallel/shard_layout.h"

namespace onefold {

constexpr int kCheckpointVersion = 1;

// This rank's part of one tensor of the training state.
struct StateTensor {
  std::string name;
  Shape shape;  // of the whole tensor
  ShardLayout layout;
  Tensor shard;
};

// docs/checkpoints.md describes the format. `add_files` may put further files into the folder; they are
// checksummed with the rest.
void write_checkpoint(const fs::path& folder, const Mesh& mesh, const std::vector<StateTensor>& tensors,
                      const Json& state, const std::function<void(const fs::path&)>& add_files);

struct DamagedCheckpoint : Refusal {
  using Refusal::Refusal;
};

class Checkpoint {
 public:
  // Verifies every file. Throws DamagedCheckpoint, or a plain Refusal for a format that is too new.
  explicit Checkpoint(fs::path folder);

  const fs::path& folder() const { return folder_; }
  const Json& state() const { return state_; }
  std::vector<std::string> names() const;
  bool contains(const std::string& name) const { return tensors_.contains(name); }
  Shape shape(const std::string& name) const { return tensors_.at(name).at("shape"); }
  // The whole tensor, whichever layout wrote it.
  Tensor read(const std::string& name) const;

 private:
  fs::path folder_;
  Json tensors_;
  Json state_;
  std::map<std::string, TensorFiles> files_;
};

}  // namespace onefold
