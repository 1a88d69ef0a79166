#include "model/families/rope.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <numbers>

#include "base/error.h"
#include "base/numbers.h"
#include "model/families/readers.h"

namespace onefold {
namespace {

constexpr const char* kOriginalContext = "original_max_position_embeddings";
constexpr double kLargestFactor = 1e6;

// These say how heads turn, whatever the scaling. With text alone, M-RoPE's axes all have one position.
constexpr std::array kKeysOfAnyType{"rope_theta", "partial_rotary_factor", "mrope_section",
                                    "mrope_interleaved"};
constexpr std::array kKeysOfScaling{
    "rope_type",        "type",      "factor",    kOriginalContext, "low_freq_factor", "high_freq_factor",
    "attention_factor", "beta_fast", "beta_slow", "mscale",         "mscale_all_dim",  "truncate",
    "finetuned"};

const char* settings_key(const Json& config) {
  return member(config, "rope_scaling").is_object() ? "rope_scaling" : "rope_parameters";
}

std::string rope_type_of(const Json& settings) {
  return member_or(settings, "rope_type", member_or<std::string>(settings, "type", "default"));
}

// transformers takes a 0 for an absent value.
double nonzero_or(const Json& settings, const std::string& key, double fallback) {
  const double value = member_or(settings, key, 0.0);
  return value == 0 ? fallback : value;
}

double magnitude(double factor, double weight) {
  return factor <= 1 ? 1 : (0.1 * weight * std::log(factor)) + 1;
}

// Slows long wavelengths by `factor`, keeps short ones, and blends between the two.
float llama3_frequency(float frequency, const Json& rope) {
  const double low = rope.at("low_freq_factor");
  const double high = rope.at("high_freq_factor");
  const double turns =
      rope.at("original_max_position_embeddings").get<double>() * frequency / (2 * std::numbers::pi);
  const double kept = std::clamp((turns - low) / (high - low), 0.0, 1.0);
  return static_cast<float>(frequency * (kept + ((1 - kept) / rope.at("factor").get<double>())));
}

}  // namespace

Rope::Rope(const Json& config, int64_t stated_context)
    : config_(config),
      settings_(member(config, settings_key(config))),
      type_(rope_type_of(settings_)),
      stated_context_(stated_context) {
  if (type_ != "default" && type_ != "llama3" && type_ != "linear" && type_ != "yarn")
    refuse(R"(the RoPE type "{}" is not supported; Onefold has default, linear, llama3 and yarn)", type_);
  for (const auto& [key, value] : settings_.items()) {
    if (!value.is_null() &&
        std::ranges::count(kKeysOfAnyType, key) + std::ranges::count(kKeysOfScaling, key) == 0) {
      refuse(R"("{}" has "{}", which Onefold does not implement; remove it if the model does not use it)",
             settings_key(config), key);
    }
  }
  if (type_ != "default" && !settings_.contains("factor"))
    refuse(R"("{}" of the type "{}" has no "factor"; add one)", settings_key(config), type_);
}

int64_t Rope::original_context() const {
  return size_at(config_, kOriginalContext, size_at(settings_, kOriginalContext, stated_context_));
}

double Rope::factor() const {
  return type_ == "yarn" ? member_or(settings_, "factor", ratio(stated_context_, original_context()))
                         : settings_.at("factor").get<double>();
}

// A config may give the length before the scaling.
int64_t Rope::context() const {
  if (type_ != "linear" && type_ != "yarn") return stated_context_;
  const auto original = static_cast<double>(type_ == "linear" ? stated_context_ : original_context());
  return std::max<int64_t>(stated_context_,
                           std::llround(original * std::clamp(factor(), 1.0, kLargestFactor)));
}

// Pairs that turn often within the original context stay, slow ones are stretched, and a ramp lies between.
float Rope::yarn_frequency(float wavelength, int64_t pair, int64_t turning, double theta) const {
  const auto pair_that_turns = [&](double times) {
    return static_cast<double>(turning) *
           std::log(static_cast<double>(original_context()) / (times * 2 * std::numbers::pi)) /
           (2 * std::log(theta));
  };
  double low = pair_that_turns(nonzero_or(settings_, "beta_fast", 32));
  double high = pair_that_turns(nonzero_or(settings_, "beta_slow", 1));
  if (member_or(settings_, "truncate", true)) {
    low = std::floor(low);
    high = std::ceil(high);
  }
  low = std::max(low, 0.0);
  high = std::min(high, static_cast<double>(turning - 1));
  const double ramp =
      std::clamp((static_cast<double>(pair) - low) / (high == low ? 0.001 : high - low), 0.0, 1.0);
  const float stretched = 1 / (static_cast<float>(factor()) * wavelength);
  return static_cast<float>((stretched * ramp) + (1 / wavelength * (1 - ramp)));
}

double Rope::yarn_factor() const {
  const double weight = nonzero_or(settings_, "mscale", 0);
  const double of_all = nonzero_or(settings_, "mscale_all_dim", 0);
  return member_or(settings_, "attention_factor",
                   weight != 0 && of_all != 0 ? magnitude(factor(), weight) / magnitude(factor(), of_all)
                                              : magnitude(factor(), 1));
}

RotarySpec Rope::rotary(int64_t head_size, std::optional<double> default_share) const {
  const std::string share = "partial_rotary_factor";
  int64_t turning = head_size;
  if (default_share) {
    turning = static_cast<int64_t>(static_cast<double>(head_size) *
                                   member_or(settings_, share, member_or(config_, share, *default_share)));
  } else {
    require(config_, share, 1);
    require(settings_, share, 1);
  }
  if (turning % 2 != 0 || turning < 2 || turning > head_size) {
    refuse("{} of a head's {} dimensions are rotary; that must be an even number of them", turning,
           head_size);
  }
  const float theta = member_or(settings_, "rope_theta", member_or(config_, "rope_theta", 10000.0F));
  RotarySpec spec{.factor = type_ == "yarn" ? yarn_factor() : 1};
  for (int64_t i = 0; i < turning; i += 2) {
    // In fp32, as transformers does it: at late positions the last bit shows.
    const float wavelength = std::pow(theta, static_cast<float>(i) / static_cast<float>(turning));
    float frequency = 1 / wavelength;
    if (type_ == "llama3") frequency = llama3_frequency(frequency, settings_);
    if (type_ == "linear") frequency /= static_cast<float>(factor());
    if (type_ == "yarn") frequency = yarn_frequency(wavelength, i / 2, turning, theta);
    if (!std::isfinite(frequency) || frequency <= 0)
      refuse(R"(RoPE's frequencies come out as {}; "rope_theta" and any "factor" must be positive)",
             frequency);
    spec.frequencies.push_back(frequency);
  }
  return spec;
}

double score_factor_of_latents(const Json& config) {
  const Json& settings = member(config, settings_key(config));
  const double weight = rope_type_of(settings) == "default" ? 0 : nonzero_or(settings, "mscale_all_dim", 0);
  return weight == 0 ? 1 : std::pow(magnitude(settings.at("factor"), weight), 2);
}

// As in ms-swift and LLaMA-Factory, a factor that follows from the lengths is rounded up.
Json resolve_rope_scaling(const std::string& request, const Json& config, int64_t context,
                          std::optional<int64_t> wanted) {
  Json scaling =
      request.starts_with('{') ? parse_json(request, "--rope-scaling") : Json{{"rope_type", request}};
  const Json type = scaling.contains("rope_type") ? scaling["rope_type"] : member(scaling, "type");
  if (type != "yarn") refuse("--rope-scaling {} is not supported; use yarn", to_plain_text(type));
  scaling.erase("type");
  scaling["rope_type"] = type;
  const Json& settings = member(config, settings_key(config));
  if (scaling.size() == 1 && rope_type_of(settings) != "default") {
    if (wanted && *wanted <= context) return {};
    if (rope_type_of(settings) != "yarn") {
      refuse(
          "--rope-scaling yarn would replace the {} scaling that the model was trained with; keep "
          "--max-model-len within {}, or give YaRN's settings as JSON",
          rope_type_of(settings), context);
    }
  }
  const int64_t own =
      size_at(settings, kOriginalContext, size_at(config, "max_position_embeddings", context));
  const int64_t original = size_at(scaling, kOriginalContext, own);
  scaling[kOriginalContext] = original;
  if (member(scaling, "factor").is_null()) {
    if (!wanted)
      refuse("--rope-scaling yarn needs the length to stretch the model's {} tokens to; add --max-model-len",
             original);
    scaling["factor"] = static_cast<double>(ceil_div(*wanted, original));
  }
  if (const Json& factor = scaling["factor"]; !factor.is_number() || factor < 1 || factor > kLargestFactor)
    refuse(R"(--rope-scaling has the "factor" {}; it must be from 1 to {})", to_text(factor), kLargestFactor);
  return scaling;
}

void apply_rope_scaling(const Json& scaling, std::optional<int64_t> context, Json& config) {
  // transformers 4 reads only the older spelling.
  Json& settings =
      config[member(config, "rope_parameters").is_object() ? settings_key(config) : "rope_scaling"];
  if (settings.is_null()) settings = Json::object();
  if (rope_type_of(settings) != "yarn") {
    for (const char* key : kKeysOfScaling) settings.erase(key);
  }
  settings.update(scaling);
  const int64_t stretched =
      std::llround(scaling.at("factor").get<double>() * scaling.at(kOriginalContext).get<double>());
  config["max_position_embeddings"] = std::min(stretched, context.value_or(stretched));
}

}  // namespace onefold
