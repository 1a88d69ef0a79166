#include "parallel/channel.h"

namespace onefold {
namespace {

// The group lists the sender first.
constexpr int64_t kSender = 0;
constexpr int64_t kReceiver = 1;

}  // namespace

Channel::Channel(const World& world, int64_t from, int64_t to)
    : pair_(world.group({from, to}, Traffic::kMessages)) {}

Channel::~Channel() {
  if (listener_.joinable()) listener_.detach();
}

void Channel::send_bytes(std::string bytes) const { onefold::send_bytes(pair_, std::move(bytes), kReceiver); }

void Channel::listen(std::function<void(std::string_view)> handle,
                     std::function<void(std::exception_ptr)> on_error) {
  listener_ = std::thread([pair = pair_, handle = std::move(handle), on_error = std::move(on_error)] {
    try {
      for (std::string bytes = receive_bytes(pair, kSender); !bytes.empty();
           bytes = receive_bytes(pair, kSender))
        handle(bytes);
    } catch (...) {
      on_error(std::current_exception());
    }
  });
}

// With an empty message.
void Channel::close() {
  if (pair_.rank() == kSender) {
    send_bytes({});
  } else {
    listener_.join();
  }
}

}  // namespace onefold
