// What the simulated TPU and GPU share: a device whose memory is the host's, kernels that borrow
// the CPU's arithmetic, a mailbox between replicas, and the controls that Python calls.
//
// Each library is one translation unit, since TensorFlow's headers take a minute to compile.
#pragma once

#include <chrono>
#include <condition_variable>
#include <cstring>
#include <deque>
#include <map>
#include <mutex>
#include <thread>

#include "absl/strings/str_cat.h"
#include "tensorflow/core/common_runtime/local_device.h"
#include "tensorflow/core/framework/cancellation.h"
#include "tensorflow/core/framework/device_factory.h"
#include "tensorflow/core/framework/op_kernel.h"
#include "tensorflow/core/framework/tensor_util.h"
#include "tensorflow/core/public/session_options.h"

namespace simulator {

using namespace tensorflow;
using absl::StrCat;

inline std::string Environment(const char* name, const char* otherwise) {
  const char* value = getenv(name);
  return value ? value : otherwise;
}

inline int DevicesPerHost() { return std::stoi(Environment("SIMULATED_DEVICES", "2")); }

// Controls

constexpr int kSmallCopyBytes = 1024;  // Smaller copies, such as a loss, take no time.

inline std::atomic<int> execute_ms{0}, copy_ms{0};

inline void Sleep(int ms) { std::this_thread::sleep_for(std::chrono::milliseconds(ms)); }

// Lines of "seconds, event, device, detail", separated by tabs.
class Trace {
 public:
  void Note(absl::string_view event, absl::string_view device, absl::string_view detail = "") {
    std::lock_guard<std::mutex> lock(mutex_);
    if (!is_on_) return;
    std::chrono::duration<double> now = std::chrono::steady_clock::now().time_since_epoch();
    absl::StrAppend(&lines_, std::to_string(now.count()), "\t", event, "\t", device, "\t", detail, "\n");
  }

  const char* Restart(bool is_on) {
    std::lock_guard<std::mutex> lock(mutex_);
    is_on_ = is_on;
    taken_ = std::exchange(lines_, "");
    return taken_.c_str();
  }

 private:
  std::mutex mutex_;
  bool is_on_ = false;
  std::string lines_, taken_;
};

inline Trace& trace = *new Trace;

extern "C" void simulator_set_delays(int execute, int copy) { execute_ms = execute, copy_ms = copy; }
extern "C" const char* simulator_restart_trace(bool is_on) { return trace.Restart(is_on); }

// The device

inline thread_local bool is_in_cpu_kernel = false;

// A copy holds up the thread that starts it, as laying a tensor out for a TPU does.
class CopyEngine : public DeviceContext {
 public:
  void CopyCPUTensorToDevice(const Tensor* from, Device* device, Tensor* to, StatusCallback done,
                             bool) const override {
    trace.Note("copy in", device->name(), from->shape().DebugString());
    if (from->TotalBytes() >= kSmallCopyBytes) Sleep(copy_ms);
    Copy(from, to, done);
  }

  void CopyDeviceTensorToCPU(const Tensor* from, absl::string_view name, Device* device, Tensor* to,
                             StatusCallback done) override {
    trace.Note("copy out", device->name(), StrCat(from->shape().DebugString(), " ", name));
    Copy(from, to, done);
  }

  void CopyTensorInSameDevice(const Tensor* from, Device*, Tensor* to,
                              StatusCallback done) const override {
    Copy(from, to, done);
  }

  absl::Status ThenExecute(Device*, stream_executor::Stream*, std::function<void()> call) override {
    call();
    return absl::OkStatus();
  }

  // Or TensorFlow would copy between two of these devices with CUDA. A CPU's kernel must not hear
  // so: those for tensor lists would look for a stream.
  bool IsPluggableDevice() override { return !is_in_cpu_kernel; }

 private:
  static void Copy(const Tensor* from, Tensor* to, const StatusCallback& done) {
    if (from->TotalBytes()) std::memmove(to->data(), from->data(), from->TotalBytes());
    done(absl::OkStatus());
  }
};

class HostMemoryDevice : public LocalDevice {
 public:
  HostMemoryDevice(const SessionOptions& options, const std::string& name, const std::string& type)
      : LocalDevice(options, BuildDeviceAttributes(name, DeviceType(type), Bytes(16LL << 30), {})) {}

  Allocator* GetAllocator(AllocatorAttributes) override { return cpu_allocator(); }
  absl::Status Sync() override { return absl::OkStatus(); }

