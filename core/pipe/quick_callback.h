#pragma once

#include "core/base/queue.h"
#include "core/base/task.h"
#include "tensorwire/call.h"
#include "tensorwire/message.h"
#include "tensorwire/status.h"

namespace tensorwire::detail {

class PipeCore;
enum class OpKind : std::uint8_t;

/// The callback of a write or a read that succeeded at once, and so needed no operation.
struct QuickStatus final : Task {
  void run() noexcept override;
  void abandon() noexcept override { delete this; }

  PipeCore* pipe = nullptr;
  OpKind kind{};
  Callback<Status> callback;
};

/// The same for `read_descriptor`.
struct QuickDescriptor final : Task {
  void run() noexcept override;
  void abandon() noexcept override { delete this; }

  PipeCore* pipe = nullptr;
  Descriptor descriptor;
  Callback<Result<Descriptor>> callback;
};

template <typename Quick>
class QuickPool {
 public:
  QuickPool() = default;
  ~QuickPool() {
    while (Quick* quick = free_.pop()) {
      delete quick;
    }
  }
  QuickPool(const QuickPool&) = delete;
  QuickPool& operator=(const QuickPool&) = delete;

  /// Whether `take` will succeed.
  bool prepare() noexcept {
    if (free_.empty() && made_ < max_made) [[unlikely]] {
      if (auto* quick = new (std::nothrow) Quick) {
        free_.push(*quick);
        ++made_;
      }
    }
    return !free_.empty();
  }
  Quick& take() noexcept { return *free_.pop(); }
  void give_back(Quick& quick) noexcept { free_.push_front(quick); }

 private:
  /// They are never freed. A deeper burst takes the long way.
  static constexpr std::size_t max_made = 4096;

  Queue<Quick> free_;
  std::size_t made_ = 0;
};

}  // namespace tensorwire::detail
