#include "train/pipeline.h"

#include "base/stop_signal.h"
#include "device/backend.h"

namespace onefold {
namespace {

struct InFlight {
  std::unique_ptr<MicroBatch> micro;
  Tensor input;
  Tensor output;
};

// A link between two stages carries activations and gradients in one order, which both ends follow. So no
// exchange can deadlock, even where a send waits for its receive.
class Stage {
 public:
  Stage(const Decoder& model, const StageWork& work)
      : model_(model), work_(work), stages_(model.mesh()[Axis::kPipeline]) {}

  void receive(std::unique_ptr<MicroBatch> micro) {
    throw_if_stop_requested();
    InFlight& pass = passes_.emplace_back(std::move(micro));
    if (stages_.is_first()) return;
    pass.input = at::empty({model_.split_of(pass.micro->batch()).own().length, model_.spec().hidden},
                           backend().options());
    stages_.receive(pass.input, stages_.rank() - 1);
    pass.input.requires_grad_(c10::GradMode::is_enabled());
  }

  void forward(bool is_last_pass) {
    InFlight& pass = passes_.back();
    pass.output = work_.forward(*pass.micro, pass.input, is_last_pass);
    if (stages_.is_last()) {
      pass.output = pass.micro->predictors(pass.output);
    } else {
      stages_.send(pass.output, stages_.rank() + 1);
    }
  }

  // Of the oldest pass.
  void finish() {
    const InFlight pass = std::move(passes_.front());
    passes_.pop_front();
    const bool has_head = stages_.is_last() && pass.micro->target_split().rows > 0;
    Tensor gradient = has_head ? work_.head(*pass.micro, pass.output.detach()) : Tensor();
    if (!c10::GradMode::is_enabled()) return;
    if (!has_head) gradient = pass.output.new_empty(pass.output.sizes());
    if (!stages_.is_last()) stages_.receive(gradient, stages_.rank() + 1);
    ops::backward(pass.output, gradient);
    if (!stages_.is_first()) unsent_gradient_ = pass.input.grad();
  }

  void send_gradient() {
    if (unsent_gradient_.defined()) stages_.send(std::exchange(unsent_gradient_, {}), stages_.rank() - 1);
  }

  int64_t in_flight() const { return std::ssize(passes_); }
  int64_t depth() const { return c10::GradMode::is_enabled() ? stages_.size() - stages_.rank() : 1; }

 private:
  const Decoder& model_;
  const StageWork& work_;
  const Group& stages_;
  std::deque<InFlight> passes_;
  Tensor unsent_gradient_;
};

}  // namespace

void run_pipeline(const Decoder& model, const std::vector<Share>& shares, const StageWork& work,
                  std::optional<RandomKey> dropout_key) {
  for (const Share& share : shares) {
    for (const Sample& sample : share.samples) model.expect(sample.images);
  }
  Stage stage(model, work);
  for (const Share& share : shares) {
    stage.receive(
        std::make_unique<MicroBatch>(model.spec(), share, dropout_key, model.mesh()[Axis::kContext]));
    stage.send_gradient();
    stage.forward(&share == &shares.back());
    if (stage.in_flight() == stage.depth()) stage.finish();
  }
  for (stage.send_gradient(); stage.in_flight() > 0; stage.send_gradient()) stage.finish();
}

}  // namespace onefold
