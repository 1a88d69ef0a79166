#include "sampling/episode.h"

#include "sampling/agent_episode.h"
#include "sampling/tool_episode.h"

namespace onefold {
namespace {

class SingleAnswer final : public Episode {
 public:
  explicit SingleAnswer(const Start& start) : Episode(start) {
    const TokenIds& prompt = start.draw.prompt->tokens;
    ask(prompt, start.config.most_tokens_after(std::ssize(prompt))).stop_strings = start.config.stop_strings;
  }

  void on_turn(Trajectory turn) override { outbox().result = std::move(turn); }
};

}  // namespace

std::unique_ptr<Episode> Episode::open(const Start& start) {
  if (start.setup.rules.kind == EpisodeKind::kAnswer) return std::make_unique<SingleAnswer>(start);
  if (start.setup.rules.kind == EpisodeKind::kAgent) return std::make_unique<AgentEpisode>(start);
  return std::make_unique<ToolEpisode>(start);
}

GroupRequest& Episode::ask(TokenIds context, int64_t new_tokens) {
  Images images = images_in(context, start_.draw.prompt->images);
  return outbox_.request.emplace(GroupRequest{.prompt_index = start_.draw.prompt->index,
                                              .group = start_.draw.group,
                                              .prompt = std::move(context),
                                              .max_new_tokens = new_tokens,
                                              .key = start_.draw.key,
                                              .rule = start_.config.sampling.rule,
                                              .first_sample = start_.sample,
                                              .id = start_.id,
                                              .images = std::move(images)});
}

}  // namespace onefold
