// TPU cores for the `tensorflow-tpu` wheel. Its own graph passes cluster, replicate and place a
// step. What they leave for libtpu is done here: starting the system, compiling, executing,
// collectives, and talking to the host. All of a pod's hosts must be in one process.
#include <set>

#include "device.h"
#include "tensorflow/compiler/tf2xla/xla_op_registry.h"
#include "tensorflow/core/common_runtime/device_mgr.h"
#include "tensorflow/core/common_runtime/process_function_library_runtime.h"
#include "tensorflow/core/common_runtime/rendezvous_mgr.h"
#include "tensorflow/core/framework/resource_mgr.h"
#include "tensorflow/core/public/version.h"
#include "tpu_collectives.h"
#include "tpu_partitions.h"
#include "tpu_topology.h"

namespace simulator {
namespace {

constexpr char kTpu[] = "TPU", kTpuSystem[] = "TPU_SYSTEM", kTpuCompiler[] = "XLA_TPU_JIT";
constexpr int kOverride = 10;  // A priority above that of the wheel's own kernels.

// As libtpu does, leaves the chips to another process when told to.
int VisibleCores(const SessionOptions&) {
  return Environment("TPU_LOAD_LIBRARY", "1") == "0" ? 0 : DevicesPerHost();
}

// Starting the system

class InitializeHost : public OpKernel {
 public:
  using OpKernel::OpKernel;

  void Compute(OpKernelContext* context) override {
    Tensor ids(DT_INT32, {DevicesPerHost()});
    for (int core = 0; core < DevicesPerHost(); ++core) {
      ids.flat<int32_t>()(core) = CoreId(context->device(), core);
    }
    context->set_output(0, ids);
  }
};

class WaitForHosts : public OpKernel {
 public:
  using OpKernel::OpKernel;

  void Compute(OpKernelContext* context) override {
    context->set_output(0, Tensor(tstring(Topology(context->num_inputs()).SerializeAsString())));
  }
};

// For the steps whose results only libtpu would read.
class Blank : public OpKernel {
 public:
  using OpKernel::OpKernel;

  void Compute(OpKernelContext* context) override {
    if (num_outputs()) context->set_output(0, output_type(0) == DT_STRING ? Tensor("") : Tensor(0));
  }
};

REGISTER_KERNEL_BUILDER(Name("_DisconnectHostFromDistributedTPUSystem").Device(kTpuSystem).HostMemory("number_of_tpu_chips").Priority(kOverride), Blank);
REGISTER_KERNEL_BUILDER(Name("_ConfigureDistributedTPU").Device(kTpuSystem).HostMemory("output").Priority(kOverride), Blank);
REGISTER_KERNEL_BUILDER(Name("_InitializeHostForDistributedTPU").Device(kTpuSystem).HostMemory("input").HostMemory("tpu_ids").Priority(kOverride), InitializeHost);
REGISTER_KERNEL_BUILDER(Name("_WaitForDistributedTPU").Device(kTpuSystem).HostMemory("inputs").HostMemory("topology").Priority(kOverride), WaitForHosts);
REGISTER_KERNEL_BUILDER(Name("_SetGlobalTPUArray").Device(kTpuSystem).HostMemory("topology").Priority(kOverride), Blank);

// Compiling

// The inside of a core: a CPU that has the core's variables, and runs one program on them.
class Interpreter : public ReplicaDevice {
 public:
  Interpreter(Device* core, const Partitions& partitions)
      : ReplicaDevice(partitions.ReplicaOf(CoreId(core, core->parsed_name().id)), partitions.replicas()),
        core_id(CoreId(core, core->parsed_name().id)),
        core_(core) {}

  ResourceMgr* resource_manager() override { return core_->resource_manager(); }

  static Interpreter& Of(OpKernelContext* context) {
    return *static_cast<Interpreter*>(context->device()->UnderlyingDevice());
  }

  const int core_id;

