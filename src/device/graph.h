#pragma once

#include <functional>
#include <memory>
#include <string>

#include "base/interface.h"
#include "base/numbers.h"

namespace onefold {

// The launches of some work, recorded with their addresses and host-side arguments.
class Graph : public Interface {
 public:
  // Does not wait. `host_lengths` replace those of PagedRows, where a vendor's attention takes them: one list
  // for all its calls, or one for each.
  virtual void replay(const std::vector<Shape>& host_lengths) = 0;
};

// Memory for the tensors that graphs make. They share it, so a result must be copied out within its graph.
class GraphPool : public Interface {
 public:
  // Computes nothing. The work has run before, so that every library has set itself up.
  virtual std::unique_ptr<Graph> capture(const std::function<void()>& work) = 0;
};

// The vendors' graphs have a C++ interface only behind their toolkits' headers, so the host supplies them,
// for the calling thread and while this lives.
class HostGraphsScope : NonCopyable {
 public:
  using Source = std::function<std::unique_ptr<GraphPool>(const std::string& device)>;

  explicit HostGraphsScope(Source source);
  ~HostGraphsScope();

 private:
  Source outer_;
};

bool host_has_graphs();
// On the active backend's device.
std::unique_ptr<GraphPool> host_graph_pool();

}  // namespace onefold
