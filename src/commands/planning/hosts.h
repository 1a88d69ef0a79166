#pragma once

#include "cli/parser.h"
#include "commands/planning/findings.h"
#include "plan/job_plan.h"
#include "run/ranks.h"

namespace onefold {

// The fullest host's memory, against `limit` if there is one.
void check_host_memory(const JobPlan& plan, std::optional<int64_t> limit, Findings& findings);
// Names the groups of ranks that lie on more than one host.
void check_groups(const JobPlan& plan, Findings& findings);
// `arguments` are those of `plan COMMAND`, of which `own_options` are left out. No secret is shown.
void add_commands(const CommandLine& line, const Arguments& arguments, std::string_view own_options,
                  const Ranks& ranks, Findings& findings);

}  // namespace onefold
