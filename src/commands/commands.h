#pragma once

#include "cli/parser.h"
#include "host/host.h"

namespace onefold {

// Runs `onefold ARGUMENTS...`. Throws a Refusal, a Failure or Interrupted.
void run_command_line(const Arguments& arguments, Host& host);

void run_sft(const Arguments& arguments, Host& host);
void run_dpo(const Arguments& arguments, Host& host);
void run_rm(const Arguments& arguments, Host& host);
void run_distill(const Arguments& arguments, Host& host);
void run_grpo(const Arguments& arguments, Host& host);
void run_generate(const Arguments& arguments, Host& host);
void run_serve(const Arguments& arguments, Host& host);
void run_chat(const Arguments& arguments, Host& host);
void run_score(const Arguments& arguments, Host& host);
void run_inspect(const Arguments& arguments, Host& host);
void run_grade(const Arguments& arguments, Host& host);
void run_export(const Arguments& arguments, Host& host);
void run_plan(const Arguments& arguments, Host& host);
void run_doctor(const Arguments& arguments, Host& host);
void run_compare(const Arguments& arguments, Host& host);
void run_bench(const Arguments& arguments, Host& host);
void run_report(const Arguments& arguments, Host& host);

}  // namespace onefold
