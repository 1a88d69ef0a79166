#pragma once

#include "base/interface.h"
#include "base/json.h"

namespace onefold {

// Something that the host runs beside the engine, and that neither side waits for: users' tools, environments
// and agents, or a server's clients. docs/architecture.md lists the messages.
class Mailbox : public Interface {
 public:
  virtual Json describe() const = 0;
  // Both are lists of messages. receive() waits this long at most for the first.
  virtual void send(const Json& messages) = 0;
  virtual Json receive(double seconds) = 0;
};

}  // namespace onefold
