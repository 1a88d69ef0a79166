#pragma once

#include <set>

#include "base/numbers.h"
#include "device/profile.h"
#include "model/footprint.h"
#include "plan/workload.h"

namespace onefold {

using Purposes = std::vector<std::pair<std::string, int64_t>>;
int64_t total_of(const Purposes& purposes);

// What a pass over so many tokens of samples comes to, at most.
struct PassRows {
  int64_t computed;
  int64_t scored;
};
PassRows rows_of(const Workload& workload, int64_t tokens);

// A device's memory, by purpose, worked out before any of it is allocated. Where pipeline stages differ, it
// is that of the fullest.
class MemoryPlan {
 public:
  MemoryPlan(Workload workload, DeviceProfile device);

  const Workload& workload() const { return workload_; }
  const DeviceProfile& device() const { return device_; }
  void set_passes(int64_t pass_tokens, int64_t longest_sample);
  void set_sampling(const Workload::Sampling& sampling) { workload_.sampling = sampling; }

  // Offloads frozen models, where that is left open and such passes, or one group of answers, would not fit
  // beside them.
  void choose_offload(int64_t pass_tokens, int64_t longest_sequence);
  // Turns recompute on, where that is left open and such passes would not fit without it.
  void choose_recompute(int64_t pass_tokens);

  // What fits beside the weights and their training state. Passes, sampling and frozen models take turns.
  int64_t fitting_pass_tokens() const;
  int64_t fitting_sequences(const Workload::Sampling& sampling) const;
  int64_t fitting_pool_tokens(Workload::Sampling sampling) const;

  struct Usage {
    int64_t peak() const {
      return total_of(held) + std::max({total_of(passes), total_of(sampling), total_of(scoring)});
    }

    Purposes held;  // throughout the job
    Purposes passes;
    Purposes sampling;
    Purposes scoring;  // by the frozen model that needs the most
  };
  Usage usage() const;
  // Of the copy that a sampler with another layout needs.
  int64_t resharded_bytes() const { return workload_.sampling ? copy_bytes(workload_.sampling->layout) : 0; }

  int64_t parameters() const { return parameters_; }
  int64_t trained_parameters() const { return trained_parameters_; }
  // Master weights and both moments, over all ranks.
  int64_t optimizer_bytes() const { return 3 * trained_parameters_ * int64_t{sizeof(float)}; }
  // What is offloaded to the fullest host, where the trainer has the first ranks.
  int64_t offloaded_bytes(int64_t ranks_per_host) const;

  // The same of the frozen models.
  int64_t offloaded_frozen_bytes(int64_t ranks_per_host) const;

  // What one rank of a stage has, in values.
  struct Stage {
    int64_t weights = 0;
    int64_t trained = 0;
    int64_t owned = 0;   // of the trained ones, as portions
    int64_t summed = 0;  // of those, the ones that other ranks hold too
    int64_t summed_shards = 0;
    int64_t largest_summed_shard = 0;
    Shape frozen;  // the weights of each such model
    std::vector<LayerSpec> layers;
    bool has_tower = false;
    bool trains_blocks = false;  // of the tower
    bool trains_mergers = false;
    std::set<Shape> gradient_groups;  // the ranks that sum a gradient with its first
  };

  std::vector<Stage> stages_under(const Layout& layout) const;
  Footprint footprint(const Layout& layout) const;

 private:
  int64_t most_working_bytes(const Footprint& footprint, const std::vector<LayerSpec>& layers) const;
  // Of a model's tower, in a pass without gradients in which so many tokens may be images'.
  int64_t encoding_bytes(const ModelSpec& spec, int64_t tokens) const;
  int64_t training_image_bytes(size_t stage, int64_t tokens) const;
  int64_t copy_bytes(const Layout& layout) const;
  int64_t communicators() const;
  int64_t graph_bytes(const Workload::Sampling& sampling) const;
  // The most that the layers with a window hold, of all sequences together.
  int64_t ring_tokens(const Workload::Sampling& sampling) const;
  Purposes held(const Stage& stage) const;
  Purposes passes(size_t stage, int64_t tokens) const;
  Purposes sampling(const Workload::Sampling& sampling) const;
  Purposes scoring(size_t stage, int64_t tokens) const;
  void count_frozen();
  int64_t spare_bytes(const Stage& stage) const;
  int64_t spare_for_sampling(const Workload::Sampling& sampling) const;

  Workload workload_;
  DeviceProfile device_;
  int64_t element_size_;
  std::vector<Stage> stages_;
  int64_t parameters_ = 0;
  int64_t trained_parameters_ = 0;
};

}  // namespace onefold
