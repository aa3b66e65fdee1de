#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "errors.h"
#include "pytorch.h"
#include "tensorwire/device_memory.h"
#include "tensorwire/region.h"
#include "tensorwire/tensor.h"

namespace tensorwire::python {

/// Contiguous memory that is kept alive, and its layout: Python's `Tensor`. Copying or destroying
/// one needs the GIL.
struct Array {
  std::byte* data = nullptr;
  std::size_t nbytes = 0;
  DType dtype = dtypes::uint8;
  std::vector<std::int64_t> shape{};
  Device device{};
  bool readonly = false;
  std::string name{};
  std::shared_ptr<void> owner{};
  /// On a GPU, the object that lent the memory, which alone knows the stream that works on it.
  nb::object producer{};
  TorchStorage storage{};
  /// On a GPU, the stream whose work so far a transfer waits for.
  void* stream = nullptr;
  /// The owner, if that is the library's pool on a GPU.
  DeviceBlock* block = nullptr;
  /// For a stand-in: the caller's strided tensor, and the object that this array views.
  nb::object home{};
  /// Only while it is being borrowed.
  bool is_strided = false;
};

/// Python's `Region`. The library's region ends before the memory under it is let go.
struct RegionArray : Array {
  Region region{};
};

/// The layout of an incoming tensor, with no memory. One that has no dtype is bytes.
Array layout_of(const TensorInfo& info);
/// Gives the array fresh host memory from the library's pool.
void allocate(Array& array);
/// The same on a GPU. `stream` is the caller's.
void allocate(Array& array, Device gpu, void* stream);

/// Whether its dtype and shape take exactly its bytes.
bool fills(const Array& array);
inline Buffer buffer_of(const Array& array) noexcept {
  return {array.data, array.nbytes, array.device, array.stream};
}
std::vector<Buffer> buffers_of(const std::vector<Array>& arrays);
bool all_on_host(const std::vector<Array>& arrays);
/// Between arrays on the host, of equal lengths. It releases the GIL.
void copy_all(const std::vector<Array>& from, const std::vector<Array>& to);

nb::tuple shape_of(const Array& array);
/// Such as "float32[2, 3]".
std::string describe(const Array& array);

void bind_arrays(nb::module_& module);

}  // namespace tensorwire::python
