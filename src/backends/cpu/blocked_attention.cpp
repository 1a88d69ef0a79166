#include <cmath>

#include "backends/cpu/kernels.h"
#include "backends/cpu/simd.h"
#include "backends/cpu/unpacked_product.h"
#include "ops/attention.h"
#include "ops/autograd.h"

namespace onefold::cpu {

// Flash attention on our own products.
namespace {

// Queries and keys alike. A pair of blocks stays in the first cache.
constexpr int64_t kBlock = 48;
constexpr auto kTransposed = UnpackedProduct::Left::kTransposed;

// One head of one sequence in a tensor [tokens, heads, size] whose last dimension is dense.
struct HeadRows {
  HeadRows(const Tensor& tensor, const Offsets& offsets, int64_t sequence, int64_t head)
      : data(tensor.data_ptr<float>() + (offsets.begin(sequence) * tensor.stride(0)) +
             (head * tensor.stride(1))),
        stride(tensor.stride(0)),
        count(offsets.length(sequence)),
        size(tensor.size(2)) {}

  float* operator[](int64_t row) const { return data + (row * stride); }
  // -> [count, size]
  void copy_to(std::vector<float>& dense) const {
    dense.resize(count * size);
    for (int64_t row = 0; row < count; ++row) std::copy_n((*this)[row], size, &dense[row * size]);
  }
  // -> [blocks, size, kBlock], scaled, and with zeros beyond the end.
  void transpose_to(std::vector<float>& blocks, float scale) const {
    blocks.assign(ceil_div(count, kBlock) * kBlock * size, 0);
    for (int64_t row = 0; row < count; ++row) {
      float* column = &blocks[(row / kBlock * kBlock * size) + (row % kBlock)];
      for (int64_t i = 0; i < size; ++i) column[i * kBlock] = (*this)[row][i] * scale;
    }
  }

  float* data;
  int64_t stride;
  int64_t count;
  int64_t size;
};

// A thread's work on one head after another. The tensors are the query, key, value, output and its
// log-sum-exp, and for the backward pass the gradients of the output, query, key and value.
class HeadWorker {
 public:
  HeadWorker(const Tensors& tensors, const AttentionLayout& layout, int64_t parts)
      : tensors_(tensors),
        layout_(layout),
        parts_(parts),
        size_(tensors[0].size(2)),
        scale_(static_cast<float>(ops::attention_scale(tensors[0]))) {}

  // The parts of a head take turns at its blocks of queries.
  void select(int64_t sequence, int64_t head, int64_t part) {
    part_ = part;
    sequence_ = sequence;
    head_ = head;
    queries_ = layout_.queries.length(sequence);
    past_ = layout_.keys.length(sequence) - queries_;
    by_query(kQuery).copy_to(query_);
    by_key(kKey).transpose_to(key_columns_, scale_);
  }

  ONEFOLD_SIMD void forward() {
    by_key(kValue).copy_to(value_);
    // An odd number of cache lines, so that the rows do not evict each other.
    const int64_t stride = (ceil_div(past_ + queries_, 2 * kBlock) * 2 * kBlock) + 16;
    scores_.resize(kBlock * stride);
    const HeadRows output = by_query(kOutput);
    const HeadRows logsumexp = by_query(kLogSumExp);
    for (int64_t first = part_ * kBlock; first < queries_; first += parts_ * kBlock) {
      const int64_t rows = std::min(kBlock, queries_ - first);
      const int64_t keys = past_ + first + rows;
      const int64_t oldest = first_block_of(first);
      for (int64_t key = oldest; key < keys; key += kBlock)
        score({&scores_[key], stride}, query_, key_columns_, first, rows, key, keys);
      for (int64_t row = 0; row < rows; ++row) {
        float* scores = &scores_[row * stride];
        std::fill(scores + oldest, scores + first_key_of(first + row), kMinusInfinity);
        *logsumexp[first + row] = softmax(scores + oldest, past_ + first + row + 1 - oldest, keys - oldest);
      }
      for (int64_t key = oldest; key < keys; key += kBlock) {
        UnpackedProduct{{output[first], output.stride}, {&scores_[key], stride},
                        {&value_[key * size_], size_},  rows,
                        std::min(kBlock, keys - key),   size_}
            .run(/*accumulate=*/key > oldest);
      }
    }
  }

