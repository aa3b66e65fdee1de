#pragma once

#include <memory>
#include <utility>

#include "core/wire/incoming.h"
#include "tensorwire/executor.h"
#include "tensorwire/listener.h"
#include "tensorwire/message.h"
#include "tensorwire/pipe.h"
#include "tensorwire/region.h"
#include "tensorwire/selector.h"

namespace tensorwire::detail {

class ContextCore;
struct RegionMemory;

/// The parts of the public handles that users cannot reach.
struct Access {
  static Descriptor share(DescriptorData& message) noexcept {
    message.references.fetch_add(1, std::memory_order_relaxed);
    return Descriptor(&message);
  }
  /// The same, with no atomic addition, for a message that has no descriptor yet.
  static Descriptor share_first(DescriptorData& message) noexcept {
    message.references.store(2, std::memory_order_relaxed);
    return Descriptor(&message);
  }
  static Pipe pipe(std::shared_ptr<PipeHandle> handle) noexcept { return Pipe(std::move(handle)); }
  static PipeHandle* handle(const Pipe& pipe) noexcept { return pipe.handle_.get(); }
  static std::optional<Status> read_or_detach(const Pipe& pipe, std::span<const Buffer> buffers,
                                              Deadline until, Callback<Status> rest) {
    return pipe.read_or_detach(buffers, until, std::move(rest));
  }
  static bool try_write(const Pipe& pipe, const Message& message) noexcept {
    return pipe.try_write(message);
  }
  static Listener listener(std::shared_ptr<ListenerHandle> handle) noexcept {
    return Listener(std::move(handle));
  }
  static ListenerHandle* handle(const Listener& listener) noexcept {
    return listener.handle_.get();
  }
  static Selector selector(std::shared_ptr<SelectorHandle> handle) noexcept {
    return Selector(std::move(handle));
  }
  static Executor executor(std::shared_ptr<ExecutorHandle> handle) noexcept {
    return Executor(std::move(handle));
  }
  static Completion completion(Request& run) noexcept { return Completion(&run); }
  static Region region(std::shared_ptr<RegionData> data) noexcept {
    return Region(std::move(data));
  }
  static const RegionMemory& memory_of(const Region& region) noexcept;
  /// Whether that context made the region.
  static bool is_of(const Region& region, const ContextCore& context) noexcept;
};

}  // namespace tensorwire::detail
