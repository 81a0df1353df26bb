// The ops by which a TPU's replicas exchange tensors, as XLA defines them.
#pragma once

#include <set>

#include "device.h"

namespace simulator {

constexpr char kChannel[] = "_channel";  // Pairs up one collective on all the replicas.
inline const std::set<std::string> kCollectives = {"CrossReplicaSum", "XlaAllReduce", "XlaReduceScatter",
                                                   "AllToAll", "CollectivePermute"};

// The device that a replica's program runs on.
class ReplicaDevice : public HostMemoryDevice {
 public:
  ReplicaDevice(int replica, int replicas)
      : HostMemoryDevice({}, "/job:localhost/replica:0/task:0/device:CPU:0", DEVICE_CPU),
        replica(replica),
        replicas(replicas) {}

  const int replica, replicas;
  int64_t step_id = 0;  // Of the call on the host that is executing the program.
};

// One of `count` equal pieces of `whole` along `axis`.
inline Tensor Piece(const Tensor& whole, int axis, int index, int count) {
  TensorShape shape = whole.shape();
  shape.set_dim(axis, whole.dim_size(axis) / count);
  Tensor piece(whole.dtype(), shape);
  std::vector<int64_t> start(whole.dims());
  start[axis] = index * shape.dim_size(axis);
  ForEachInBox(whole, start, piece, [](char* in_whole, char* in_piece, int size) { std::memcpy(in_piece, in_whole, size); });
  return piece;
}

inline Tensor Concatenate(const std::vector<Tensor>& pieces, int axis) {
  TensorShape shape = pieces[0].shape();
  shape.set_dim(axis, shape.dim_size(axis) * pieces.size());
  Tensor whole(pieces[0].dtype(), shape);
  std::vector<int64_t> start(whole.dims());
  for (const Tensor& piece : pieces) {
    Paste(piece, start, whole);
    start[axis] += piece.dim_size(axis);
  }
  return whole;
}

class Collective : public Waiting {
 public:
  using Waiting::Waiting;

  absl::Status Run(OpKernelContext* context) override {
    const auto& device = *static_cast<ReplicaDevice*>(context->device()->UnderlyingDevice());
    const std::string key = StrCat(device.step_id, "/", def().attr().at(kChannel).s());
    trace.Note("collective", device.name(), type_string());
    if (type_string() == "CollectivePermute") return Permute(context, key, device.replica);

    const std::vector<int> group = GroupOf(context->input(1), device);
    const int rank = absl::c_find(group, device.replica) - group.begin();
    if (group.empty()) return errors::InvalidArgument("Replica ", device.replica, " is in no group of {{node ", name(), "}}");
    TF_ASSIGN_OR_RETURN(std::vector<Tensor> terms, AllGather(context, key, device.replica, group));
    const auto& attrs = def().attr();
    if (type_string() == "AllToAll") {
      for (Tensor& term : terms) term = Piece(term, attrs.at("split_dimension").i(), rank, group.size());
      context->set_output(0, Concatenate(terms, attrs.at("concat_dimension").i()));
      return absl::OkStatus();
    }
    TF_ASSIGN_OR_RETURN(Tensor total, Reduce(terms, attrs.count("reduce_op") ? attrs.at("reduce_op").s() : "Add"));
    const bool scatters = type_string() == "XlaReduceScatter";
    context->set_output(0, scatters ? Piece(total, context->input(2).flat<int32_t>()(0), rank, group.size()) : total);
    return absl::OkStatus();
  }

 private:
  static std::vector<int> GroupOf(const Tensor& groups, const ReplicaDevice& device) {
    std::vector<int> group(device.replicas);
    absl::c_iota(group, 0);
    if (groups.NumElements() == 0) return group;
    for (int row = 0; row < groups.dim_size(0); ++row) {
      const int32_t* first = &groups.matrix<int32_t>()(row, 0);
      group.assign(first, first + groups.dim_size(1));
      if (absl::c_linear_search(group, device.replica)) return group;
    }
    return {};
  }

  // A replica that is no pair's target gets zeros.
  static absl::Status Permute(OpKernelContext* context, const std::string& key, int own) {
    const auto pairs = context->input(1).matrix<int32_t>();
    Tensor result = tensor::DeepCopy(context->input(0));
    std::memset(result.data(), 0, result.TotalBytes());
    for (int row = 0; row < pairs.dimension(0); ++row) {
      if (pairs(row, 0) == own) mailbox.Send(StrCat(key, ">", pairs(row, 1)), context->input(0));
    }
    for (int row = 0; row < pairs.dimension(0); ++row) {
      if (pairs(row, 1) != own) continue;
      TF_ASSIGN_OR_RETURN(result, mailbox.Receive(StrCat(key, ">", own), context));
    }
    context->set_output(0, result);
    return absl::OkStatus();
  }
};

}  // namespace simulator
