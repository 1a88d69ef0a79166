#include "device/graph.h"

#include <utility>

#include "device/backend.h"

namespace onefold {
namespace {

thread_local HostGraphsScope::Source graph_source;

}  // namespace

HostGraphsScope::HostGraphsScope(Source source) : outer_(std::exchange(graph_source, std::move(source))) {}

HostGraphsScope::~HostGraphsScope() { graph_source = std::move(outer_); }

bool host_has_graphs() { return static_cast<bool>(graph_source); }

std::unique_ptr<GraphPool> host_graph_pool() { return graph_source(backend().profile().kind); }

}  // namespace onefold
