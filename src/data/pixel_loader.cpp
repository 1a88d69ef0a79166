#include "data/pixel_loader.h"

#include <algorithm>

#include "base/error.h"
#include "data/image_reader.h"

namespace onefold {
namespace {

constexpr int kDecodingThreads = 4;
constexpr int64_t kMostBytesAhead = int64_t{256} << 20U;
constexpr std::chrono::minutes kLongestDecoding{5};

std::string name_of(const Image& image) { return image.path.empty() ? "an embedded image" : image.path; }

}  // namespace

PixelLoader::PixelLoader(ImageCodec& codec) : codec_(codec) {
  for (int i = 0; i < kDecodingThreads; ++i) workers_.emplace_back([this] { work(); });
}

PixelLoader::~PixelLoader() {
  {
    const std::scoped_lock lock(mutex_);
    is_closing_ = true;
  }
  changed_.notify_all();
  for (std::thread& worker : workers_) worker.join();
}

PixelLoader::Jobs::iterator PixelLoader::find(const Image& image) {
  return std::ranges::find(jobs_, image.key().bits(),
                           [](const auto& job) { return job->image.key().bits(); });
}

void PixelLoader::expect(const Image& image) {
  const std::scoped_lock lock(mutex_);
  if (find(image) != jobs_.end()) return;
  jobs_.push_back(std::make_shared<Job>(Job{image}));
  changed_.notify_all();
}

std::string PixelLoader::take(const Image& image) {
  std::unique_lock lock(mutex_);
  if (const auto expected = find(image); expected != jobs_.end()) {
    jobs_.erase(jobs_.begin(), expected);
  } else {
    jobs_.push_front(std::make_shared<Job>(Job{image}));
  }
  const std::shared_ptr<Job> job = jobs_.front();
  changed_.notify_all();
  if (!changed_.wait_for(lock, kLongestDecoding, [&] { return job->is_done; }))
    fail("{} was not decoded within {} minutes; check its disk", name_of(image), kLongestDecoding.count());
  jobs_.pop_front();
  changed_.notify_all();
  if (!job->failure.empty())
    fail("{} was fine when the job began, and now: {}; restore it", name_of(image), job->failure);
  ++taken_;
  return std::move(job->pixels);
}

std::string PixelLoader::thumbnail(const Image& image) const {
  return codec_.thumbnail(encoded_bytes(image));
}

std::shared_ptr<PixelLoader::Job> PixelLoader::next_job() const {
  int64_t bytes = 0;
  for (auto job = jobs_.begin(); job != jobs_.end() && bytes < kMostBytesAhead; ++job) {
    if (!(*job)->is_begun) return *job;
    bytes += 3 * (*job)->image.tokens() * (*job)->image.token_side * (*job)->image.token_side;
  }
  return nullptr;
}

void PixelLoader::work() {
  std::unique_lock lock(mutex_);
  while (!is_closing_) {
    const std::shared_ptr<Job> job = next_job();
    if (!job) {
      changed_.wait(lock);
      continue;
    }
    job->is_begun = true;
    lock.unlock();
    try {
      const Image& image = job->image;
      const SharedBytes bytes = encoded_bytes(image);
      if (hash_of(bytes.view()) != image.digest) fail("it has changed");
      job->pixels = codec_.decode(bytes, image.columns * image.token_side, image.rows * image.token_side);
    } catch (const std::exception& error) {
      job->failure = gist_of(error.what());
    }
    lock.lock();
    job->is_done = true;
    changed_.notify_all();
  }
}

}  // namespace onefold
