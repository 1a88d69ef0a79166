#pragma once

#include <random>

#include <ATen/CPUGeneratorImpl.h>
#include <gtest/gtest.h>

#include "backends/select.h"
#include "base/error.h"
#include "model/decoder.h"

namespace onefold::testing {

// Runs each test with an fp32 CPU backend, seeded randomness and a folder of its own.
class CpuTest : public ::testing::Test {
 protected:
  explicit CpuTest(const BackendRequest& request = {.device = "cpu"}) : scope_(select_backend(request)) {
    folder = fs::temp_directory_path() / formatted("onefold-test-{}", getpid());
    make_directories(folder);
  }
  void TearDown() override { fs::remove_all(folder); }

  int64_t between(int64_t low, int64_t high) {
    return std::uniform_int_distribution<int64_t>(low, high)(random_);
  }

  Tensor normal(const Shape& shape) { return at::empty(shape, at::kFloat).normal_(0, 1, generator_); }

  TokenIds random_tokens(int64_t count, int64_t vocabulary) {
    TokenIds tokens(count);
    for (TokenId& token : tokens) token = static_cast<TokenId>(between(0, vocabulary - 1));
    return tokens;
  }

  fs::path folder;

 private:
  BackendScope scope_;
  std::mt19937 random_{7};
  at::Generator generator_ = at::detail::createCPUGenerator(7);
};

// The largest difference, as a share of the largest expected value or of 1.
inline double error_of(const Tensor& actual, const Tensor& expected) {
  const Tensor wanted = expected.to(at::kCPU, at::kFloat);
  return (actual.to(at::kCPU, at::kFloat) - wanted).abs().max().item<double>() /
         std::max(1.0, wanted.abs().max().item<double>());
}

inline Json tiny_config() {
  return {{"model_type", "qwen3"},    {"num_hidden_layers", 2},   {"hidden_size", 24},
          {"num_attention_heads", 4}, {"num_key_value_heads", 2}, {"head_dim", 8},
          {"intermediate_size", 40},  {"vocab_size", 53},         {"attention_bias", true}};
}

// Holds the keys of every family. With heads this small a DeltaNet's output is often near zero, and a small
// epsilon would let its norm magnify rounding a thousandfold.
inline Json hybrid_config() {
  Json config = tiny_config();
  config.update({{"model_type", "qwen3_5_moe"},
                 {"num_hidden_layers", 3},
                 {"full_attention_interval", 2},
                 {"rms_norm_eps", 1e-2},
                 {"intermediate_size", 37},
                 {"linear_num_key_heads", 4},
                 {"linear_num_value_heads", 8},
                 {"linear_key_head_dim", 6},
                 {"linear_value_head_dim", 5},
                 {"num_experts", 8},
                 {"num_experts_per_tok", 2},
                 {"moe_intermediate_size", 11},
                 {"shared_expert_intermediate_size", 13}});
  return config;
}

// Its window is in the last two of three layers, or in all.
inline Json sliding_config(bool everywhere) {
  Json config = tiny_config();
  config.update({{"num_hidden_layers", 3},
                 {"use_sliding_window", true},
                 {"sliding_window", everywhere ? 7 : 19},
                 {"max_window_layers", everywhere ? 0 : 1}});
  return config;
}

// With a sigmoid router in groups.
inline Json latent_config() {
  Json config = hybrid_config();
  config.update({{"model_type", "deepseek_v3"},
                 {"num_key_value_heads", 4},
                 {"head_dim", 4},
                 {"q_lora_rank", 9},
                 {"kv_lora_rank", 13},
                 {"qk_nope_head_dim", 6},
                 {"qk_rope_head_dim", 4},
                 {"v_head_dim", 7},
                 {"n_routed_experts", 8},
                 {"n_group", 4},
                 {"topk_group", 2},
                 {"first_k_dense_replace", 1}});
  return config;
}

inline std::unique_ptr<Decoder> tiny_model(Trainable trainable, const Json& config = tiny_config()) {
  auto model =
      std::make_unique<Decoder>(ModelSpec::from_config(config, "the test's config"), std::nullopt, trainable);
  model->parameters().load(random_weights(/*seed=*/1, /*normal_deviation=*/0.3));
  return model;
}

// The message of the exception that `action` throws, or nothing.
template <typename Error = Refusal>
std::string message_of(const std::function<void()>& action) {
  try {
    action();
  } catch (const Error& error) {
    return error.what();
  }
  return "";
}

}  // namespace onefold::testing
