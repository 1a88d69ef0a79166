#include "parallel/group.h"

#include <c10/util/accumulate.h>

namespace onefold {
namespace {

Tensor flat_input(const Tensor& values) { return values.detach().contiguous().view(-1); }

Tensor with_rows(const Tensor& like, int64_t rows) {
  Shape shape = like.sizes().vec();
  shape[0] = rows;
  return like.new_empty(shape);
}

}  // namespace

Tensor Group::sum(const Tensor& values) const {
  if (size_ > 1) communicator_->all_reduce(values.view(-1), Reduction::kSum);
  return values;
}

Tensor Group::max(const Tensor& values) const {
  if (size_ > 1) communicator_->all_reduce(values.view(-1), Reduction::kMax);
  return values;
}

Tensor Group::broadcast_from_first(const Tensor& values) const {
  if (size_ > 1) communicator_->broadcast(values.view(-1), 0);
  return values;
}

Tensor Group::all_gather(const Tensor& rows) const {
  if (size_ == 1) return rows;
  Tensor output = with_rows(rows, size_ * rows.size(0));
  communicator_->all_gather(output.view(-1), flat_input(rows));
  return output;
}

Pending Group::start_reduce_scatter(const Tensor& output, const Tensor& rows) const {
  if (size_ > 1) return communicator_->start_reduce_scatter(output.view(-1), flat_input(rows));
  output.copy_(rows.view_as(output));
  return [] {};
}

Group::Transit Group::start_all_to_all(const Tensor& rows, const Shape& sent, const Shape& received) const {
  if (size_ == 1) return {rows};
  const auto in_values = [&](Shape counts) {
    for (int64_t& count : counts) count *= c10::multiply_integers(rows.sizes().slice(1));
    return counts;
  };
  const Tensor output = with_rows(rows, c10::sum_integers(received));
  return {output, communicator_->start_all_to_all(output.view(-1), flat_input(rows), in_values(received),
                                                  in_values(sent))};
}

void Group::send(const Tensor& values, int64_t peer) const {
  if (values.numel() > 0) communicator_->send(flat_input(values), peer);
}

void Group::receive(const Tensor& values, int64_t peer) const {
  if (values.numel() > 0) communicator_->receive(values.view(-1), peer);
}

}  // namespace onefold
