#include "base/log.h"
#include "base/stop_signal.h"
#include "commands/commands.h"
#include "commands/options/rollout_options.h"
#include "commands/options/shared_options.h"
#include "plan/memory_advice.h"
#include "run/rank.h"
#include "serve/service.h"

namespace onefold {
namespace {

constexpr int64_t kUsualContext = 32768;
// On a CPU the cache would in time fill all the memory that is free.
constexpr int64_t kUsualPoolOnCpu = 65536;

// Of `serve` and `chat` alike.
struct ServedModel {
  void declare(Parser& parser) {
    declare_model(parser, model);
    engines.declare_engines(parser, sizes);
    declare_template(parser, text);
    declare_device(parser, device);
  }

  ModelOptions model;
  RolloutOptions engines{.answers = 1};
  Sizes sizes;
  TextOptions text;
  DeviceOptions device{.samples = true};
};

struct ServeOptions {
  void declare(Parser& parser) {
    auto add = parser.section("Server");
    add("host", host, "The address to listen at; any but loopback needs --api-key");
    add("port", port, "The port to listen at; 0 takes a free one").within(0, 65535);
    add("api-key", key, "The bearer key that clients must send (default: ONEFOLD_API_KEY)").is_secret();
    add("served-model-name", name, "The model's name in replies (default: --model)");
    add("max-open-requests", most_requests, "Requests that may run or wait at once; more get a 429")
        .at_least(1);
    add("max-request-bytes", most_bytes, "The largest body of a request; a larger one gets a 413")
        .at_least(1);
    add("shutdown-timeout", seconds_to_close, "Seconds that open requests get to finish after a signal")
        .within(0, 1e6);
    add("language-model-only", served.model.images.is_off,
        "Take no images, and leave the vision tower unloaded");
    served.declare(parser);
  }

  Json endpoint() const {
    return {{"host", host},
            {"port", port},
            {"key", key},
            {"most_requests", most_requests},
            {"most_bytes", most_bytes},
            {"seconds_to_close", seconds_to_close}};
  }

  ServedModel served;
  std::string host = "127.0.0.1";
  int64_t port = 8000;
  std::string key;
  std::string name;
  int64_t most_requests = 512;
  int64_t most_bytes = int64_t{4} << 20U;
  double seconds_to_close = 10;
};

struct ChatOptions {
  void declare(Parser& parser) {
    auto add = parser.section("Conversation");
    add("temperature", temperature, "Sampling temperature; 0 is greedy")
        .within(0, 100)
        .alias("rollout-temperature");
    add("top-p", top_p, "Sample from the most likely tokens whose probabilities add up to this value")
        .within(1e-9, 1);
    add("max-tokens", max_tokens, "Maximum tokens per answer (default: what the context leaves)")
        .within(1, 1e9)
        .alias("rollout-max-response-len");
    served.declare(parser);
  }

