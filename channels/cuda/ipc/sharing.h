#pragma once

#include <map>
#include <optional>

#include "channels/cuda/poll_timer.h"
#include "channels/export_cache.h"
#include "core/path/region_table.h"
#include "platform/gpu.h"

// Device memory that two processes share. An allocation must not be freed while it is imported, so
// the exporter keeps it until the importer says that it has closed it, or has let go of the pipe.

namespace tensorwire::detail {

/// A place in an exported allocation.
struct DevicePlace {
  /// Names one export.
  std::uint64_t label;
  std::uint64_t offset;
  gpu::IpcHandle handle;
};

/// The bodies of these two control frames are a label.
enum SharingStep : std::uint64_t { share_close = 8, share_closed };

/// Lasts until the channel has gone and its imports are closed. Then it tells the peer so, on a
/// copy of the same-host socket, and keeps this end's exports until the peer does the same or dies.
struct Parting {
  Parting() = default;
  ~Parting();
  Parting(const Parting&) = delete;
  Parting& operator=(const Parting&) = delete;

  Fd socket;
  /// Null if the peer can have none open.
  std::shared_ptr<void> exports;
};

class Exports {
 public:
  explicit Exports(PathHost& host) noexcept : host_(host) {}

  /// Empty if the region cannot be exported just now. Otherwise `release` must follow.
  std::optional<DevicePlace> offer(const RegionMemory& region, const std::byte* data);
  void release(const RegionMemory& region) { regions_.release(region.id); }
  void forget(const RegionMemory& region) { close(regions_.remove(region.id)); }
  void on_closed(std::uint64_t label) { closing_.erase(label); }

  struct Arena {
    std::shared_ptr<std::byte> memory;
    DevicePlace place;
  };
  /// The pipe's own memory on a device, made on first use.
  Result<const Arena*> arena(int device, std::size_t size);

  /// Whether the peer can have nothing open.
  [[nodiscard]] bool empty() const noexcept {
    return regions_.size() == 0 && closing_.empty() && arenas_.empty();
  }

 private:
  struct Export {
    std::shared_ptr<std::byte> memory;
    DevicePlace place;
  };

  bool make_room();
  void close(const std::optional<Export>& gone);

  PathHost& host_;
  ExportCache<Export> regions_;
  /// By label.
  std::map<std::uint64_t, std::shared_ptr<std::byte>> closing_;
  std::map<int, Arena> arenas_;
  std::uint64_t last_label_ = 0;
};

class Imports {
 public:
  /// It is closed, off the loop, when its last user has gone.
  struct Import {
    Import(int on, gpu::Imported imported, std::shared_ptr<void> until) noexcept
        : device(on), memory(imported), parting(std::move(until)) {}
    ~Import();
    Import(const Import&) = delete;
    Import& operator=(const Import&) = delete;

    const int device;
    const gpu::Imported memory;
    /// These two are dropped once it has closed.
    std::shared_ptr<void> parting;
    std::shared_ptr<void> notice;
  };

  Imports(PathHost& host, std::shared_ptr<Parting> parting) noexcept
      : host_(host), poll_timer_(host), parting_(std::move(parting)) {}

  /// In the context of `device`.
  Result<std::shared_ptr<Import>> open(const DevicePlace& place, int device);
  [[nodiscard]] bool has_opened_any() const noexcept { return has_opened_any_; }
  void on_close(std::uint64_t label);
  /// Tells the peer of those that have closed.
  void report();

 private:
  PathHost& host_;
  PollTimer poll_timer_;
  std::shared_ptr<Parting> parting_;
  /// By label and device.
  std::map<std::pair<std::uint64_t, int>, std::shared_ptr<Import>> open_;
  std::vector<std::pair<std::uint64_t, std::weak_ptr<void>>> closing_;
  bool has_opened_any_ = false;
};

}  // namespace tensorwire::detail
