#include "rl/round_tensors.h"

#include <charconv>
#include <set>

#include "base/hash.h"

namespace onefold {
namespace {

constexpr const char* kScalars = "round/scalars";
enum Scalar : uint8_t { kGroup, kSample, kTruncated, kAdvantage, kReward, kScalarCount };

const std::vector<float>& stream_in(const Experience& experience, const char* name) {
  return experience.stream(name);
}
std::vector<float>& stream_in(Experience& experience, const char* name) { return experience.streams[name]; }

// Calls `visit` with each list's name, its type in a file, and a function that finds it in an Experience.
void for_each_list(const auto& visit) {
  visit("tokens", at::kInt, [](auto& one) -> auto& { return one.trajectory.tokens; });
  visit("loss_mask", at::kByte, [](auto& one) -> auto& { return one.trajectory.loss_mask; });
  visit("routes", at::kShort, [](auto& one) -> auto& { return one.trajectory.routes; });
  visit("logprobs", at::kFloat, [](auto& one) -> auto& { return one.trajectory.logprobs; });
  visit("cutoffs", at::kFloat, [](auto& one) -> auto& { return one.trajectory.cutoffs; });
  visit("teacher_prompt", at::kInt, [](auto& one) -> auto& { return one.teacher_prompt; });
  for (const char* name : stream::kAll)
    visit(name, at::kFloat, [name](auto& one) -> auto& { return stream_in(one, name); });
}

// Four hexadecimal digits each.
std::vector<uint16_t> routes_from(std::string_view text) {
  constexpr size_t kDigits = 4;
  std::vector<uint16_t> routes(text.size() / kDigits);
  for (size_t i = 0; i < routes.size(); ++i) {
    const std::string_view digits = text.substr(i * kDigits, kDigits);
    std::from_chars(digits.begin(), digits.end(), routes[i], /*base=*/16);
  }
  return routes;
}

std::vector<Experience> from_format_2(const Json& samples) {
  std::vector<Experience> experiences;
  for (const Json& sample : samples) {
    Experience& experience = experiences.emplace_back();
    Trajectory& trajectory = experience.trajectory;
    sample.at("group").get_to(trajectory.group);
    sample.at("sample").get_to(trajectory.sample);
    sample.at("tokens").get_to(trajectory.tokens);
    sample.at("loss_mask").get_to(trajectory.loss_mask);
    sample.at("logprobs").get_to(trajectory.logprobs);
    sample.at("cutoffs").get_to(trajectory.cutoffs);
    sample.at("advantage").get_to(trajectory.advantage);
    for (const char* name : {stream::kOldLogprobs, stream::kReferenceLogprobs})
      sample.at(name).get_to(experience.streams[name]);
    trajectory.finish_reason = sample.at("truncated") ? FinishReason::kLength : FinishReason::kStop;
    if (sample.contains("raw_reward")) trajectory.raw_reward = sample["raw_reward"].get<double>();
    trajectory.routes = routes_from(member_or<std::string>(sample, "routes", ""));
  }
  return experiences;
}

}  // namespace

void restore_images(std::vector<Experience>& experiences, const Records<Prompt>& prompts) {
  if (prompts.source().largest_image == 0) return;
  std::set<TokenId> marks;
  for (const Experience& experience : experiences)
    std::ranges::copy_if(experience.trajectory.tokens, std::inserter(marks, marks.end()), is_mark);
  Images known;
  prompts.each([&](const Prompt& prompt) {
    std::ranges::copy_if(prompt.images, std::back_inserter(known),
                         [&](const Image& image) { return marks.contains(image.mark(0)); });
  });
  for (Experience& experience : experiences)
    experience.trajectory.images = images_in(experience.trajectory.tokens, known);
}

std::vector<StateTensor> round_tensors(const std::vector<Experience>& experiences) {
  std::vector<double> scalars;
  for (const Experience& experience : experiences) {
    const Trajectory& answer = experience.trajectory;
    scalars.insert(scalars.end(),
                   {static_cast<double>(answer.group), static_cast<double>(answer.sample),
                    answer.truncated() ? 1.0 : 0.0, answer.advantage, answer.raw_reward.value_or(NAN)});
  }
  std::vector tensors{StateTensor::whole(kScalars, to_tensor(scalars, at::kCPU).view({-1, kScalarCount}))};
  for_each_list([&](const std::string& name, DType dtype, const auto& list_of) {
    Shape lengths;
    for (const Experience& experience : experiences) lengths.push_back(std::ssize(list_of(experience)));
    const Tensor values = at::empty({std::reduce(lengths.begin(), lengths.end())}, dtype);
    if (values.numel() == 0) return;
    char* next = static_cast<char*>(values.data_ptr());
    for (const Experience& experience : experiences)
      next = std::ranges::copy(bytes_of(list_of(experience)), next).out;
    tensors.push_back(StateTensor::whole("round/" + name, values));
    tensors.push_back(StateTensor::whole("round/" + name + ".lengths", to_tensor(lengths, at::kCPU)));
  });
  return tensors;
}

std::vector<Experience> saved_experiences(const Checkpoint& checkpoint, const Json& round) {
  if (round.contains("samples")) return from_format_2(round["samples"]);
  const auto scalars = to_vector<double>(checkpoint.read(kScalars));
  std::vector<Experience> experiences(scalars.size() / kScalarCount);
  for (size_t i = 0; i < experiences.size(); ++i) {
    const auto own = std::span(scalars).subspan(i * kScalarCount);
    experiences[i].trajectory = {
        .group = std::llround(own[kGroup]),
        .sample = std::llround(own[kSample]),
        .finish_reason = own[kTruncated] != 0 ? FinishReason::kLength : FinishReason::kStop,
        .raw_reward = std::isnan(own[kReward]) ? std::nullopt : std::optional(own[kReward]),
        .advantage = own[kAdvantage]};
  }
  for_each_list([&](const std::string& name, DType dtype, const auto& list_of) {
    if (!checkpoint.contains("round/" + name)) return;
    const Tensors lists =
        checkpoint.read("round/" + name)
            .to(dtype)
            .split_with_sizes(to_vector<int64_t>(checkpoint.read("round/" + name + ".lengths")));
    for (size_t i = 0; i < experiences.size(); ++i) {
      auto& list = list_of(experiences[i]);
      const auto* const first = static_cast<decltype(list.data())>(lists.at(i).data_ptr());
      list.assign(first, first + lists[i].numel());
    }
  });
  return experiences;
}

}  // namespace onefold