 private:
  Device* core_;
};

class Program {
 public:
  Program(const NameAttrList& function, const FunctionLibraryDefinition& all, Partitions partitions)
      : function_(function),
        partitions_(std::move(partitions)),
        library_(all.ReachableDefinitions(*all.Find(function.name()))) {
    library_.AddFunctionDef(*all.Find(function.name())).IgnoreError();
    for (const std::string& name : library_.ListFunctionNames()) {
      FunctionDef copy = *library_.Find(name);
      for (NodeDef& node : *copy.mutable_node_def()) {  // Two functions may use one node name.
        if (!kCollectives.count(node.op())) continue;
        (*node.mutable_attr())[kChannel].set_s(StrCat(name, "/", node.name()));
      }
      library_.ReplaceFunction(name, copy).IgnoreError();
    }
  }

  // The wheel has XLA's list of what a TPU can do, but for the transfers to and from the host.
  absl::Status CheckOps(const std::string& function) const {
    static const std::set<std::string> transfers = {"XlaHostCompute", "XlaSendToHost", "XlaRecvFromHost"};
    for (const NodeDef& node : library_.Find(function)->node_def()) {
      if (transfers.count(node.op())) continue;
      if (library_.Find(node.op())) {
        TF_RETURN_IF_ERROR(CheckOps(node.op()));
        continue;
      }
      if (!KernelDefAvailable(DeviceType(kTpuCompiler), node)) {
        return errors::InvalidArgument("Detected unsupported operations when trying to compile ",
                                       "graph on XLA_TPU_JIT: ", node.op(), " {{node ", node.name(), "}}");
      }
      for (const auto& [key, attr] : node.attr()) {
        if (key[0] == '_') continue;  // A pass's own notes.
        if (attr.has_func()) TF_RETURN_IF_ERROR(CheckOps(attr.func().name()));
        for (const NameAttrList& branch : attr.list().func()) TF_RETURN_IF_ERROR(CheckOps(branch.name()));
      }
    }
    return absl::OkStatus();
  }

  absl::Status Run(OpKernelContext* context, int core) {
    const int replica = partitions_.ReplicaOf(CoreId(context->device(), context->device()->parsed_name().id));
    const std::string key = StrCat(context->step_id(), "/", reinterpret_cast<uintptr_t>(this), "/", replica);
    TF_ASSIGN_OR_RETURN(std::vector<Tensor> arguments, partitions_.Gather(context, core, key));
    std::vector<Tensor> results;
    if (core == 0) TF_RETURN_IF_ERROR(Interpret(context, arguments, &results));
    return partitions_.Scatter(context, core, key, results);
  }

 private:
  absl::Status Interpret(OpKernelContext* context, std::vector<Tensor> arguments, std::vector<Tensor>* results) {
    TF_ASSIGN_OR_RETURN(Loaded * loaded, Load(static_cast<Device*>(context->device()->UnderlyingDevice())));
    loaded->interpreter->step_id = context->step_id();
    for (Tensor& argument : arguments) {
      if (argument.dtype() == DT_RESOURCE) argument = Readdressed(argument, *loaded->interpreter);
    }

    ScopedStepContainer container(0, [&](const std::string& name) {
      loaded->interpreter->resource_manager()->Cleanup(name).IgnoreError();
    }, loaded->interpreter->name());
    CancellationManager cancellation(context->cancellation_manager());
    FunctionLibraryRuntime::Options options;
    options.cancellation_manager = &cancellation;
    options.step_container = &container;
    options.create_rendezvous = true;
    return loaded->Runtime()->RunSync(options, loaded->handle, arguments, results);
  }

  struct Loaded {
    FunctionLibraryRuntime* Runtime() { return process->GetFLR(interpreter->name()); }

    Interpreter* interpreter;
    std::unique_ptr<DeviceMgr> devices;
    std::unique_ptr<ProcessFunctionLibraryRuntime> process;
    FunctionLibraryRuntime::Handle handle;
  };

  absl::StatusOr<Loaded*> Load(Device* core) {
    static auto* pool = new thread::ThreadPool(Env::Default(), "simulated_cores", 4);
    std::lock_guard<std::mutex> lock(mutex_);
    if (loaded_.count(core)) return &loaded_[core];
    Loaded made;
    auto interpreter = std::make_unique<Interpreter>(core, partitions_);
    made.interpreter = interpreter.get();
    made.devices = std::make_unique<StaticDeviceMgr>(std::move(interpreter));
    made.process = std::make_unique<ProcessFunctionLibraryRuntime>(
        made.devices.get(), Env::Default(), nullptr, TF_GRAPH_DEF_VERSION, &library_,
        OptimizerOptions(), pool, nullptr, nullptr,
        Rendezvous::Factory([](int64_t, const DeviceMgr* devices, tsl::core::RefCountPtr<Rendezvous>* out) {
          out->reset(new IntraProcessRendezvous(devices));
          return absl::OkStatus();
        }));
    TF_RETURN_IF_ERROR(made.Runtime()->Instantiate(function_.name(), AttrSlice(&function_.attr()), &made.handle));
    return &(loaded_[core] = std::move(made));
  }

