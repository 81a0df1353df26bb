// GPUs for the plain `tensorflow` wheel. An op runs on one only if it has a real GPU kernel for
// its dtypes, so TensorFlow's placer makes the decisions, and the errors, that it would on hardware.
#include <numeric>
#include <set>

#include "absl/strings/str_split.h"
#include "device.h"

namespace simulator {
namespace {

int CountIn(const std::string& list) {
  std::vector<std::string> entries = absl::StrSplit(list, ',', absl::SkipEmpty());
  return entries.size();
}

int VisibleGpus(const SessionOptions& options) {
  int count = DevicesPerHost();
  if (const char* visible = getenv("CUDA_VISIBLE_DEVICES")) {
    count = visible[0] == '-' ? 0 : std::min(count, CountIn(visible));
  }
  if (int listed = CountIn(options.config.gpu_options().visible_device_list())) count = listed;
  auto limit = options.config.device_count().find("GPU");
  return limit == options.config.device_count().end() ? count : std::min(count, limit->second);
}

// Within one process.
class NcclAllReduce : public Waiting {
 public:
  explicit NcclAllReduce(OpKernelConstruction* construction) : Waiting(construction) {
    int count;
    OP_REQUIRES_OK(construction, construction->GetAttr("num_devices", &count));
    OP_REQUIRES_OK(construction, construction->GetAttr("shared_name", &key_));
    members_.resize(count);
    std::iota(members_.begin(), members_.end(), 0);
  }

  absl::Status Run(OpKernelContext* context) override {
    trace.Note("nccl", context->device()->name(), DataTypeString(input_type(0)));
    int own = context->device()->parsed_name().id;
    TF_ASSIGN_OR_RETURN(auto terms, AllGather(context, StrCat(context->step_id(), "/", key_), own, members_));
    TF_ASSIGN_OR_RETURN(Tensor total, Reduce(terms, "Add"));
    context->set_output(0, total);
    return absl::OkStatus();
  }

 private:
  std::string key_;
  std::vector<int> members_;
};

// Between processes. TensorFlow's real ring, over gRPC, carries what was asked of NCCL.
class CollectiveReduce : public Borrowed {
 public:
  explicit CollectiveReduce(OpKernelConstruction* construction)
      : Borrowed(construction, OverTheRing(construction->def())) {}

 protected:
  void Note(OpKernelContext* context) override {
    trace.Note("collective", context->device()->name(), def().attr().at("communication_hint").s());
  }

 private:
  static NodeDef OverTheRing(NodeDef node) {
    (*node.mutable_attr())["communication_hint"].set_s("ring");
    return node;
  }
};

// Grappler fuses a batch norm, a sum and a ReLU into this. The CPU's kernel for it does nothing.
class FusedBatchNormEx : public Borrowed {
 public:
  explicit FusedBatchNormEx(OpKernelConstruction* construction)
      : Borrowed(construction, Unfused(construction->def())) {}

  void Compute(OpKernelContext* context) override {
    Borrowed::Compute(context);
    if (!context->status().ok()) return;
    if (input_type(0) == DT_HALF) return Finish<Eigen::half>(context);
    if (input_type(0) == DT_BFLOAT16) return Finish<bfloat16>(context);
    Finish<float>(context);
  }

 private:
  static constexpr int kNormInputs = 5;

  static NodeDef Unfused(NodeDef node) {
    node.set_op("FusedBatchNormV3");
    node.mutable_input()->DeleteSubrange(kNormInputs, node.input_size() - kNormInputs);
    for (const char* name : {"num_side_inputs", "activation_mode"}) node.mutable_attr()->erase(name);
    return node;
  }

  template <typename T>
  void Finish(OpKernelContext* context) {
    auto output = context->mutable_output(0)->flat<T>();
    if (num_inputs() > kNormInputs) output += context->input(kNormInputs).flat<T>();
    if (def().attr().at("activation_mode").s() == "Relu") output = output.cwiseMax(T(0));
  }
};

// These kernels do no arithmetic, and need no CUDA.
bool WorksAsItIs(const std::string& op) {
  static const std::set<std::string> ops = {
      "Const", "HostConst", "NoOp", "Identity", "IdentityN", "VarHandleOp",
      "Switch", "Merge", "Enter", "Exit", "NextIteration", "LoopCond", "ControlTrigger",
      "If", "StatelessIf", "Case", "StatelessCase", "While", "StatelessWhile",
      "PartitionedCall", "StatefulPartitionedCall", "RemoteCall", "FakeParam"};
  return ops.count(op) || (op[0] == '_' && op.rfind("_Fused", 0) != 0);
}

const bool registered = [] {
  const KernelList kernels = GetAllRegisteredKernels();
  // Priority also steers the placer, so ops that use it, such as datasets, are left alone.
  std::set<std::string> prioritized;
  for (const KernelDef& kernel : kernels.kernel()) {
    if (kernel.priority()) prioritized.insert(kernel.op());
  }
  for (KernelDef kernel : kernels.kernel()) {
    if (kernel.op() == "CollectiveReduceV2" && kernel.device_type() == DEVICE_DEFAULT) {
      kernel.set_device_type(DEVICE_GPU);
    }
    if (kernel.device_type() != DEVICE_GPU) continue;
    if (WorksAsItIs(kernel.op()) || prioritized.count(kernel.op())) continue;
    kernel.set_priority(1);
    if (kernel.op() == "NcclAllReduce") {
      Register<NcclAllReduce>(kernel);
    } else if (kernel.op() == "CollectiveReduceV2") {
      Register<CollectiveReduce>(kernel);
    } else if (kernel.op() == "_FusedBatchNormEx") {
      Register<FusedBatchNormEx>(kernel);
    } else {
      Register<Borrowed>(kernel);
    }
  }
  const int above_cuda = DeviceFactory::DevicePriority(DEVICE_GPU) + 1;
  DeviceFactory::Register(DEVICE_GPU, std::make_unique<Factory>(DEVICE_GPU, VisibleGpus),
                          above_cuda, /*is_pluggable_device=*/true);
  return true;
}();

}  // namespace
}  // namespace simulator