  ServedModel served{.model = {.images = {.is_off = true}}, .sizes = {.running_sequences = 1}};
  double temperature = 0.7;
  double top_p = 1;
  std::optional<int64_t> max_tokens;
};

SchedulerLimits plan_engines(const ServedModel& options, const Workload& workload,
                             const DeviceProfile& device) {
  const int64_t most = workload.spec.max_positions;
  const int64_t context = options.model.context.value_or(
      std::min({most, kUsualContext, options.sizes.pool_tokens.value_or(kUsualContext)}));
  if (options.sizes.pool_tokens.value_or(context) <
      SchedulerLimits{.block_tokens = 1}.with_window_of(workload.spec).held(context))
    refuse("--kv-pool-tokens cannot hold one sequence of --max-model-len; raise the one or lower the other");
  const DataFacts facts{.longest_prompt = 1,
                        .prompts_at_once = kMostRanks * 1000,
                        .longest_answers = {.max_new_tokens = context - 1, .is_multi_turn = true}};
  Sizes sizes = options.sizes;
  if (device.is_host() && !sizes.pool_tokens) {
    const int64_t fitting = plan_job({workload, sizes}, device, facts).sizes.pool_tokens.value_or(context);
    sizes.pool_tokens = std::min(fitting, std::max(context, kUsualPoolOnCpu));
  }
  const JobPlan plan = plan_job({workload, sizes}, device, facts);
  report(plan.memory);
  note("context  {} tokens; {} at once", context, counted(plan.scheduler.running_sequences, "answer"));
  return limits_for(facts.longest_prompt, facts.prompts_at_once, facts.longest_answers, plan.scheduler);
}

void serve_from(const ServedModel& options, const std::string& name, Json endpoint_options,
                const CommandLine& line, Host& host) {
  ModelSource source(options.model, host.files);
  const ImageRules images = source.image_rules();
  if (images.obstacle.empty() && source.has_weights_of_a_tower()) source.see_images();
  const Ranks ranks = Ranks::count(options.device, host.cluster);
  const Workload::Sampling sampling =
      options.engines.sampling(source.spec(), ranks.layout_for(source.spec()));
  const Workload workload{
      .spec = source.spec(),
      .lora = source.adapter_spec(),
      .layout = sampling.layout,
      .largest_image = images.obstacle.empty()
                           ? std::min(images.most_tokens(), options.model.context.value_or(kUsualContext))
                           : 0,
      .sampling = sampling};
  if (hand_over_to_launcher(ranks, source.spec(), line, host.cluster)) return;
  const Rank rank(ranks, source, line, host);
  const World& world = rank.world();
  check_state_fits({workload, rank.device()});
  const SchedulerLimits limits = plan_engines(options, workload, rank.device());

  if (!source.pretrained().has_tokenizer()) refuse("the model has no tokenizer.json; add one");
  const Encoder encoder = source.make_encoder(options.text, limits.longest_sequence);
  const Dialogue dialogue(encoder);
  if (line.command == "chat" && encoder.chat_template() == nullptr)
    refuse("a conversation needs a chat template; use a model that has one");
  // Before the weights, so that a port that is taken is refused at once.
  endpoint_options["model"] = name;
  const auto endpoint = world.leads() ? host.files.open_endpoint(endpoint_options) : nullptr;
  const auto model = source.load(source.adapter_spec(), Trainable::kNothing, {world, sampling.layout});
  RolloutEngine engine(*model, {.stop_tokens = encoder.stop_tokens(), .token_texts = dialogue.token_texts()},
                       limits);
  world.barrier();

  const DeferredStop until_it_has_closed;
  std::optional<Service> service;
  if (endpoint) {
    service.emplace(Service::Config{name, sampling.layout.data(), limits.longest_sequence, limits.slots(),
                                    options.model.seed, source.spec().vision.has_value()},
                    dialogue, *endpoint);
    endpoint->send(Json::array({{{"do", "open"}}}));
  }
  run_engines(
      model->mesh(), engine,
      {.exchange = [&](const auto& reports) { return service->exchange(reports); }, .is_interactive = true});
}

}  // namespace

void run_serve(const Arguments& arguments, Host& host) {
  const auto [options, line] =
      parse<ServeOptions>({"serve", "--model runs/grpo/final --port 8000"}, arguments, host.files);
  serve_from(options.served, options.name.empty() ? options.served.model.model : options.name,
             options.endpoint(), line, host);
}

void run_chat(const Arguments& arguments, Host& host) {
  const auto [options, line] = parse<ChatOptions>({"chat", "--model runs/grpo/final"}, arguments, host.files);
  if (options.served.device.ray_address)
    refuse("ranks on Ray cannot read this terminal; drop --ray-address, or use serve");
  const Json request{{"temperature", options.temperature},
                     {"top_p", options.top_p},
                     {"max_tokens", or_null(options.max_tokens)}};
  serve_from(options.served, options.served.model.model, {{"request", request}}, line, host);
}

}  // namespace onefold