  absl::Status MakeTensorFromProto(const TensorProto& proto, const AllocatorAttributes,
                                   Tensor* tensor) override {
    if (tensor->FromProto(cpu_allocator(), proto)) return absl::OkStatus();
    return absl::InvalidArgumentError("The tensor's proto cannot be parsed.");
  }
};

// TensorFlow takes its memory to be apart from the host's, and copies to and from it.
class Accelerator : public HostMemoryDevice {
 public:
  Accelerator(const SessionOptions& options, const std::string& name, const std::string& type)
      : HostMemoryDevice(options, name, type) {
    info_.default_context = new CopyEngine;
    set_tensorflow_accelerator_device_info(&info_);
  }

  absl::Status TryGetDeviceContext(DeviceContext** context) override {
    (*context = info_.default_context)->Ref();
    return absl::OkStatus();
  }

 private:
  AcceleratorDeviceInfo info_;
};

class Factory : public DeviceFactory {
 public:
  using Counter = std::function<int(const SessionOptions&)>;

  Factory(std::string type, Counter count) : type_(std::move(type)), count_(std::move(count)) {}

  absl::Status ListPhysicalDevices(std::vector<std::string>* names) override {
    for (int index = 0; index < count_({}); ++index) {
      names->push_back(StrCat("/physical_device:", type_, ":", index));
    }
    return absl::OkStatus();
  }

  absl::Status CreateDevices(const SessionOptions& options, const std::string& prefix,
                             std::vector<std::unique_ptr<Device>>* devices) override {
    for (int index = 0; index < count_(options); ++index) {
      devices->push_back(
          std::make_unique<Accelerator>(options, StrCat(prefix, "/device:", type_, ":", index), type_));
    }
    return absl::OkStatus();
  }

 private:
  std::string type_;
  Counter count_;
};

// Kernels

inline std::unique_ptr<OpKernel> MakeCpuKernel(OpKernelConstruction* construction,
                                               const NodeDef& node) {
  OpKernel* kernel = nullptr;
  std::shared_ptr<const NodeProperties> properties;
  absl::Status status = NodeProperties::CreateFromNodeDef(node, OpRegistry::Global(), &properties);
  if (status.ok()) {
    status = CreateOpKernel(DEVICE_CPU, construction->device(), cpu_allocator(),
                            construction->function_library(), construction->resource_manager(),
                            properties, construction->graph_def_version(), &kernel);
  }
  if (!status.ok()) construction->SetStatus(status);
  return std::unique_ptr<OpKernel>(kernel);
}

// Has the accelerator's signature, host-memory arguments included, and the CPU's arithmetic.
class Borrowed : public AsyncOpKernel {
 public:
  explicit Borrowed(OpKernelConstruction* construction) : Borrowed(construction, construction->def()) {}

  Borrowed(OpKernelConstruction* construction, const NodeDef& node)
      : AsyncOpKernel(construction), cpu_(MakeCpuKernel(construction, node)) {}

  AsyncOpKernel* AsAsync() override { return cpu_ && cpu_->AsAsync() ? this : nullptr; }

  void Compute(OpKernelContext* context) override {
    Note(context);
    bool before = std::exchange(is_in_cpu_kernel, true);
    cpu_->Compute(context);
    is_in_cpu_kernel = before;
  }

  void ComputeAsync(OpKernelContext* context, DoneCallback done) override {
    Note(context);
    cpu_->AsAsync()->ComputeAsync(context, std::move(done));
  }

 protected:
  virtual void Note(OpKernelContext* context) {
    trace.Note("op", context->device()->name(), type_string());
  }

 private:
  std::unique_ptr<OpKernel> cpu_;
};

template <typename Kernel>
void Register(const KernelDef& definition) {
  kernel_factory::OpKernelRegistrar(
      new KernelDef(definition), "Simulated",
      [](OpKernelConstruction* construction) -> OpKernel* { return new Kernel(construction); });
}

// A kernel that may wait, on a thread of its own so that it starves no pool.
class Waiting : public AsyncOpKernel {
 public:
  using AsyncOpKernel::AsyncOpKernel;

  void ComputeAsync(OpKernelContext* context, DoneCallback done) final {
    std::thread([this, context, done] {
      if (absl::Status status = Run(context); !status.ok()) context->SetStatus(status);
      done();
    }).detach();
  }

