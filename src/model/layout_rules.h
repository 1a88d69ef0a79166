#pragma once

#include <optional>

#include "model/spec.h"
#include "parallel/layout.h"

namespace onefold {

// Refuses a layout that the model or the number of ranks does not allow, with the values that would work.
void check_layout(const ModelSpec& spec, const Layout& layout);

// The same for a frozen model on the trainer's ranks. A dense one leaves their expert groups unused.
void check_frozen_layout(const ModelSpec& spec, Layout layout);

// Every layout of this many ranks that the model allows.
std::vector<Layout> possible_layouts(const ModelSpec& spec, int64_t ranks);

// How the trainer's ranks sample, in engines of `engine_ranks`, or by default with the trainer's tensor and
// expert groups. An engine has no pipeline, and context ranks sample as replicas. Refuses a size that does
// not work, with those that would.
Layout sampler_layout(const ModelSpec& spec, const Layout& trainer, std::optional<int64_t> engine_ranks);

// The same on `ranks` of their own, where by default an engine is as large as divides them.
Layout separate_sampler_layout(const ModelSpec& spec, const Layout& trainer, int64_t ranks,
                               std::optional<int64_t> engine_ranks);

// "8 ranks: tensor 2 x data 2 x pipeline 2 (3, 2 layers), experts over 4"
std::string layout_text(const ModelSpec& spec, const Layout& layout);

}  // namespace onefold
