#pragma once

#include "rl/collector.h"
#include "rl/evaluation.h"
#include "rl/policy_step.h"
#include "rl/round_notes.h"

namespace onefold {

struct RlConfig {
  CollectorConfig collection;
  Round::Rules round;
  Algorithm algorithm;
  int64_t steps_per_round = 1;  // of all its epochs
  bool streams = false;         // the first step trains on each chunk as it arrives
  bool saves_all_rollouts = false;
};

// Rounds of sampling and training, wherever the sampler runs.
class RlLoop final : public Job {
 public:
  struct Parts {
    TrainingRun& run;
    Sampler& sampler;
    const Records<Prompt>& prompts;
    const Evaluation& evaluation;
    const Reference* reference;  // null without a KL term
    const Teacher* teacher;      // or null
    std::string label_key;       // as it was given
    Json reward_inputs;          // by name, fingerprints of what the user's rewards depend on
  };

  RlLoop(const RlConfig& config, const Parts& parts)
      : config_(config),
        parts_(parts),
        collector_(parts.sampler, parts.prompts, config.collection),
        notes_(parts.label_key) {}

  void train() override;
  Json evaluate() override;
  void close() override { parts_.sampler.close(); }

  Json state() const override;
  std::vector<StateTensor> tensors() const override;
  void restore(const Json& state, const Checkpoint& checkpoint) override;

 private:
  void run_round();
  void keep_round(std::unique_ptr<Round> round, std::vector<AnswerGroup> groups);
  Json apply(PolicyStep& step, double seconds_waited);
  void add_thumbnails(const Images& images, Json& line) const;
  void publish(Json& metrics);
  // What a round's streams depend on.
  Json round_terms() const;

  RlConfig config_;
  Parts parts_;
  Collector collector_;
  RoundNotes notes_;
  int64_t version_ = 0;
  int64_t next_draw_ = 0;
  bool has_reward_changed_ = false;  // and no step has recorded that yet
  std::unique_ptr<Round> round_;     // while its steps are taken
};

}  // namespace onefold
