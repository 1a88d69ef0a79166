#pragma once

#include "base/stopwatch.h"
#include "run/run_saver.h"
#include "train/peak_rate.h"
#include "train/weight_probe.h"

namespace onefold {

// What all training shares: the model and its optimizer, metrics, evaluation, checkpoints, stopping and the
// final export. Every rank makes each call, and all take each decision alike.
class TrainingRun {
 public:
  // Loads the model, but writes nothing. `line` has all that the job has chosen, except the plan's sizes.
  TrainingRun(const JobPlan& plan, RunConfig config, const CommandLine& line, RunFolder& folder,
              ModelSource& source, Host& host);

  const Decoder& model() const { return *model_; }
  const MicroBatchLimit& limit() const { return trainer_->limit(); }
  const RunFolder& folder() const { return folder_; }
  int64_t steps_done() const { return progress_.steps_done; }

  // Restores any checkpoint, runs the job's loop, and saves. Returns the summary that it emits.
  Json train(Job& job);

  // Of a part of a step, over all replicas.
  struct PartFacts {
    int64_t targets;
    int64_t tokens;
    Samples probes;  // the same on every rank; one of them may later be used to try the weights
  };

  // For that loop. False when no step is left to take.
  bool begin_step();
  // Records the step's metrics, and evaluates and saves if that is due.
  void end_step(const Json& of_job);
  // Only records them, for a step after which the job fails.
  void abandon_step(const Json& of_job);

  // Has the images of this rank's share decoded in the background.
  void expect(Samples all) const;

  // Between those, a step makes one call of apply() or skip(); see Trainer.
  void accumulate(Samples all, Objective& objective);
  void accumulate(const Passes& own, const PartFacts& all, Objective& objective, bool is_last);
  Json apply(double scale = 1);
  Json skip(const std::string& reason) const;

 private:
  // What the step under way has had so far.
  struct StepTotals {
    int64_t targets = 0;
    int64_t tokens = 0;
    double seconds = 0;
    WeightProbe probe;
  };

  const World& world() const { return folder_.world(); }
  const OutputOptions& output() const { return folder_.options(); }
  bool profiles(int64_t step) const;
  // Evaluates, records and saves, as far as each is due.
  void close_step();
  std::optional<RunProgress::Best> improvement() const;
  void judge_step(Json& metrics);
  // Starts saving, unless the weights are dead. Returns what is wrong with them then.
  std::string try_saving(const std::optional<RunProgress::Best>& better = {});
  [[noreturn]] void stop_diverged(const std::string& cause);
  void save_or_fail();
  void finish_saving();
  Json finish() const;
  // Returns the folders.
  std::vector<std::string> export_result() const;
  std::string next_command(const std::string& final) const;
  Health health_of_weights() const;

  const JobPlan& plan_;
  RunConfig config_;
  CommandLine line_;
  RunFolder& folder_;
  ModelSource& source_;
  Host& host_;
  Job* job_ = nullptr;  // during train()
  std::unique_ptr<Decoder> model_;
  std::unique_ptr<Trainer> trainer_;
  std::unique_ptr<RunSaver> saver_;
  PeakRate peak_rate_;

  RunProgress progress_;
  int64_t last_step_ = 0;  // of this start
  bool has_begun_ = false;
  Json first_evaluation_ = Json::object();  // until step 1 records it
  StepTotals step_;
  Stopwatch since_step_began_;
  Stopwatch since_save_;
  HealthJudge judge_;
  WeightProbe new_probe_;  // of the step that was just applied
  WeightProbe probe_;      // of the last that was healthy
};

}  // namespace onefold
