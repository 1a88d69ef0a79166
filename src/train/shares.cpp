#include "train/shares.h"

#include <set>

#include "base/random.h"
#include "parallel/region.h"

namespace onefold {
namespace {

// What is never divided between passes: a sample, or a pair.
struct Unit {
  Slice samples;
  int64_t length = 0;
  int64_t context = 0;
  int64_t group_start = 0;  // the first of the run of units with its prompt
  bool continues_pack = false;
};

// The numbers of the units in each pass.
using Bins = std::vector<Shape>;

bool share_a_prompt(const Sample& first, const Sample& second) {
  return !first.context().empty() && std::ranges::equal(first.context(), second.context());
}

std::vector<Unit> units_of(Samples samples, int64_t token_unit) {
  std::vector<Unit> units;
  for (int64_t i = 0; i < std::ssize(samples); ++i) {
    const Sample& sample = samples[i];
    if (!sample.completes_pair) {
      const bool goes_on = i > 0 && share_a_prompt(samples[i - 1], sample);
      units.push_back({{i, 0},
                       0,
                       std::ssize(sample.context()),
                       goes_on ? units.back().group_start : std::ssize(units),
                       sample.continues_pack});
    }
    // Its last token is only a target.
    const int64_t length = std::ssize(sample.tokens);
    units.back().length += std::max(length, ceil_div(length - 1, token_unit) * token_unit);
    ++units.back().samples.length;
  }
  return units;
}

class Dealer {
 public:
  Dealer(std::span<const Unit> units, const MicroBatchLimit& limit, int64_t replicas)
      : units_(units), limit_(limit), replicas_(replicas) {
    for (const Unit& unit : units) all_tokens_ += unit.length;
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
  int64_t count() const { return std::ssize(units_); }
  int64_t whole_turns(int64_t passes) const { return ceil_div(passes, replicas_) * replicas_; }

  int64_t computed_tokens(const Shape& pass) const {
    int64_t tokens = 0;
    for (size_t i = 0; i < pass.size(); ++i) {
      const Unit& unit = units_[pass[i]];
      const bool is_shared = i > 0 && units_[pass[i - 1]].group_start == unit.group_start;
      tokens += unit.length - (is_shared ? unit.context : 0);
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
    for (int64_t tokens = units_[first].length, packs = 1; end < count(); ++end) {
      tokens += units_[end].length;
      packs += units_[end].continues_pack ? 0 : 1;
      if (tokens > most_tokens || packs > limit_.samples.value_or(packs)) break;
    }
    // It ends before a group that it cannot finish, if that leaves it over half full.
    return keeps_groups && end < count() && 2 * units_[end].group_start > first + end
               ? units_[end].group_start
               : end;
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
    std::ranges::stable_sort(order, std::greater(), [&](int64_t i) { return units_[i].length; });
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
      if (tokens > 0 && tokens + units_[i].length > limit_.tokens) return {};
      bins[pass].push_back(i);
      if (std::ssize(bins[pass]) < limit_.samples.value_or(count()))
        open.emplace(tokens + units_[i].length, pass);
    }
    for (Shape& pass : bins) std::ranges::sort(pass);
    return bins;
  }

  std::span<const Unit> units_;
  MicroBatchLimit limit_;
  int64_t replicas_;
  int64_t all_tokens_ = 0;
};

}  // namespace

std::vector<Hand> deal(Samples samples, const MicroBatchLimit& limit, int64_t replicas) {
  std::vector<Hand> hands(replicas);
  if (samples.empty()) return hands;
  const std::vector<Unit> units = units_of(samples, limit.unit);
  const Bins bins = Dealer(units, limit, replicas).best();
  for (int64_t i = 0; i < std::ssize(bins); ++i) {
    // Back and forth, so that no replica always has the fullest pass.
    Hand& hand = hands[i / replicas % 2 == 0 ? i % replicas : replicas - 1 - (i % replicas)];
    const int64_t before = std::ssize(hand.samples);
    for (const int64_t unit : bins[i]) {
      const Slice own = units[unit].samples;
      for (int64_t sample = own.start; sample < own.start + own.length; ++sample)
        hand.samples.push_back(sample);
    }
    hand.pass_sizes.push_back(std::ssize(hand.samples) - before);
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
