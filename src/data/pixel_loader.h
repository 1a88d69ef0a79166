#pragma once

#include <condition_variable>
#include <list>
#include <mutex>
#include <thread>

#include "data/image.h"
#include "data/image_codec.h"

namespace onefold {

// Decodes and resizes images on threads of its own, ahead of their use and within a bounded memory.
class PixelLoader : NonCopyable {
 public:
  explicit PixelLoader(ImageCodec& codec);
  ~PixelLoader();

  // In the order in which they will be taken.
  void expect(const Image& image);
  // [height, width, 3] bytes. Those that were expected before it are dropped.
  std::string take(const Image& image);
  // How many were taken since the last call.
  int64_t count_taken() { return std::exchange(taken_, 0); }

  std::string thumbnail(const Image& image) const;

 private:
  struct Job {
    Image image;
    bool is_begun = false;
    bool is_done = false;
    std::string pixels;
    std::string failure;
  };
  using Jobs = std::list<std::shared_ptr<Job>>;

  Jobs::iterator find(const Image& image);
  // Null if all that there is room for have begun.
  std::shared_ptr<Job> next_job() const;
  void work();

  ImageCodec& codec_;
  std::mutex mutex_;
  std::condition_variable changed_;
  Jobs jobs_;
  bool is_closing_ = false;
  int64_t taken_ = 0;
  std::vector<std::thread> workers_;
};

}  // namespace onefold