  static Tensor Readdressed(const Tensor& handle, const Interpreter& interpreter) {
    Tensor result(DT_RESOURCE, {});
    result.scalar<ResourceHandle>()() = handle.scalar<ResourceHandle>()();
    result.scalar<ResourceHandle>()().set_device(interpreter.name());
    return result;
  }

  const NameAttrList function_;
  const Partitions partitions_;
  FunctionLibraryDefinition library_;
  std::mutex mutex_;
  std::map<Device*, Loaded> loaded_;
};

// A core's key is the program's address, and the core's number in its replica.
class Compile : public OpKernel {
 public:
  explicit Compile(OpKernelConstruction* construction) : OpKernel(construction) {
    OP_REQUIRES_OK(construction, construction->GetAttr("function", &function_));
    metadata_.ParseFromString(def().attr().at("metadata").s());
  }

  void Compute(OpKernelContext* context) override {
    std::lock_guard<std::mutex> lock(mutex_);
    if (!program_) {
      trace.Note("compile", context->device()->name());
      auto program = std::make_unique<Program>(
          function_, *context->function_library()->GetFunctionLibraryDefinition(), Partitions(metadata_));
      OP_REQUIRES_OK(context, program->CheckOps(function_.name()));
      program_ = std::move(program);
    }
    context->set_output(0, Tensor(""));  // An empty status, which is success.
    const int cores = metadata_.num_cores_per_replica();
    for (int core = 0; core < cores; ++core) {
      Tensor key(DT_STRING, {3});
      key.flat<tstring>()(0) = StrCat(reinterpret_cast<uintptr_t>(program_.get()));
      key.flat<tstring>()(1) = StrCat(core);
      context->set_output(1 + core, key);
      context->set_output(1 + cores + core, Tensor(true));  // It may modify variables.
    }
  }

 private:
  NameAttrList function_;
  tpu::TPUCompileMetadataProto metadata_;
  std::mutex mutex_;
  std::unique_ptr<Program> program_;
};

REGISTER_KERNEL_BUILDER(Name("TPUCompile").Device(DEVICE_CPU).Priority(kOverride), Compile);

// Executing

// It ends when the program has. Hardware only enqueues one, so it hides more of the host's work.
class Execute : public Waiting {
 public:
  using Waiting::Waiting;

  absl::Status Run(OpKernelContext* context) override {
    const Tensor& key = context->input(context->num_inputs() - 1);
    auto* program = reinterpret_cast<Program*>(std::stoull(key.flat<tstring>()(0)));
    trace.Note("execute", context->device()->name());
    const auto end = std::chrono::steady_clock::now() + std::chrono::milliseconds(execute_ms);
    Sleep(execute_ms / 2);  // Whoever reads a variable without waiting then sees it too early.
    absl::Status status = program->Run(context, std::stoi(key.flat<tstring>()(1)));
    std::this_thread::sleep_until(end);
    trace.Note("executed", context->device()->name());
    return status;
  }
};

class PassOn : public OpKernel {
 public:
  using OpKernel::OpKernel;

  void Compute(OpKernelContext* context) override { context->set_output(0, context->input(0)); }
};

// The gradient of a slice, which has no kernel outside XLA.
class DynamicUpdateSlice : public OpKernel {
 public:
  using OpKernel::OpKernel;

