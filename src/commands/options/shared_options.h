#pragma once

#include "cli/parser.h"
#include "plan/job_plan.h"
#include "run/model_source.h"
#include "run/ranks.h"

namespace onefold {

// The groups that most commands have.
void declare_model(Parser& parser, ModelOptions& options);
// The part of declare_text() that needs no rows.
void declare_template(Parser& parser, TextOptions& options);
void declare_text(Parser& parser, TextOptions& options);
void declare_micro_batches(Parser& parser, Sizes& sizes);
void declare_device(Parser& parser, DeviceOptions& options);

std::vector<std::string> dtype_choices();

}  // namespace onefold
