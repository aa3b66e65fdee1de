#pragma once

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "platform/fd.h"
#include "tensorwire/status.h"
#include "tensorwire/tensor.h"

// All that the library asks of a GPU driver, with none of its types. Any thread may call these.
// Each uses the primary context of the device that it is given, and leaves the thread's own as it
// was. None waits for the device unless it says so. A build without CUDA's headers has no GPUs.

namespace tensorwire::detail::gpu {

using Uuid = std::array<std::uint8_t, 16>;
using IpcHandle = std::array<std::uint8_t, 64>;

struct Facts {
  Uuid uuid{};
  std::string name{};
  std::uint64_t memory_bytes = 0;
  /// A NIC can reach its memory, and what the NIC wrote can be made visible to it.
  bool gpudirect = false;
};

struct Survey {
  std::vector<Facts> gpus{};
  /// Why there are none, if so.
  std::string obstacle{};
};

/// Why the driver cannot be loaded; empty if it can. This does not initialise it.
std::string find_driver_obstacle();
/// The first call initialises the driver, which can take seconds.
const Survey& survey();

enum class Stage : std::uint8_t { untouched, none_found, in_use };
/// Whether `survey` has run, and found anything.
inline std::atomic<Stage> stage = Stage::untouched;
inline bool in_use() noexcept { return stage.load(std::memory_order_relaxed) == Stage::in_use; }

struct Allocation {
  /// Managed memory moves between processors, and belongs to none.
  bool managed = false;
};

/// Checks that a range lies wholly in memory of the device that is claimed for it. An error's text
/// follows the name of the thing, as in "tensor 3 is not ...".
Result<Allocation> check_range(const void* data, std::size_t size, Device claimed);

/// Each direction has a stream of its own on each device, which never waits for another.
enum class Direction : std::uint8_t { to_host, to_device, between_devices };

/// A point in a stream. Events are pooled.
class Event {
 public:
  /// In a stream of the user's, as this thread names it.
  static Result<Event> record(int device, void* stream);
  /// After the copies that have been made so far in this direction.
  static Result<Event> fence(int device, Direction direction);

  Event(Event&& other) noexcept
      : device_(other.device_), event_(std::exchange(other.event_, nullptr)) {}
  Event& operator=(Event other) noexcept {
    std::swap(device_, other.device_);
    std::swap(event_, other.event_);
    return *this;
  }
  ~Event();

  /// Whether the stream has come this far. After an error it never will, nor touch memory again.
  [[nodiscard]] Result<bool> reached() const;

 private:
  Event(int device, void* event) noexcept : device_(device), event_(event) {}

  int device_;
  void* event_;
};

/// Host memory must be pinned. `source_device` matters only between devices.
Status copy(int device, Direction direction, void* to, const void* from, std::size_t size,
            int source_device);

/// It is zeroed in the stream between devices, for which this may `wait`. The background worker
/// frees it.
Result<std::shared_ptr<std::byte>> allocate(int device, std::size_t size, bool wait);
/// Usable with every device. It is never freed, since that would wait for them.
Result<std::byte*> allocate_pinned(int device, std::size_t size);

struct Imported {
  std::byte* data = nullptr;
  std::size_t size = 0;
};

/// `allocation` is from `allocate`.
Result<IpcHandle> export_memory(int device, const std::byte* allocation);
Result<Imported> import_memory(int device, const IpcHandle& handle);
/// May wait for the device.
void close_import(int device, std::byte* data) noexcept;
/// Whether `device` can read `other`'s memory. This makes no context on either.
bool can_reach(int device, int other);

/// Some allocations, such as those of a pool, are closed to NICs.
bool is_rdma_capable(int device, const std::byte* data);
/// Readies a range for a NIC. Gives a dma-buf of the pages from `start`, where the driver has
/// those.
Fd prepare_for_rdma(int device, const std::byte* data, std::size_t size, std::uintptr_t& start);
/// Makes what a NIC has written visible to the device.
Status flush_rdma_writes(int device);

}  // namespace tensorwire::detail::gpu