  void Compute(OpKernelContext* context) override {
    const Tensor &update = context->input(1), &start = context->input(2);
    Tensor result = tensor::DeepCopy(context->input(0));
    std::vector<int64_t> corner;
    for (int axis = 0; axis < update.dims(); ++axis) {
      const int64_t asked = start.dtype() == DT_INT32 ? start.flat<int32_t>()(axis) : start.flat<int64_t>()(axis);
      corner.push_back(std::clamp<int64_t>(asked, 0, result.dim_size(axis) - update.dim_size(axis)));
    }
    Paste(update, corner, result);
    context->set_output(0, result);
  }
};

REGISTER_KERNEL_BUILDER(Name("XlaDynamicUpdateSlice").Device(DEVICE_CPU).Priority(kOverride), DynamicUpdateSlice);
REGISTER_KERNEL_BUILDER(Name("TPUExecute").Device(kTpu).HostMemory("key").Priority(kOverride), Execute);
REGISTER_KERNEL_BUILDER(Name("XlaSharding").Device(DEVICE_CPU).Priority(kOverride), PassOn);

// Outside compilation

// Either end of a channel between a core and its host. Each tensor has its own address.
class Transfer : public Waiting {
 public:
  using Waiting::Waiting;

  absl::Status Run(OpKernelContext* context) override {
    const auto& attrs = def().attr();
    const bool on_host = attrs.count("device_ordinal");
    const std::string& key = attrs.at("key").s();
    const std::string core =
        on_host ? StrCat(context->step_id(), "/", CoreId(context->device(), attrs.at("device_ordinal").i()))
                : StrCat(Interpreter::Of(context).step_id, "/", Interpreter::Of(context).core_id);
    // The ops that carry one tensor have its whole address as their key.
    const bool is_single = type_string() == "XlaSendToHost" || type_string() == "XlaRecvFromHost";
    auto address = [&](bool to_host, int index) {
      return StrCat(core, "/", key, is_single ? "" : StrCat(to_host ? "_dtoh_" : "_htod_", index));
    };
    const int sent = context->num_inputs() - on_host;  // The host's last input is the program's key.
    for (int index = 0; index < sent; ++index) mailbox.Send(address(!on_host, index), context->input(index));
    for (int index = 0; index < context->num_outputs(); ++index) {
      TF_ASSIGN_OR_RETURN(Tensor received, mailbox.Receive(address(on_host, index), context));
      context->set_output(index, received);
    }
    if (on_host) trace.Note("outside", context->device()->name(), type_string());
    return absl::OkStatus();
  }
};

REGISTER_KERNEL_BUILDER(Name("XlaHostCompute").Device(DEVICE_CPU), Transfer);
REGISTER_KERNEL_BUILDER(Name("XlaSendToHost").Device(DEVICE_CPU), Transfer);
REGISTER_KERNEL_BUILDER(Name("XlaRecvFromHost").Device(DEVICE_CPU), Transfer);
REGISTER_KERNEL_BUILDER(Name("_XlaRecvAtHost").Device(DEVICE_CPU).Priority(kOverride), Transfer);
REGISTER_KERNEL_BUILDER(Name("_XlaSendFromHost").Device(DEVICE_CPU).Priority(kOverride), Transfer);

// Registration

// Outside a program, a core compiles single ops on demand: any that XLA has for it.
void RegisterSingleOps() {
  XlaOpRegistry::DeviceRegistration registration;
  registration.compilation_device_name = kTpuCompiler;
  registration.autoclustering_policy = XlaOpRegistry::AutoclusteringPolicy::kIfExplicitlyRequested;
  XlaOpRegistry::RegisterCompilationDevice(kTpu, registration);
  XlaOpRegistry::RegisterCompilationKernels();
  for (const KernelDef* compiled : XlaOpRegistry::DeviceKernels(kTpuCompiler, false)) {
    KernelDef kernel = *compiled;
    kernel.set_device_type(kTpu);
    Register<Borrowed>(kernel);
  }
}

const bool registered = [] {
  RegisterSingleOps();
  for (const std::string& op : kCollectives) {
    Register<Collective>(*std::unique_ptr<const KernelDef>(KernelDefBuilder(op.c_str()).Device(DEVICE_CPU).Build()));
  }
  AnswerForLibtpu();
  const int priority = 51;  // Above the wheel's own factories, and like them below the CPU's.
  DeviceFactory::Register(kTpu, std::make_unique<Factory>(kTpu, VisibleCores), priority, false);
  DeviceFactory::Register(
      kTpuSystem,
      std::make_unique<Factory>(kTpuSystem, [](auto& options) { return VisibleCores(options) > 0; }),
      priority, false);
  return true;
}();

}  // namespace
}  // namespace simulator
