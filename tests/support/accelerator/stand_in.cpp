// A stand-in accelerator, "sim": several devices, a current device and stream for each thread, events, pinned memory.
//
// Kernels run at once on the CPU. Their order is checked with vector clocks: an access to a storage is a race unless its
// stream has waited for the last write, directly or through the host.

#include <ATen/EmptyTensor.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <ATen/native/CPUFallback.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/set_native.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_native.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <torch/library.h>

#include <bit>
#include <map>
#include <mutex>

namespace {

using namespace c10;
using at::Tensor;
using std::optional;

constexpr auto SIM = DeviceType::PrivateUse1;
constexpr int DEVICES = 8;

using StreamKey = std::pair<DeviceIndex, StreamId>;
using Clock = std::map<StreamKey, int64_t>;  // how many of each stream's writes are known to be over

struct Write {
  StreamKey stream;
  int64_t time;
  bool is_upload;
};

// In the order of `Counts` in __init__.py.
enum Count { TO_HOST, TO_DEVICE, PAGEABLE, PINNED, RACES, COPIES, WAITS, COUNTS };

struct State {
  std::recursive_mutex mutex;
  std::map<StreamKey, Clock> clocks;
  Clock host;
  std::map<const void*, Write> last_writes;  // by storage
  std::map<const char*, size_t> pinned;
  StreamId streams = 0;
  std::vector<int64_t> counts = std::vector<int64_t>(COUNTS);
};

State& state = *new State;  // never destroyed, since tensors are freed until the very end
using Lock = std::lock_guard<std::recursive_mutex>;

thread_local DeviceIndex current_device = 0;
thread_local StreamId current_streams[DEVICES] = {};
thread_local bool in_kernel = false;  // whose own copies to the CPU do not count

// Ordering

StreamKey key_of(const Stream& stream) { return {stream.device_index(), stream.id()}; }

StreamKey current_stream(DeviceIndex device) { return {device, current_streams[device]}; }

void learn(Clock& clock, const Clock& other) {
  for (auto [stream, time] : other) clock[stream] = std::max(clock[stream], time);
}

void wait_on_host(StreamKey stream) {
  Lock lock(state.mutex);
  state.counts[WAITS]++;
  learn(state.host, state.clocks[stream]);
}

// Uploads into one storage are taken to fill different parts of it.
void access(const Tensor& tensor, bool writes, bool is_upload = false) {
  if (!tensor.defined() || tensor.device().type() != SIM || !tensor.numel() || in_kernel) return;
  Lock lock(state.mutex);
  auto stream = current_stream(tensor.device().index());
  auto& clock = state.clocks[stream];
  learn(clock, state.host);
  auto* storage = tensor.storage().data();
  if (auto found = state.last_writes.find(storage); found != state.last_writes.end()) {
    auto& last = found->second;
    if (clock[last.stream] < last.time && !(is_upload && last.is_upload)) state.counts[RACES]++;
  }
  if (writes) state.last_writes[storage] = {stream, ++clock[stream], is_upload};
}

struct Guard final : impl::DeviceGuardImplInterface {
  static DeviceIndex index(Device device) { return device.has_index() ? device.index() : current_device; }
  static Stream stream(Device device, StreamId id) { return Stream(Stream::UNSAFE, {SIM, index(device)}, id); }

  DeviceType type() const override { return SIM; }
  DeviceIndex deviceCount() const noexcept override { return DEVICES; }
  Device getDevice() const override { return {SIM, current_device}; }
  void setDevice(Device device) const override { current_device = index(device); }
  void uncheckedSetDevice(Device device) const noexcept override { current_device = index(device); }
  Device exchangeDevice(Device device) const override { return {SIM, std::exchange(current_device, index(device))}; }

  Stream getStream(Device device) const override { return stream(device, current_streams[index(device)]); }
  Stream getDefaultStream(Device device) const override { return stream(device, 0); }
  Stream getNewStream(Device device, int) const override {
    Lock lock(state.mutex);
    return stream(device, ++state.streams);
  }
  Stream exchangeStream(Stream next) const override {
    return stream(next.device(), std::exchange(current_streams[next.device_index()], next.id()));
  }
  bool queryStream(const Stream&) const override { return true; }
  void synchronizeStream(const Stream& stream) const override { wait_on_host(key_of(stream)); }
  void synchronizeDevice(DeviceIndex device) const override {
    Lock lock(state.mutex);
    for (auto& [stream, clock] : state.clocks)
      if (stream.first == index({SIM, device})) learn(state.host, clock);
  }

