#include "tensorwire/device_memory.h"

#include <bit>
#include <future>
#include <list>
#include <mutex>

#include "platform/background_worker.h"
#include "platform/error.h"
#include "platform/gpu.h"
#include "platform/memory_gauges.h"

namespace tensorwire::detail {
namespace {

constexpr std::size_t least_block = 512;
/// The least that the driver allocates. Smaller blocks are cut from one.
constexpr std::size_t slab_bytes = std::size_t{2} << 20;
/// A block that has lain unused for between one and two of these is freed.
constexpr Duration spare_life = std::chrono::seconds(30);

/// A power of two if it is small, and otherwise whole slabs, in eight steps for each doubling.
std::size_t device_block_size(std::size_t size) {
  const std::size_t step = std::max(std::bit_floor(size) / 8, slab_bytes);
  return size <= slab_bytes ? std::bit_ceil(std::max(size, least_block))
                            : (size + step - 1) / step * step;
}

struct Spare {
  std::shared_ptr<std::byte> memory;
  /// Where each stream that used it stood when it came back; no event if that could not be marked.
  std::vector<std::pair<void*, std::optional<gpu::Event>>> users{};
  bool is_stale = false;

  void forget_finished_users() {
    std::erase_if(users, [](const auto& user) {
      const Result<bool> reached = user.second ? user.second->reached() : Result(false);
      return reached && *reached;
    });
  }
};

class DevicePool {
 public:
  /// A device and a size.
  using Kind = std::pair<int, std::size_t>;

  static DevicePool& get() {
    // Never destroyed, since a block may outlive `main`.
    static auto* const pool = new DevicePool;
    return *pool;
  }

  /// One that nothing works on, or else one that only `stream` does. It may enlarge `kind`.
  std::optional<Spare> take(Kind& kind, void* stream) {
    const std::lock_guard lock(mutex_);
    Usage& usage = usages_[kind.first];
    std::optional<Spare> spare;
    // A large block may be up to twice as large as was asked for.
    const Kind largest(kind.first, kind.second > slab_bytes ? 2 * kind.second : kind.second);
    for (auto next = spares_.lower_bound(kind);
         !spare && next != spares_.end() && next->first <= largest; ++next) {
      spare = take_from(next->second, stream);
      kind = spare ? next->first : kind;
    }
    if (!spare) {
      trim(kind.first, std::max(usage.peak, usage.lent + kind.second));
    }
    publish();
    return spare;
  }

  void note_lent(Kind kind) {
    const std::lock_guard lock(mutex_);
    Usage& usage = usages_[kind.first];
    usage.lent += kind.second;
    usage.peak = std::max(usage.peak, usage.lent);
  }
  void note_returned(Kind kind) noexcept {
    const std::lock_guard lock(mutex_);
    usages_.find(kind.first)->second.lent -= kind.second;
  }

  void give(Kind kind, Spare spare) {
    const std::lock_guard lock(mutex_);
    spares_[kind].push_back(std::move(spare));
    sweep_later();
    publish();
  }

  /// Frees every spare, and waits a moment for that.
  void empty() {
    {
      const std::lock_guard lock(mutex_);
      spares_.clear();
      publish();
    }
    const auto freed = std::make_shared<std::promise<void>>();
    background::run([freed] { freed->set_value(); });
    freed->get_future().wait_for(std::chrono::seconds(1));
  }

 private:
  /// The oldest come first, and are the likeliest to be free.
  static constexpr std::size_t most_looks = 16;

  struct Usage {
    std::size_t lent = 0;
    std::size_t peak = 0;
  };

  static std::optional<Spare> take_from(std::list<Spare>& spares, void* stream) {
    auto best = spares.end();
    std::size_t looks_left = most_looks;
    for (auto spare = spares.begin(); spare != spares.end() && looks_left-- != 0; ++spare) {
      spare->forget_finished_users();
      if (spare->users.empty()) {
        best = spare;
        break;
      }
      if (best == spares.end() && spare->users.size() == 1 && spare->users[0].first == stream) {
        best = spare;
      }
    }
    if (best == spares.end()) {
      return std::nullopt;
    }
    Spare taken = std::move(*best);
    spares.erase(best);
    return taken;
  }

