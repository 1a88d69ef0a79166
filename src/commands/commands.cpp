#include "commands/commands.h"

#include <array>

#include <c10/util/Exception.h>

#include "base/error.h"
#include "base/log.h"
#include "base/stop_signal.h"
#include "checks/qualification.h"

namespace onefold {
namespace {

struct Command {
  std::string_view name;
  void (*run)(const Arguments&, Host&);
  std::string_view summary;
};

constexpr auto kCommands = std::to_array<Command>({
    {"sft", run_sft, "Fine-tune on examples, all weights or LoRA"},
    {"dpo", run_dpo, "Teach a model to prefer the better answer of each pair"},
    {"rm", run_rm, "Train a reward model on such pairs"},
    {"distill", run_distill, "Have a model learn from a teacher, on its own answers"},
    {"grpo", run_grpo, "Improve a model by reinforcement learning from rewards"},
    {"generate", run_generate, "Sample answers to prompts, and grade them"},
    {"serve", run_serve, "Answer requests of OpenAI's API"},
    {"chat", run_chat, "Talk to a model in the terminal"},
    {"score", run_score, "Give the log-prob of every token of a data set"},
    {"inspect", run_inspect, "Show each row as it will be trained"},
    {"grade", run_grade, "Score saved responses with a reward"},
    {"export", run_export, "Turn a checkpoint, or a model and an adapter, into Hugging Face files"},
    {"plan", run_plan, "Check a job's data, rewards, layout and memory, without running it"},
    {"doctor", run_doctor, "Check the versions, the devices, and every kernel and collective"},
    {"compare", run_compare, "Lay two runs over each other, and say whether they agree"},
    {"bench", run_bench, "Measure training and sampling on this machine, against its ceilings"},
    {"report", run_report, "Rewrite a run's report.html"},
});

std::string usage() {
  std::string text = "Post-training for language models.\n\nUsage: onefold COMMAND [OPTIONS]\n\n";
  for (const Command& command : kCommands) text += formatted("  {:<10}{}\n", command.name, command.summary);
  return text +
         "\n`onefold COMMAND --help` lists a command's options. `onefold quickstart` trains a small model "
         "on\n"
         "data that it makes itself, and `onefold recipes` lists the configs of larger jobs.";
}

const Command& find_command(const std::string& name) {
  std::vector<std::string> names;
  for (const Command& command : kCommands) {
    if (command.name == name) return command;
    names.emplace_back(command.name);
  }
  refuse(R"(there is no command "{}"; use one of {})", name, joined(names, ", "));
}

}  // namespace

void run_command_line(const Arguments& arguments, Host& host) {
  if (arguments.empty() || arguments[0] == "--help" || arguments[0] == "-h") {
    host.console.emit({}, usage());
    return;
  }
  if (arguments[0] == kQualifyCommand) {
    run_trials({arguments.begin() + 1, arguments.end()}, host);
    return;
  }
  const Command& command = find_command(arguments[0]);
  const LogSink to_host([&](const std::string& line) { host.console.message(line); });
  try {
    const StopSignalScope signals;
    command.run({arguments.begin() + 1, arguments.end()}, host);
  } catch (const HelpRequested& help) {
    host.console.emit({{"summary", command.summary}, {"options", *help.options}},
                      formatted("{}.\n{}", command.summary, help.what()));
  } catch (const c10::OutOfMemoryError& error) {
    fail(
        "the device ran out of memory; lower --max-tokens-per-gpu or --kv-pool-tokens, or pass "
        "--recompute-granularity full\n{}",
        error.what_without_backtrace());
  } catch (const c10::Error& error) {
    fail("{}", error.what_without_backtrace());
  } catch (const fs::filesystem_error& error) {
    fail("{}: {}; check the path and the free space", error.path1().string(), error.code().message());
  }
}

}  // namespace onefold
