#include "byte_tokenizer.h"
#include "sampling/episode_driver.h"
#include "support.h"
#include "train/scorer.h"

namespace onefold::testing {
namespace {

// Plays tools, a gym or an agent at random, and answers each message after a random delay.
class RandomEnvironment final : public Mailbox {
 public:
  explicit RandomEnvironment(int64_t seed) : random_(seed) {}

  Json describe() const override { return {{"tools", Json::parse(R"([{"function": {"name": "f"}}])")}}; }

  void send(const Json& messages) override {
    for (const Json& message : messages) {
      if (member(message, "do") == "release") continue;
      const int64_t episode =
          message.contains("request") ? askers_.at(message["request"]) : message["episode"].get<int64_t>();
      Json reply = chance(30) ? Json{{"failure", "it died"}} : reply_to(message, episode);
      reply["episode"] = episode;
      replies_.push_back(std::move(reply));
    }
  }

  Json receive(double /*seconds*/) override {
    Json due = Json::array();
    for (Json& reply : std::exchange(replies_, {})) (chance(3) ? due : replies_).push_back(std::move(reply));
    return due;
  }

 private:
  bool chance(uint32_t one_in) { return random_() % one_in == 0; }

  Json said_by(const char* role) {
    std::string text;
    while (!chance(4))
      text += std::array{"é", "<|im_end|>", "</think>", "<tool_call>", "x"}.at(random_() % 5);
    return {{"role", role}, {"content", text}};
  }

  Json reply_to(const Json& message, int64_t episode) {
    const Json& action = member(message, "do");
    if (action == "reset") return {{"messages", Json::array({said_by("user")})}};
    if (action == "call") return {{"messages", Json::array({said_by("tool")})}, {"errors", 0}};
    if (action == "step") return {{"messages", Json::array({said_by("user")})}, {"is_done", chance(5)}};
    if (action == "close" || member(message, "status") == 400 || (action.is_null() && chance(6)))
      return {{"reward", 1}};

    // The agent goes on, or goes back, or edits what the model has said.
    Json& history = histories_[episode];
    if (action.is_null()) history.push_back(message["body"]["choices"][0]["message"]);
    if (!history.empty() && chance(3)) history.get_ref<Json::array_t&>().resize(random_() % history.size());
    if (!history.empty() && chance(6)) history.back()["content"] = "edited";
    history.push_back(said_by("user"));
    askers_.push_back(episode);
    return {{"request", askers_.size() - 1},
            {"body", to_text({{"messages", history}, {"tools", describe()["tools"]}, {"stop", "ab"}})}};
  }

  std::mt19937 random_;
  Json replies_ = Json::array();
  std::map<int64_t, Json> histories_;
  Shape askers_;  // by request
};

class EpisodeTest : public CpuTest {
 protected:
  // With each sampled token, all the tokens before it.
  using Sampled = std::multiset<TokenIds>;

  static void add_sampled(const Trajectory& trajectory, Sampled& sampled) {
    ASSERT_EQ(trajectory.tokens.size(), trajectory.loss_mask.size());
    for (int64_t i = 0; i < std::ssize(trajectory.tokens); ++i) {
      if (trajectory.loss_mask[i] == 1)
        sampled.emplace(trajectory.tokens.begin(), trajectory.tokens.begin() + i + 1);
    }
  }

  std::vector<Trajectory> play(EpisodeKind kind, int64_t seed) {
    const EpisodeSetup setup{
        {kind, between(1, 6), between(2, 30), between(4, 30), /*needs_own_reward=*/false, between(1, 9)},
        std::make_unique<Dialogue>(encoder),
        std::make_unique<RandomEnvironment>(seed)};
    const RolloutConfig config{.sampling = {{},
                                            {ByteTokenizer::kEnd},
                                            model->spec().experts.count > 0,
                                            setup.dialogue->token_texts()},
                               .answers = 3,
                               .max_new_tokens = between(20, 120),
                               .is_multi_turn = true,
                               .prompt_growth = 60,
                               .prompt_limit = 60};
    const std::vector<Prompt> prompts(2, {.tokens = encoder.rendered("<|im_start|>user\nGo<|im_end|>\n"),
                                          .messages = Json::array(),
                                          .template_variables = Json::object()});
    std::vector<Draw> draws = draw_each(prompts, RandomKey(seed));
    draws[1].group = 1;
    const int64_t block = between(1, 3);
    RolloutEngine engine(
        *model, config.sampling,
        limits_for(10, 2, config,
                   {ceil_div(config.longest_sequence(10), block), block, between(2, 6), between(9, 99)}));
    EpisodeDriver driver(setup, /*replicas=*/1, /*room=*/4);
    driver.add(draws, config);
    sampled.clear();
    for (int steps = 0; !driver.is_idle() && steps < 100000; ++steps) {
      driver.listen(0);
      for (const Order& order : driver.take_orders()) order.apply_to(engine);
      for (Trajectory& turn : engine.step(0)) {
        add_sampled(turn, sampled);
        driver.receive(std::move(turn));
      }
    }
    preemptions += engine.preemptions();
    std::vector<Trajectory> episodes;
    for (EpisodeDriver::Played& played : driver.take_groups())
      std::ranges::move(played.group, std::back_inserter(episodes));
    return episodes;
  }