  ONEFOLD_SIMD void backward() {
    by_key(kKey).copy_to(key_);
    by_key(kValue).transpose_to(value_columns_, 1);
    by_query(kOutputGradient).copy_to(output_gradient_);
    key_gradient_.assign(key_.size(), 0);
    value_gradient_.assign(key_.size(), 0);
    const HeadRows output = by_query(kOutput);
    const HeadRows logsumexp = by_query(kLogSumExp);
    for (int64_t first = part_ * kBlock; first < queries_; first += parts_ * kBlock) {
      const int64_t rows = std::min(kBlock, queries_ - first);
      for (int64_t row = 0; row < rows; ++row) {
        logsumexp_[row] = *logsumexp[first + row];
        mean_gradient_[row] = dot(output[first + row], &output_gradient_[(first + row) * size_], size_);
      }
      query_gradient_.assign(rows * size_, 0);
      for (int64_t key = first_block_of(first); key < past_ + first + rows; key += kBlock)
        differentiate_block(first, rows, key);
      write(query_gradient_, by_query(kQueryGradient), first);
    }
    write(key_gradient_, {tensors_[kKeyGradient], layout_.keys, sequence_, (head_ * parts_) + part_});
    write(value_gradient_, {tensors_[kValueGradient], layout_.keys, sequence_, (head_ * parts_) + part_});
  }

 private:
  enum Part : uint8_t {
    kQuery,
    kKey,
    kValue,
    kOutput,
    kLogSumExp,
    kOutputGradient,
    kQueryGradient,
    kKeyGradient,
    kValueGradient
  };

  HeadRows by_query(Part part) const { return {tensors_[part], layout_.queries, sequence_, head_}; }
  HeadRows by_key(Part part) const {
    return {tensors_[part], layout_.keys, sequence_,
            head_ / (tensors_[kQuery].size(1) / tensors_[kKey].size(1))};
  }

  int64_t first_key_of(int64_t query) const { return layout_.forgotten(past_ + query + 1); }
  int64_t first_block_of(int64_t query) const { return first_key_of(query) / kBlock * kBlock; }

  static void write(const std::vector<float>& dense, const HeadRows& to, int64_t first = 0) {
    for (int64_t row = 0; row * to.size < std::ssize(dense); ++row)
      std::copy_n(&dense[row * to.size], to.size, to[first + row]);
  }

  // Some rows against the block of columns that starts at `key`, in whole vectors up to `keys`.
  void score(UnpackedProduct::Rows<float> result, const std::vector<float>& all_rows,
             const std::vector<float>& columns, int64_t first, int64_t rows, int64_t key,
             int64_t keys) const {
    UnpackedProduct{result,
                    {&all_rows[first * size_], size_},
                    {&columns[key * size_], kBlock},
                    rows,
                    size_,
                    std::min(kBlock, ceil_div(keys - key, kLanes) * kLanes)}
        .assign();
  }

  // Of the first `visible` scores. The others become 0. Returns the log-sum-exp.
  ONEFOLD_SIMD static float softmax(float* scores, int64_t visible, int64_t all) {
    const float largest = largest_in(scores, visible);
    const int64_t whole = ceil_div(visible, kLanes) * kLanes;
    std::fill(scores + visible, scores + whole, kMinusInfinity);
    const float total = exponentiate(scores, whole, largest);
    const float share = 1 / total;
    for_each_span(whole, [&](Span span) ONEFOLD_SIMD { span.store(scores, span.load(scores) * share); });
    std::fill(scores + visible, scores + all, 0);
    return largest + std::log(total);
  }