  /// Frees a device's spares, from the largest, until they have no more than that many bytes.
  void trim(int device, std::size_t most) {
    std::size_t kept = 0;
    for (auto& [kind, spares] : spares_) {
      const std::size_t size = kind.first == device && kind.second >= slab_bytes ? kind.second : 0;
      spares.remove_if([&](const Spare&) { return size != 0 && (kept += size) > most; });
    }
  }

  void publish() const noexcept {
    std::size_t idle = 0;
    for (const auto& [kind, spares] : spares_) {
      idle += kind.second * spares.size();
    }
    memory_gauges.device_pool_bytes = idle;
  }

  void sweep_later() {
    if (!std::exchange(will_sweep_, true)) {
      background::run([this] { sweep(); }, spare_life);
    }
  }

  void sweep() noexcept {
    const std::lock_guard lock(mutex_);
    will_sweep_ = false;
    for (auto& [kind, spares] : spares_) {
      spares.remove_if([](Spare& spare) { return std::exchange(spare.is_stale, true); });
      if (!spares.empty()) {
        sweep_later();
      }
    }
    publish();
  }

  std::mutex mutex_;
  /// By device.
  std::map<int, Usage> usages_;
  std::map<Kind, std::list<Spare>> spares_;
  bool will_sweep_ = false;
};

Result<Spare> make_block(DevicePool::Kind kind) {
  const auto [device, size] = kind;
  Result<std::shared_ptr<std::byte>> memory = gpu::allocate(device, size);
  if (memory.status().code() == Code::resource_exhausted) {
    DevicePool::get().empty();
    memory = gpu::allocate(device, size);
  }
  if (!memory) {
    return memory.status();
  }
  for (std::size_t offset = size; offset < slab_bytes; offset += size) {
    DevicePool::get().give(kind, {{*memory, memory->get() + offset}});
  }
  return Spare{*memory};
}

struct Loan : DeviceBlock {
  Loan(DevicePool::Kind of_kind, Spare taken)
      : DeviceBlock{taken.memory.get()}, kind(std::move(of_kind)), spare(std::move(taken)) {
    DevicePool::get().note_lent(kind);
  }
  Loan(const Loan&) = delete;
  Loan& operator=(const Loan&) = delete;

  ~Loan() {
    // In a forked child, there is no GPU to give it back to.
    if (!gpu::in_use()) {
      return;
    }
    DevicePool::get().note_returned(kind);
    try {
      for (void* stream : used_on) {
        std::erase_if(spare.users, [&](const auto& user) { return user.first == stream; });
        Result<gpu::Event> event = gpu::Event::record(kind.first, stream);
        spare.users.emplace_back(stream, event ? std::optional(std::move(*event)) : std::nullopt);
      }
      spare.is_stale = false;
      DevicePool::get().give(kind, std::move(spare));
    } catch (const std::bad_alloc&) {
      return;  // It is freed, which waits for its work.
    }
  }

  DevicePool::Kind kind;
  Spare spare;
};

}  // namespace

}  // namespace tensorwire::detail

namespace tensorwire {

Result<std::shared_ptr<DeviceBlock>> allocate_device_memory(int device, std::size_t size,
                                                            void* stream) try {
  using namespace detail;
  const gpu::Survey& survey = gpu::survey();
  if (static_cast<std::size_t>(device) >= survey.gpus.size()) {
    return error(Code::invalid_device, "there is no cuda:{}: {}", device,
                 survey.gpus.empty()
                     ? survey.obstacle
                     : fmt::format("the last GPU is cuda:{}", survey.gpus.size() - 1));
  }
  const Result<void*> idle = gpu::idle_stream(device);
  if (!idle) {
    return idle.status();
  }
  DevicePool::Kind kind(device, device_block_size(size));
  std::optional<Spare> taken = DevicePool::get().take(kind, stream);
  Result<Spare> spare = taken ? std::move(*taken) : make_block(kind);
  if (!spare) {
    return spare.status();
  }
  const auto loan = std::make_shared<Loan>(kind, std::move(*spare));
  loan->ready_after = loan->spare.users.empty() ? *idle : stream;
  return std::shared_ptr<DeviceBlock>(loan);
} catch (const std::bad_alloc&) {
  return detail::out_of_memory();
}

}  // namespace tensorwire