 protected:
  virtual absl::Status Run(OpKernelContext* context) = 0;
};

// Communication

// First in, first out at each address.
class Mailbox {
 public:
  void Send(const std::string& address, const Tensor& tensor) {
    std::lock_guard<std::mutex> lock(mutex_);
    letters_[address].push_back(tensor::DeepCopy(tensor));
    arrived_.notify_all();
  }

  absl::StatusOr<Tensor> Receive(const std::string& address, OpKernelContext* context) {
    std::unique_lock<std::mutex> lock(mutex_);
    while (!letters_.count(address)) {
      CancellationManager* step = context->cancellation_manager();
      if (step && (step->IsCancelling() || step->IsCancelled())) {
        return errors::Cancelled("The step was cancelled.");
      }
      arrived_.wait_for(lock, std::chrono::milliseconds(20));
    }
    std::deque<Tensor>& letters = letters_[address];
    Tensor first = letters.front();
    letters.pop_front();
    if (letters.empty()) letters_.erase(address);
    return first;
  }

 private:
  std::mutex mutex_;
  std::condition_variable arrived_;
  std::map<std::string, std::deque<Tensor>> letters_;
};

inline Mailbox& mailbox = *new Mailbox;

// Every member's input 0, in the members' order.
inline absl::StatusOr<std::vector<Tensor>> AllGather(OpKernelContext* context, const std::string& key, int own,
                                                     const std::vector<int>& members) {
  for (int member : members) mailbox.Send(StrCat(key, "/", own, ">", member), context->input(0));
  std::vector<Tensor> terms;
  for (int member : members) {
    TF_ASSIGN_OR_RETURN(terms.emplace_back(), mailbox.Receive(StrCat(key, "/", member, ">", own), context));
    if (terms.back().shape() != terms.front().shape()) {
      return errors::InvalidArgument("Replicas gave ", key, " tensors of different shapes.");
    }
  }
  return terms;
}

// Arithmetic

template <typename T>
bool ReduceIntoFirst(std::vector<Tensor>& terms, const std::string& how) {
  if (terms[0].dtype() != DataTypeToEnum<T>::value) return false;
  const bool is_product = how == "Mul", is_min = how == "Min", is_max = how == "Max";
  const int64_t count = terms[0].NumElements();
  T* total = static_cast<T*>(terms[0].data());
  for (int term = 1; term < terms.size(); ++term) {
    const T* values = static_cast<T*>(terms[term].data());
    for (int64_t index = 0; index < count; ++index) {
      const T a = total[index], b = values[index];
      total[index] = is_product ? T(a * b) : is_min ? std::min(a, b) : is_max ? std::max(a, b) : T(a + b);
    }
  }
  if (how == "Mean") std::for_each(total, total + count, [&](T& each) { each = each / T(int(terms.size())); });
  return true;
}

// `how` is "Add", "Mean", "Mul", "Min" or "Max".
template <typename... Types>
absl::StatusOr<Tensor> ReduceAs(std::vector<Tensor> terms, const std::string& how) {
  if ((ReduceIntoFirst<Types>(terms, how) || ...)) return terms[0];
  return errors::Unimplemented("No all-reduce of ", DataTypeString(terms[0].dtype()));
}

inline constexpr auto Reduce = ReduceAs<float, double, Eigen::half, bfloat16, int32_t, uint32_t, int64_t>;

// Calls `visit` with the addresses of each element of `box`, and of the one that it lies over when
// its corner is at `start` in `whole`. What overhangs is skipped.
template <typename Visit>
void ForEachInBox(const Tensor& whole, const std::vector<int64_t>& start, const Tensor& box, Visit visit) {
  const int size = DataTypeSize(whole.dtype());
  for (int64_t in_box = 0; in_box < box.NumElements(); ++in_box) {
    int64_t in_whole = 0, stride = 1, rest = in_box;
    bool is_inside = true;
    for (int axis = box.dims() - 1; axis >= 0; --axis) {
      const int64_t coordinate = start[axis] + rest % box.dim_size(axis);
      is_inside &= coordinate < whole.dim_size(axis);
      in_whole += coordinate * stride;
      stride *= whole.dim_size(axis);
      rest /= box.dim_size(axis);
    }
    if (is_inside) visit(static_cast<char*>(whole.data()) + in_whole * size, static_cast<char*>(box.data()) + in_box * size, size);
  }
}

inline void Paste(const Tensor& box, const std::vector<int64_t>& start, Tensor& whole) {
  ForEachInBox(whole, start, box, [](char* in_whole, char* in_box, int size) { std::memcpy(in_whole, in_box, size); });
}

}  // namespace simulator
