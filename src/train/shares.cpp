#include "train/shares.h"

#include <set>

#include "base/random.h"

namespace onefold {
namespace {

// The numbers of the samples in each pass.
using Bins = std::vector<Shape>;

bool share_a_prompt(const Sample& first, const Sample& second) {
  return !first.context().empty() && std::ranges::equal(first.context(), second.context());
}

class Dealer {
 public:
  Dealer(Samples samples, const MicroBatchLimit& limit, int64_t replicas)
      : samples_(samples), limit_(limit), replicas_(replicas) {
    for (size_t i = 0; i < samples.size(); ++i) {
      all_tokens_ += length_of(samples[i]);
      const bool goes_on = i > 0 && share_a_prompt(samples[i - 1], samples[i]);
      group_starts_.push_back(goes_on ? group_starts_.back() : static_cast<int64_t>(i));
    }
  }

  // Consecutive samples compute their prompt once, but long samples fill passes evenly only in another order.
  Bins best() const {
    Bins best = in_order(/*keeps_groups=*/true);
    if (replicas_ == 1) return best;
    sort(best);
    for (Bins other : {in_order(/*keeps_groups=*/false), longest_first()}) {
      sort(other);
      if (duration_of(other) < duration_of(best)) best = std::move(other);
    }
    return best;
  }

 private:
  int64_t count() const { return std::ssize(samples_); }
  int64_t length_of(const Sample& sample) const {
    // Its last token is only a target.
    const int64_t length = std::ssize(sample.tokens);
    return std::max(length, ceil_div(length - 1, limit_.unit) * limit_.unit);
  }
  int64_t whole_turns(int64_t passes) const { return ceil_div(passes, replicas_) * replicas_; }

  int64_t computed_tokens(const Shape& pass) const {
    int64_t tokens = 0;
    for (size_t i = 0; i < pass.size(); ++i) {
      const bool is_shared = i > 0 && group_starts_[pass[i - 1]] == group_starts_[pass[i]];
      tokens += length_of(samples_[pass[i]]) - (is_shared ? std::ssize(samples_[pass[i]].context()) : 0);
    }
    return tokens;
  }

  void sort(Bins& bins) const {
    std::ranges::stable_sort(bins, std::greater(), [&](const Shape& pass) { return computed_tokens(pass); });
  }

  // Of sorted passes. The replicas take them in turns, and each turn lasts as long as its first. Starting one
  // costs a little too.
  int64_t duration_of(const Bins& bins) const {
    int64_t tokens = 0;
    for (size_t i = 0; i < bins.size(); i += replicas_) tokens += computed_tokens(bins[i]) + 1;
    return tokens;
  }

  int64_t end_of_pass(int64_t first, int64_t most_tokens, bool keeps_groups) const {
    int64_t end = first + 1;
    for (int64_t tokens = length_of(samples_[first]), packs = 1; end < count(); ++end) {
      tokens += length_of(samples_[end]);
      packs += samples_[end].continues_pack ? 0 : 1;
      if (tokens > most_tokens || packs > limit_.samples.value_or(packs)) break;
    }
    // It ends before a group that it cannot finish, if that leaves it over half full.
    return keeps_groups && end < count() && 2 * group_starts_[end] > first + end ? group_starts_[end] : end;
  }

  Bins cut(int64_t most_tokens, bool keeps_groups) const {
    Bins bins;
    for (int64_t first = 0; first < count(); first = bins.back().back() + 1) {
      bins.emplace_back(end_of_pass(first, most_tokens, keeps_groups) - first);
      std::iota(bins.back().begin(), bins.back().end(), first);
    }
    return bins;
  }

  // In as few turns as the limit allows, and then with the lowest limit that needs no more.
  Bins in_order(bool keeps_groups) const {
    Bins bins = cut(limit_.tokens, keeps_groups);
    const int64_t passes = whole_turns(std::ssize(bins));
    for (int64_t low = 1, high = std::min(limit_.tokens, all_tokens_); low < high;) {
      const int64_t middle = std::midpoint(low, high);
      if (Bins evener = cut(middle, keeps_groups); std::ssize(evener) <= passes) {
        bins = std::move(evener);
        high = middle;
      } else {
        low = middle + 1;
      }
    }
    bins.resize(passes);
    return bins;
  }

  // Each sample goes to the emptiest pass, in as few turns as that allows.
  Bins longest_first() const {
    Shape order = identity_permutation(count());
    std::ranges::stable_sort(order, std::greater(), [&](int64_t i) { return length_of(samples_[i]); });
    const int64_t fewest = std::max(all_tokens_ / limit_.tokens, count() / limit_.samples.value_or(count()));
    // Each try adds a sixteenth, so that there are few.
    for (int64_t passes = whole_turns(std::clamp<int64_t>(fewest, 1, count()));;
         passes = whole_turns(passes + 1 + (passes / 16))) {
      if (Bins bins = spread(order, passes); !bins.empty()) return bins;
    }
  }

  // None if they do not fit.
  Bins spread(const Shape& order, int64_t passes) const {
    Bins bins(passes);
    std::set<std::pair<int64_t, int64_t>> open;  // tokens, and the pass
    for (int64_t pass = 0; pass < passes; ++pass) open.emplace(0, pass);
    for (const int64_t i : order) {
      if (open.empty()) return {};
      const auto [tokens, pass] = open.extract(open.begin()).value();
      if (tokens > 0 && tokens + length_of(samples_[i]) > limit_.tokens) return {};
      bins[pass].push_back(i);
      if (std::ssize(bins[pass]) < limit_.samples.value_or(count()))
        open.emplace(tokens + length_of(samples_[i]), pass);
    }
    for (Shape& pass : bins) std::ranges::sort(pass);
    return bins;
  }

  Samples samples_;
  MicroBatchLimit limit_;
  int64_t replicas_;
  int64_t all_tokens_ = 0;
  Shape group_starts_;  // by sample, the first of the run of samples with its prompt
};

}  // namespace

std::vector<Hand> deal(Samples samples, const MicroBatchLimit& limit, int64_t replicas) {
  std::vector<Hand> hands(replicas);
  if (samples.empty()) return hands;
  const Bins bins = Dealer(samples, limit, replicas).best();
  for (int64_t i = 0; i < std::ssize(bins); ++i) {
    // Back and forth, so that no replica always has the fullest pass.
    Hand& hand = hands[i / replicas % 2 == 0 ? i % replicas : replicas - 1 - (i % replicas)];
    hand.samples.insert(hand.samples.end(), bins[i].begin(), bins[i].end());
    hand.pass_sizes.push_back(std::ssize(bins[i]));
  }
  return hands;
}

Passes Passes::of(Samples all, const Hand& hand) {
  Passes passes{.sizes = hand.pass_sizes, .all_tokens = count_tokens(all)};
  for (const int64_t i : hand.samples)
    passes.samples.emplace_back(all[i]).identity = all[i].identity.value_or(i);
  return passes;
}

std::vector<Share> Passes::shares() const {
  std::vector<Share> all;
  Share rest{samples};
  for (const int64_t size : sizes) {
    all.push_back({rest.samples.first(size), rest.first_target});
    rest = {rest.samples.subspan(size), rest.first_target + count_targets(all.back().samples)};
  }
  return all;
}

}  // namespace onefold
