// A replica of several cores. TensorFlow's passes deal its arguments out to them, and gather its
// results. XLA would partition the program too; here the first core runs all of it, once it has
// checked that the others' copies of the variables equal its own.
#pragma once

#include "device.h"
#include "tensorflow/core/framework/resource_mgr.h"
#include "tensorflow/core/framework/resource_var.h"
#include "tensorflow/core/protobuf/tpu/compile_metadata.pb.h"

namespace simulator {

class Partitions {
 public:
  explicit Partitions(tpu::TPUCompileMetadataProto metadata) : metadata_(std::move(metadata)) {}

  int cores() const { return metadata_.num_cores_per_replica(); }
  int replicas() const { return metadata_.num_replicas(); }

  // Which replica a core of the pod belongs to.
  int ReplicaOf(int core_id) const {
    for (const auto& nth_cores : metadata_.device_assignment().computation_devices()) {
      const auto& ids = nth_cores.replica_device_ids();
      if (auto found = absl::c_find(ids, core_id); found != ids.end()) return found - ids.begin();
    }
    return core_id;
  }

  // Each core calls this with its own arguments. The first core gets the program's.
  absl::StatusOr<std::vector<Tensor>> Gather(OpKernelContext* context, int core, const std::string& key) const {
    std::vector<Tensor> arguments;
    for (int index = 0; index < context->num_inputs() - 1; ++index) {  // The last is the key.
      arguments.push_back(context->input(index));
      if (cores() == 1) continue;
      TF_ASSIGN_OR_RETURN(Tensor* own, ValueOf(context, arguments.back()));
      std::vector<Tensor> parts = {*own};
      if (core) mailbox.Send(StrCat(key, "<", core), *own);
      for (int other = 1; core == 0 && other < cores(); ++other) {
        TF_ASSIGN_OR_RETURN(parts.emplace_back(), mailbox.Receive(StrCat(key, "<", other), context));
      }
      const auto& argument = metadata_.args(index);
      if (core == 0 && argument.sharding().type() == xla::OpSharding::OTHER) {
        if (!PartialTensorShape(argument.shape()).IsFullyDefined()) return errors::InvalidArgument("Tiled argument ", index, " has no static shape.");
        trace.Note("tile", context->device()->name(), own->shape().DebugString());
        arguments.back() = Assemble(parts, argument.sharding(), TensorShape(argument.shape()));
      } else if (absl::c_any_of(parts, [&](const Tensor& part) { return part.tensor_data() != own->tensor_data(); })) {
        return errors::Internal("The cores of a replica differ in argument ", index);
      }
    }
    return arguments;
  }

  // Gives every core the first one's results, and its variables' new values.
  absl::Status Scatter(OpKernelContext* context, int core, const std::string& key, std::vector<Tensor> results) const {
    auto share = [&](Tensor* tensor) -> absl::Status {
      for (int other = 1; core == 0 && other < cores(); ++other) mailbox.Send(StrCat(key, ">", other), *tensor);
      if (core == 0) return absl::OkStatus();
      TF_ASSIGN_OR_RETURN(*tensor, mailbox.Receive(StrCat(key, ">", core), context));
      return absl::OkStatus();
    };
    results.resize(context->num_outputs());
    for (int index = 0; index < results.size(); ++index) {
      TF_RETURN_IF_ERROR(share(&results[index]));
      context->set_output(index, results[index]);
    }
    for (int index = 0; cores() > 1 && index < context->num_inputs(); ++index) {
      Tensor argument = context->input(index);
      if (argument.dtype() != DT_RESOURCE) continue;
      TF_ASSIGN_OR_RETURN(Tensor* value, ValueOf(context, argument));
      TF_RETURN_IF_ERROR(share(value));
    }
    return absl::OkStatus();
  }

 private:
  // The tensor that a variable holds, or else the argument itself.
  static absl::StatusOr<Tensor*> ValueOf(OpKernelContext* context, Tensor& argument) {
    if (argument.dtype() != DT_RESOURCE) return &argument;
    core::RefCountPtr<Var> variable;
    TF_RETURN_IF_ERROR(LookupResource(context, argument.scalar<ResourceHandle>()(), &variable));
    return variable->tensor();
  }

  // Tiles are in row-major order. Those that do not divide the whole arrive padded.
  static Tensor Assemble(const std::vector<Tensor>& tiles, const xla::OpSharding& sharding, const TensorShape& shape) {
    Tensor whole(tiles[0].dtype(), shape);
    std::vector<int64_t> start(whole.dims());
    for (int index = 0; index < tiles.size(); ++index) {
      for (int axis = whole.dims() - 1, rest = index; axis >= 0; --axis) {
        start[axis] = rest % sharding.tile_assignment_dimensions(axis) * tiles[0].dim_size(axis);
        rest /= sharding.tile_assignment_dimensions(axis);
      }
      Paste(tiles[sharding.tile_assignment_devices(index)], start, whole);
    }
    return whole;
  }

  const tpu::TPUCompileMetadataProto metadata_;
};

}  // namespace simulator
