#include "train/portions.h"

#include <c10/util/accumulate.h>

#include "ops/rows.h"

namespace onefold {
namespace {

// The first that divides evenly. Failing that, the rows are padded.
int64_t dimension_to_cut(at::IntArrayRef shape, int64_t parts) {
  const auto* const even = std::ranges::find_if(shape, [&](int64_t extent) { return extent % parts == 0; });
  return even == shape.end() ? 0 : even - shape.begin();
}

Shape block_shape(const Portion& portion, int64_t holders) {
  Shape shape = portion.parameter->weight.value.sizes().vec();
  shape[portion.dimension] = ceil_div(shape[portion.dimension], holders);
  return shape;
}

// A view, [holders, the block's shape].
Tensor in_blocks(const Tensor& shard, const Portion& portion, int64_t holders) {
  return shard.unflatten(portion.dimension, {holders, -1}).movedim(portion.dimension, 0);
}

Tensor without_padding(const Tensor& block, const Portion& portion) {
  return block.narrow(portion.dimension, 0, portion.range.length);
}

}  // namespace

Portions::Portions(const Parameters& parameters, int64_t bucket_values) {
  const Mesh& mesh = parameters.mesh();
  std::vector<Shape> holders;
  for (const Parameter* parameter : parameters.trained_here()) {
    const Shape& ranks =
        holders.emplace_back(parameter->layout.holders(parameter->shape, mesh.layout(), mesh.rank()));
    const Tensor& gradient = parameter->weight.gradient;
    const int64_t dimension = dimension_to_cut(gradient.sizes(), std::ssize(ranks));
    const Slice range = block_of(gradient.size(dimension),
                                 std::ranges::find(ranks, mesh.rank()) - ranks.begin(), std::ssize(ranks));
    portions_.push_back(
        {parameter, parameters.shard_of(*parameter).narrowed(dimension, range), gradient, dimension, range});
  }

  // Sizes are those of an average shard, so that all ranks of a stage close their buckets at the same points.
  std::map<std::pair<Shape, DType>, std::pair<size_t, int64_t>> open;  // each bucket's index and room
  for (size_t i = portions_.size(); i-- > 0;) {
    if (holders[i].size() == 1) continue;
    const Parameter& parameter = *portions_[i].parameter;
    const int64_t values =
        c10::multiply_integers(parameter.shape) / parameter.layout.shards(parameter.shape, mesh.layout());
    auto& [index, room] = open[{holders[i], parameter.weight.value.scalar_type()}];
    if (values > room || room == 0) {
      index = buckets_.size();
      room = bucket_values;
      buckets_.push_back({mesh.world().group(holders[i], Traffic::kGradients)});
    }
    buckets_[index].portions.push_back(i);
    buckets_[index].layer = parameter.layer;
    room -= values;
  }
  std::ranges::stable_sort(
      buckets_, {}, [](const Bucket& bucket) { return -static_cast<int64_t>(bucket.portions.back()); });
  for (Bucket& bucket : buckets_) lay_out(bucket);
}

void Portions::lay_out(Bucket& bucket) {
  Shape sizes(bucket.portions.size());
  std::ranges::transform(bucket.portions, sizes.begin(), [&](size_t i) {
    return c10::multiply_integers(block_shape(portions_[i], bucket.holders.size()));
  });
  bucket.sums = portions_.front().gradient.new_empty({c10::sum_integers(sizes)});
  const Tensors blocks = bucket.sums.split_with_sizes(sizes);
  for (size_t i = 0; i < blocks.size(); ++i) {
    Portion& portion = portions_[bucket.portions[i]];
    portion.gradient = without_padding(blocks[i].view(block_shape(portion, bucket.holders.size())), portion);
  }
}

void Portions::for_each_block(const Bucket& bucket, const Tensor& blocks,
                              const std::function<void(const Portion&, const Tensor&)>& use) const {
  int64_t offset = 0;
  for (const size_t i : bucket.portions) {
    const Shape shape = block_shape(portions_[i], bucket.holders.size());
    use(portions_[i], blocks.narrow(1, offset, c10::multiply_integers(shape)).unflatten(1, shape));
    offset += c10::multiply_integers(shape);
  }
}

void Portions::start_sum(const Bucket& bucket) {
  // Each holds a copy of its gradients.
  if (std::ssize(in_flight_) == kBucketsInFlight) {
    in_flight_.front()();
    in_flight_.pop_front();
  }
  const int64_t holders = bucket.holders.size();
  const Tensor blocks = bucket.sums.new_empty({holders, bucket.sums.size(0)});
  for_each_block(bucket, blocks, [&](const Portion& portion, const Tensor& block) {
    const Tensor& gradient = portion.parameter->weight.gradient;
    block.copy_(
        in_blocks(portion.dimension == 0 ? ops::padded_to(gradient, holders * block.size(1)) : gradient,
                  portion, holders));
  });
  in_flight_.push_back(bucket.holders.start_reduce_scatter(bucket.sums, blocks));
}

void Portions::start_sums(int64_t layer) {
  while (started_ < buckets_.size() && buckets_[started_].layer >= layer) start_sum(buckets_[started_++]);
}

void Portions::finish_sums() {
  start_sums(-1);
  drop_sums();
}

void Portions::drop_sums() {
  for (const Pending& wait : std::exchange(in_flight_, {})) wait();
  started_ = 0;
}

void Portions::share_weights() const {
  for (const Bucket& bucket : buckets_) {
    const Tensor own = portions_[bucket.portions.front()].weight().new_zeros({1, bucket.sums.size(0)});
    for_each_block(bucket, own, [](const Portion& portion, const Tensor& block) {
      without_padding(block[0], portion).copy_(portion.weight());
    });
    for_each_block(bucket, bucket.holders.all_gather(own), [&](const Portion& portion, const Tensor& blocks) {
      const Tensor& shard = portion.parameter->weight.value;
      if (shard.numel() == blocks.numel()) {
        in_blocks(shard, portion, bucket.holders.size()).copy_(blocks);
      } else {
        shard.copy_(blocks.flatten(0, 1).narrow(0, 0, shard.size(0)));
      }
    });
  }
}

}  // namespace onefold