  // Its head has few tokens that it could choose, so that they often make a call.
  void make_model(Json config) {
    config["vocab_size"] = ByteTokenizer::kFirstPiece + 1;
    model = tiny_model(Trainable::kNothing, config);
    const c10::NoGradGuard no_graph;
    for (const Parameter& parameter : model->parameters()) {
      if (parameter.name.find("embed_tokens") != kNowhere) parameter.weight.value.select(1, 0).fill_(20);
      if (parameter.name.ends_with("model.norm.weight")) parameter.weight.value.fill_(1);
    }
    const Tensor head = model->head().value;
    head.select(1, 0).fill_(-3);
    for (const int64_t token : Shape{'a', 'b', 0xC3, 0xFF, ByteTokenizer::kEnd, ByteTokenizer::kFirstPiece})
      head[token][0] = 0;
  }

  Encoder encoder =
      ByteTokenizer::encoder(kHermesForm, {R"(<tool_call>{"name": "f", "arguments": {}}</tool_call>)"});
  std::unique_ptr<Decoder> model;
  Sampled sampled;
  int64_t preemptions = 0;
};

TEST_F(EpisodeTest, EachSampledTokenIsTrainedOnceAfterTheTokensThatItWasSampledAfter) {
  std::map<std::string, int64_t> seen;
  for (int trial = 0; trial < 90; ++trial) {
    make_model(trial % 2 == 0 ? tiny_config() : hybrid_config());
    const std::vector<Trajectory> episodes =
        play(std::array{EpisodeKind::kTools, EpisodeKind::kGym, EpisodeKind::kAgent}.at(trial % 3), trial);
    ASSERT_EQ(episodes.size(), 6);
    Sampled trained;
    std::vector<Sample> samples;
    std::vector<float> logprobs;
    for (const Trajectory& episode : episodes) {
      seen["forks"] += episode.episode.forks;
      seen["calls"] += episode.episode.tool_calls;
      seen["failures"] += episode.episode.has_failed ? 1 : 0;
      seen["cut off"] += episode.truncated() ? 1 : 0;
      episode.for_each_branch([&](const Trajectory& branch) {
        add_sampled(branch, trained);
        seen["broken text"] += std::ranges::count(branch.tokens, 0xFF);
        if (branch.logprobs.empty()) return;
        samples.push_back({.tokens = branch.tokens, .is_target = branch.loss_mask, .routes = branch.routes});
        logprobs.insert(logprobs.end(), branch.logprobs.begin(), branch.logprobs.end());
        // No observation opens a turn, or closes one, by spelling the token.
        EXPECT_EQ(std::ranges::count(branch.tokens, ByteTokenizer::kStart) + (trial % 3 == 0 ? 1 : 0),
                  std::ranges::count(branch.tokens, ByteTokenizer::kEnd) +
                      (branch.tokens.back() == ByteTokenizer::kEnd ? 0 : 1));
      });
    }
    ASSERT_EQ(trained, sampled);
    EXPECT_LT(
        error_of(score_samples(*model, samples, {.tokens = 500}).logprobs, to_tensor(logprobs, at::kCPU)),
        1e-4);
  }
  seen["preemptions"] = preemptions;
  for (const auto& [what, count] : seen) EXPECT_GT(count, 5) << what;
}

}  // namespace
}  // namespace onefold::testing
