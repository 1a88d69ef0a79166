#pragma once

#include <memory>

#include "base/interface.h"
#include "data/data_file.h"
#include "data/image_codec.h"
#include "data/tokenizer.h"
#include "host/mailbox.h"
#include "rewards/reward_function.h"

namespace onefold {

// Opens what the user names: hub repositories, data, tokenizers, rewards, environments and configs.
class Files : public Interface {
 public:
  // The local folder of a model on a hub, and the files of a data set's training rows. `hub` is --hub.
  virtual fs::path download_model(const std::string& hub, const std::string& repository,
                                  bool with_weights) = 0;
  virtual std::vector<fs::path> download_data(const std::string& hub, const std::string& repository) = 0;
  // `hints` has the file's "name" for messages, its "encoding" if the user gave one, the "columns" by which a
  // table's header is known, the "nested_columns", and the "largest_row" in bytes.
  virtual std::unique_ptr<DataFile> open_data(const fs::path& path, const Json& hints) = 0;
  // Without `applies_config`, the ids are those of tokenizer.json alone.
  virtual std::unique_ptr<Tokenizer> load_tokenizer(const fs::path& folder, bool applies_config) = 0;
  virtual ImageCodec& image_codec() = 0;
  // `source` is FILE.py:FUNCTION, MODULE:FUNCTION, "remote_rm" or "math_verify"; `options` are the command's.
  virtual std::unique_ptr<RewardFunction> load_reward(const std::string& source, const Json& options) = 0;
  // The tools, environment or agent that EpisodeOptions name.
  virtual std::unique_ptr<Mailbox> load_environment(const Json& options) = 0;
  // An HTTP server or, without a "host", a conversation in the terminal.
  virtual std::unique_ptr<Mailbox> open_endpoint(const Json& options) = 0;
  virtual Json read_yaml(const fs::path& path) = 0;
  virtual std::string to_yaml(const Json& value) = 0;
  // The scalars of the TensorBoard files at or under a path: {tag: [[step, value, wall time], ...]}.
  virtual Json read_events(const fs::path& path) = 0;

  virtual fs::path cache_folder() = 0;
  // Part of every cache key. It changes with any source of Onefold.
  virtual std::string build() = 0;
};

}  // namespace onefold
