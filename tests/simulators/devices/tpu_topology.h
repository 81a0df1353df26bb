// The simulated TPU's shape: a row of chips for each host, with two cores on a chip as on a v3.
#pragma once

#include "device.h"
#include "tensorflow/core/protobuf/tpu/topology.pb.h"
#include "xla/stream_executor/tpu/tpu_api.h"
#include "xla/stream_executor/tpu/tpu_executor_api.h"

namespace simulator {

constexpr int kMostHosts = 8;

inline int CoresPerChip() { return DevicesPerHost() % 2 ? 1 : 2; }
inline int ChipsPerHost() { return DevicesPerHost() / CoresPerChip(); }

// Cores are numbered across the pod, host by host.
inline int CoreId(const DeviceBase* on_its_host, int ordinal) {
  return on_its_host->parsed_name().task * DevicesPerHost() + ordinal;
}

struct Place {
  explicit Place(int id)
      : x(id % DevicesPerHost() / CoresPerChip()), y(id / DevicesPerHost()), core(id % CoresPerChip()) {}

  int x, y, core;
};

inline tpu::TopologyProto Topology(int hosts) {
  tpu::TopologyProto topology;
  topology.set_num_tasks(hosts);
  topology.set_num_tpu_devices_per_task(DevicesPerHost());
  for (int size : {ChipsPerHost(), hosts, 1, CoresPerChip()}) topology.add_mesh_shape(size);
  for (int id = 0; id < hosts * DevicesPerHost(); ++id) {
    const Place place(id);
    for (int coordinate : {place.x, place.y, 0, place.core}) topology.add_device_coordinates(coordinate);
  }
  return topology;
}

// What the graph passes ask libtpu. A core's opaque pointer is its id plus one.
inline void AnswerForLibtpu() {
  const_cast<TfTpu_OpsApiFn*>(stream_executor::tpu::OpsApiFn())->TpuUtil_GetTopologyPtrFn =
      []() -> const SE_TpuTopology* { return nullptr; };
  TfTpu_ExecutorApiFn& api = *stream_executor::tpu::ExecutorApiFn();
  api.TpuTopology_LogicalDevicesPerHostFn = [](auto*, auto) { return DevicesPerHost(); };
  api.TpuTopology_LogicalDevicesPerChipFn = [](auto*, auto) { return CoresPerChip(); };
  api.TpuTopology_ChipBounds_XFn = [](auto*) { return ChipsPerHost(); };
  api.TpuTopology_ChipBounds_YFn = [](auto*) { return kMostHosts; };
  api.TpuTopology_ChipBounds_ZFn = [](auto*) { return 1; };
  api.TpuTopology_HasChipFn = [](auto*, int x, int y, int z) {
    return x < ChipsPerHost() && y < kMostHosts && z == 0;
  };
  api.TpuTopology_CoreFn = [](auto*, auto, int x, int y, int, int core) {
    return reinterpret_cast<SE_TpuTopology_Core*>(y * DevicesPerHost() + x * CoresPerChip() + core + 1L);
  };
  static constexpr auto id_of = [](SE_TpuTopology_Core* core) -> int {
    return reinterpret_cast<intptr_t>(core) - 1;
  };
  api.TpuCoreLocation_IdFn = id_of;
  api.TpuCoreLocation_IndexFn = [](auto* core) { return Place(id_of(core)).core; };
  api.TpuCoreLocation_ChipCoordinatesFn = [](auto* core, int* x, int* y, int* z) {
    const Place place(id_of(core));
    *x = place.x, *y = place.y, *z = 0;
  };
}

}  // namespace simulator
