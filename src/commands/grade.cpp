#include "base/log.h"
#include "commands/commands.h"
#include "commands/options/reward_options.h"
#include "commands/row_output.h"
#include "data/keys.h"
#include "data/prompts.h"
#include "rewards/reward_figures.h"

namespace onefold {
namespace {

struct GradeOptions {
  void declare(Parser& parser) {
    auto add = parser.section("Data");
    add("input", inputs, R"(Files of rows with "response" and "label")").required().names_a_path();
    add("output", output, "Output file, with one JSON line per row (default: standard output)")
        .names_a_path();
    add("data-encoding", encoding,
        "Encoding of data files that are not UTF-8 or UTF-16, such as gbk or cp1252");
    reward.declare(parser);
  }

  std::vector<std::string> inputs;
  std::string output;
  std::string encoding;
  RewardOptions reward;
};

// The row, as a reward sees a sample. A saved rollout brings the data's own "row".
Json sample_of(const Json& row, int64_t index, const std::string& label_key, bool needs_label) {
  if (field(row, "response").is_null()) reject_row(R"(the row has no "response", only {})", key_list(row));
  Json columns = Json::object();
  for (const auto& [key, value] : row.items()) {
    if (!is_same_key(key, "response")) columns[key] = value;
  }
  const Json& label = label_of(columns, label_key);
  const std::string expected_key = label_key.empty() ? "label" : label_key;
  if (needs_label && label.is_null() && !has_key(row, expected_key)) {
    refuse(R"(the row has no "{}", only {}; name the label's key with --label-key)", expected_key,
           key_list(row));
  }
  Json sample{{"prompt", ""},
              {"prompt_index", index},
              {"group", index},
              {"response_ids", Json::array()},
              {"prompt_ids", Json::array()},
              {"finish_reason", "stop"}};
  sample.update(row);
  sample.erase(kPickledEnvironment);
  sample.update({{"response", to_plain_text(field(row, "response"))},
                 {"label", label},
                 {"row", member(row, "row").is_object() ? row["row"] : columns}});
  return sample;
}

}  // namespace

void run_grade(const Arguments& arguments, Host& host) {
  const auto [options, line] = parse<GradeOptions>(
      {"grade", "--rm-type math --input runs/grpo/rollouts/round-000001.jsonl"}, arguments, host.files);
  const RewardOptions& reward = options.reward;
  const Rewards rewards = reward.build(line, host.files);
  if (rewards.empty()) refuse("there is no reward to grade with; pass --rm-type or --custom-rm-path");
  Json samples = Json::array();
  RowAccess access{
      .open = [&](const fs::path& path, const Json& hints) { return host.files.open_data(path, hints); },
      .encoding = options.encoding};
  access.own_keys = {reward.label_key};
  for_each_row(Rows(options.inputs, access), BadRows::kRefuse, [&](const Row& row, int64_t index) {
    samples.push_back(sample_of(row.value, index, reward.label_key, reward.has_builtin()));
  });

  RowOutput output(options.output, options.inputs, host.console);
  const std::vector<Rewarded> results = rewards.score(samples);
  std::vector<AnswerGroup> groups;
  RewardTally tally;
  for (size_t i = 0; i < results.size(); ++i) {
    const Rewarded& result = results[i];
    tally.add(result);
    Json graded{
        {"reward", or_null(result.reward)}, {"answer", or_null(result.answer)}, {"rewards", result.by_name}};
    if (!result.reward) graded["failure"] = result.failure;
    if (result.timed_out) graded["timed_out"] = true;
    if (!result.extras.empty()) graded["reward_extras"] = result.extras;
    if (i == 0 || samples[i]["group"] != samples[i - 1]["group"]) groups.emplace_back();
    groups.back().push_back(
        {.raw_reward = result.reward, .rewards_by_name = result.by_name, .reward_extras = result.extras});
    output.write(graded);
  }
  note("{}", RewardFigures(groups, rewards.names()).text(tally));
  tally.report_failures();
}

}  // namespace onefold