  // An event is a copy of its stream's clock.
  void record(void** event, const Stream& stream, DeviceIndex, EventFlag) const override {
    Lock lock(state.mutex);
    delete static_cast<Clock*>(std::exchange(*event, new Clock(state.clocks[key_of(stream)])));
  }
  void block(void* event, const Stream& stream) const override {
    Lock lock(state.mutex);
    if (event) learn(state.clocks[key_of(stream)], *static_cast<Clock*>(event));
  }
  void synchronizeEvent(void* event) const override {
    Lock lock(state.mutex);
    state.counts[WAITS]++;
    if (event) learn(state.host, *static_cast<Clock*>(event));
  }
  bool queryEvent(void*) const override { return true; }
  void destroyEvent(void* event, DeviceIndex) const noexcept override { delete static_cast<Clock*>(event); }
};
C10_REGISTER_GUARD_IMPL(PrivateUse1, Guard);

// Memory

void release(void* memory) {
  Lock lock(state.mutex);
  state.last_writes.erase(memory);
  state.pinned.erase(static_cast<char*>(memory));
  free(memory);
}

struct Memory : Allocator {
  bool pins;
  explicit Memory(bool pins) : pins(pins) {}

  DataPtr allocate(size_t size) override {
    void* memory = size ? aligned_alloc(64, (size + 63) / 64 * 64) : nullptr;
    if (pins && size) {
      Lock lock(state.mutex);
      state.pinned[static_cast<char*>(memory)] = size;
      state.counts[PINNED] += std::bit_ceil(size);  // as torch's allocator rounds it
    }
    return {memory, memory, release, pins ? Device(kCPU) : Device(SIM, current_device)};
  }
  DeleterFnPtr raw_deleter() const override { return release; }
  void copy_data(void* to, const void* from, size_t size) const override { memcpy(to, from, size); }
} device_memory(false), pinned_memory(true);
REGISTER_ALLOCATOR(SIM, &device_memory);

bool is_pinned(const void* address) {
  Lock lock(state.mutex);
  auto next = state.pinned.upper_bound(static_cast<const char*>(address));
  if (next == state.pinned.begin()) return false;
  auto [start, size] = *std::prev(next);
  return address < start + size;
}

void resize_storage(const Storage& storage, size_t size) {
  DeviceGuard guard(storage.device());
  auto memory = device_memory.allocate(size);
  if (size && storage.nbytes()) memcpy(memory.get(), storage.data(), std::min(size, storage.nbytes()));
  storage.set_data_ptr_noswap(std::move(memory));
  storage.set_nbytes(size);
}

struct Hooks : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  Allocator* getPinnedMemoryAllocator() const override { return &pinned_memory; }
  bool isPinnedPtr(const void* address) const override { return is_pinned(address); }
  void resizePrivateUse1Bytes(const Storage& storage, size_t size) const override { resize_storage(storage, size); }
};
const bool has_hooks = (at::RegisterPrivateUse1HooksInterface(new Hooks), true);

// Kernels

const DispatchKeySet KEYS(DispatchKey::PrivateUse1);

Tensor empty(IntArrayRef size, optional<ScalarType> dtype, optional<Layout>, optional<Device> device, optional<bool>,
             optional<MemoryFormat> format) {
  DeviceGuard guard(device.value_or(Device(SIM)));
  return at::detail::empty_generic(size, &device_memory, KEYS, dtype_or_default(dtype), format);
}

Tensor empty_strided(IntArrayRef size, IntArrayRef stride, optional<ScalarType> dtype, optional<Layout>,
                     optional<Device> device, optional<bool>) {
  DeviceGuard guard(device.value_or(Device(SIM)));
  return at::detail::empty_strided_generic(size, stride, &device_memory, KEYS, dtype_or_default(dtype));
}

// Returns the same memory as a tensor on the CPU.
Tensor on_cpu(const Tensor& tensor) {
  if (tensor.is_cpu()) return tensor;
  TORCH_CHECK(!tensor.numel() || tensor.storage().nbytes(), "sim: an access to a storage that has been freed");
  auto alias = at::from_blob(tensor.data_ptr(), tensor.sizes(), tensor.strides(), tensor.options().device(kCPU));
  alias._set_conj(tensor.is_conj());
  alias._set_neg(tensor.is_neg());
  return alias;
}