  ONEFOLD_SIMD void differentiate_block(int64_t first, int64_t rows, int64_t key) {
    const int64_t keys = std::min(kBlock, past_ + first + rows - key);
    score({weights_.data(), kBlock}, query_, key_columns_, first, rows, key, key + keys);
    score({score_gradients_.data(), kBlock}, output_gradient_, value_columns_, first, rows, key, key + keys);
    constexpr Lanes kPlaces{0, 1, 2, 3, 4, 5, 6, 7};
    for (int64_t row = 0; row < rows; ++row) {
      for (int64_t column = 0; column < keys; column += kLanes) {
        const Span span{(row * kBlock) + column};
        const auto last_visible = static_cast<float>(past_ + first + row - key - column);
        const auto first_visible = static_cast<float>(first_key_of(first + row) - key - column);
        const Lanes weights = ((kPlaces > last_visible) | (kPlaces < first_visible))
                                  ? 0
                                  : exponential(span.load(weights_.data()) - logsumexp_[row]);
        span.store(weights_.data(), weights);
        span.store(score_gradients_.data(),
                   weights * scale_ * (span.load(score_gradients_.data()) - mean_gradient_[row]));
      }
    }
    const int64_t of_queries = first * size_;
    const int64_t of_keys = key * size_;
    UnpackedProduct{{&value_gradient_[of_keys], size_},
                    {weights_.data(), kBlock},
                    {&output_gradient_[of_queries], size_},
                    keys,
                    rows,
                    size_,
                    kTransposed}
        .add();
    UnpackedProduct{{&key_gradient_[of_keys], size_},
                    {score_gradients_.data(), kBlock},
                    {&query_[of_queries], size_},
                    keys,
                    rows,
                    size_,
                    kTransposed}
        .add();
    UnpackedProduct{{query_gradient_.data(), size_},
                    {score_gradients_.data(), kBlock},
                    {&key_[of_keys], size_},
                    rows,
                    keys,
                    size_}
        .add();
  }

  const Tensors& tensors_;
  const AttentionLayout& layout_;
  int64_t parts_;
  int64_t size_;
  float scale_;
  int64_t sequence_ = 0;
  int64_t head_ = 0;
  int64_t part_ = 0;
  int64_t queries_ = 0;
  int64_t past_ = 0;  // keys before the first query
  std::vector<float> query_, key_, value_, key_columns_, value_columns_, scores_;
  std::vector<float> output_gradient_, query_gradient_, key_gradient_, value_gradient_;
  alignas(Lanes) std::array<float, kBlock * kBlock> weights_{};
  alignas(Lanes) std::array<float, kBlock * kBlock> score_gradients_{};
  std::array<float, kBlock> logsumexp_{};
  std::array<float, kBlock> mean_gradient_{};
};

// With too few heads to give each thread two tasks, heads are divided.
int64_t parts_of_a_head(const Tensor& query, const AttentionLayout& layout) {
  const int64_t wanted =
      ceil_div(int64_t{2} * at::get_num_threads(), layout.queries.sequences() * query.size(1));
  return std::min(wanted, ceil_div(layout.queries.longest, kBlock));
}

void for_each_head(const Tensors& tensors, const AttentionLayout& layout, void (HeadWorker::*pass)()) {
  const int64_t heads = tensors[0].size(1);
  const int64_t parts = parts_of_a_head(tensors[0], layout);
  share_tasks(layout.queries.sequences() * heads * parts, [&] {
    return [&, worker = HeadWorker(tensors, layout, parts)](int64_t task) mutable {
      worker.select(task / parts / heads, task / parts % heads, task % parts);
      (worker.*pass)();
    };
  });
}

}  // namespace

Tensor blocked_attention(const Tensor& query, const Tensor& key, const Tensor& value,
                         const AttentionLayout& layout) {
  const auto forward = [&] {
    const Tensors tensors{with_dense_rows(query), with_dense_rows(key), with_dense_rows(value),
                          query.new_empty(query.sizes()), query.new_empty({query.size(0), query.size(1), 1})};
    for_each_head(tensors, layout, &HeadWorker::forward);
    return ops::Forward{tensors[3], tensors};
  };
  return ops::with_gradient({query, key, value}, forward, [layout](Tensors tensors, const Tensor& gradient) {
    // Each part of a query head has its own term of its KV head's gradients.
    const Tensor terms = gradient.new_empty(
        {2, tensors[1].size(0), gradient.size(1) * parts_of_a_head(gradient, layout), gradient.size(2)});
    const Tensor query_gradient = gradient.new_empty(gradient.sizes());
    tensors.insert(tensors.end(), {with_dense_rows(gradient), query_gradient, terms[0], terms[1]});
    for_each_head(tensors, layout, &HeadWorker::backward);
    const Tensor sums = terms.unflatten(2, {tensors[1].size(1), -1}).sum(3);
    return Tensors{query_gradient, sums[0], sums[1]};
  });
}

}  // namespace onefold::cpu