Tensor copy_from(const Tensor& from, const Tensor& to, bool non_blocking) {
  access(from, false);
  access(to, true, from.is_cpu());
  if (!in_kernel && from.is_cpu() != to.is_cpu()) {
    auto [host, device] = from.is_cpu() ? std::tie(from, to) : std::tie(to, from);
    Lock lock(state.mutex);
    state.counts[from.is_cpu() ? TO_DEVICE : TO_HOST] += to.nbytes();
    state.counts[COPIES]++;
    if (!is_pinned(host.const_data_ptr())) state.counts[PAGEABLE] += to.nbytes();
    if (!non_blocking) wait_on_host(current_stream(device.device().index()));
  }
  on_cpu(to).copy_(on_cpu(from));
  return to;
}

const Tensor& resize(const Tensor& tensor, IntArrayRef size, optional<MemoryFormat>) {
  if (tensor.sizes() == size) return tensor;
  tensor.unsafeGetTensorImpl()->set_sizes_contiguous(size);
  size_t needed = (tensor.numel() + tensor.storage_offset()) * tensor.itemsize();
  if (needed > tensor.storage().nbytes()) resize_storage(tensor.storage(), needed);
  return tensor;
}

Tensor copy_from_and_resize(const Tensor& from, const Tensor& to) {
  return copy_from(from, resize(to, from.sizes(), {}), false);
}

Tensor& set_storage(Tensor& tensor, Storage storage, int64_t offset, IntArrayRef size, IntArrayRef stride) {
  auto* impl = tensor.unsafeGetTensorImpl();
  impl->set_storage_keep_dtype(storage);
  impl->set_storage_offset(offset);
  stride.empty() ? impl->set_sizes_contiguous(size) : impl->set_sizes_and_strides(size, stride);
  return tensor;
}

std::vector<Tensor> tensors_in(const IValue& value) {
  std::vector<Tensor> found;
  for (const IValue& item : value.isList() ? value.toListRef() : ArrayRef<IValue>(value))
    if (item.isTensor() && item.toTensor().defined()) found.push_back(item.toTensor());
  return found;
}

// Runs any other operator on the CPU, and is as strict about mixing devices as CUDA.
void fallback(const OperatorHandle& op, torch::jit::Stack* stack) {
  auto& schema = op.schema();
  auto& name = schema.name();
  bool takes_scalars = !name.starts_with("aten::_fused"), takes_indices = name.find("index") != name.npos;
  optional<Device> device;
  auto value = stack->end() - schema.arguments().size();
  for (auto& argument : schema.arguments()) {
    bool writes = argument.alias_info() && argument.alias_info()->isWrite();
    for (auto& tensor : tensors_in(*value++)) {
      bool fits = tensor.is_cpu() ? takes_indices || (takes_scalars && !tensor.dim() && !writes)
                                  : tensor.device() == device.value_or(tensor.device());
      TORCH_CHECK(fits, "Expected all tensors to be on the same device in ", name);
      if (!tensor.is_cpu()) device = tensor.device();
      access(tensor, writes);
    }
  }
  {
    struct Restore {
      bool before = std::exchange(in_kernel, true);
      ~Restore() { in_kernel = before; }
    } restore;
    at::native::cpu_fallback(op, stack);
  }
  for (auto result = stack->end() - schema.returns().size(); result != stack->end(); ++result)
    for (auto& tensor : tensors_in(*result)) access(tensor, true);
  if (name == "aten::_local_scalar_dense" && device) wait_on_host(current_stream(device->index()));
}

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  library.impl("empty.memory_format", empty);
  library.impl("empty_strided", empty_strided);
  library.impl("_copy_from", copy_from);
  library.impl("_copy_from_and_resize", copy_from_and_resize);
  library.impl("resize_", resize);
  library.impl("as_strided", at::native::as_strided_tensorimpl);
  library.impl("view", at::native::view);
  library.impl("unfold", at::native::unfold);
  library.impl("_reshape_alias", at::native::_reshape_alias);
  library.impl("set_.source_Storage", static_cast<Tensor& (*)(Tensor&, Storage)>(at::native::set_));
  library.impl("set_.source_Storage_storage_offset", set_storage);
  library.impl("set_.source_Tensor", at::native::set_tensor_);
  library.impl("record_stream", [](Tensor&, Stream) {});
}

TORCH_LIBRARY_IMPL(_, PrivateUse1, library) {
  library.fallback(torch::CppFunction::makeFromBoxedFunction<&fallback>());
}

TORCH_LIBRARY(sim, library) {
  library.def("for_writing", [](const Tensor& tensor) {
    access(tensor, true);
    return on_cpu(tensor);
  });
  library.def("take_counts", [] {
    Lock lock(state.mutex);
    return std::exchange(state.counts, std::vector<int64_t>(COUNTS));
  });
}

}  // namespace
