#pragma once

#include <array>
#include <memory>

#include "core/path/rail_counters.h"
#include "transport/shared/rails/fabric.h"

namespace tensorwire::detail {

/// A protection domain. Each holds one queue pair, so a key serves only that connection's peer.
struct Domain {
  std::shared_ptr<Nic> nic;
  VerbsOwner<ibv_pd> domain;
};

/// A registration. When it has gone, its keys open nothing.
class MemoryKey {
 public:
  MemoryKey() noexcept = default;
  MemoryKey(std::shared_ptr<Domain> domain, ibv_mr* registration) noexcept
      : domain_(std::move(domain)), registration_(registration) {}
  MemoryKey(MemoryKey&&) noexcept = default;
  MemoryKey& operator=(MemoryKey other) noexcept {
    std::swap(domain_, other.domain_);
    std::swap(registration_, other.registration_);
    return *this;
  }

  /// Deregisters it now, and gives whether the device agreed.
  [[nodiscard]] bool end() noexcept {
    return registration_ == nullptr || verbs().dereg_mr(registration_.release()) == 0;
  }

  explicit operator bool() const noexcept { return registration_ != nullptr; }
  [[nodiscard]] std::uint32_t local() const noexcept { return registration_->lkey; }
  [[nodiscard]] std::uint32_t remote() const noexcept { return registration_->rkey; }

 private:
  std::shared_ptr<Domain> domain_;
  VerbsOwner<ibv_mr> registration_;
};

struct LocalRange {
  const std::byte* data = nullptr;
  std::uint32_t length = 0;
  std::uint32_t key = 0;
};

struct RemoteAddress {
  std::uint64_t address = 0;
  std::uint32_t key = 0;
};

/// A reliable connection with its own domain and completion queue. Work requests gather until
/// `ring_doorbell`. Once anything has failed, the rest does nothing.
class QueuePair {
 public:
  /// Receives that are posted, less at most one batch. They hold no memory.
  static constexpr std::uint32_t receive_depth = 128;
  static constexpr std::uint32_t receive_batch = 32;

  class Handler {
   public:
    virtual void on_immediate(std::uint32_t value) = 0;
    virtual void on_read(std::uint8_t tag) = 0;

   protected:
    ~Handler() = default;
  };

  explicit QueuePair(RailCounters& counters) noexcept : counters_(counters) {}

  /// Leaves it in the INIT state.
  void open(const Port& port, QueueObserver& observer);
  void modify(ibv_qp_attr& attributes, int mask);
  /// Moves it to the error state, in which it acknowledges nothing more.
  void silence() noexcept;
  /// Destroys the queue pair. On return, the device touches no memory on its behalf.
  void stop() noexcept { pair_.reset(); }

  [[nodiscard]] const std::string& failure() const noexcept { return failure_; }
  void fail(std::string why);
  [[nodiscard]] std::uint32_t number() const noexcept { return pair_->qp_num; }

  /// `resource_exhausted` means the limit on locked memory, and says what that is. Work requests
  /// name the memory by `alias`, unless that is 0.
  Result<MemoryKey> register_memory(const void* data, std::size_t size, int access,
                                    std::uint64_t alias = 0);

  /// By dma-buf, or else through nvidia-peermem. `resource_exhausted` means the GPU's BAR space.
  Result<MemoryKey> register_device_memory(int device, const std::byte* data, std::size_t size,
                                           int access, std::uint64_t alias);

  /// Whether `count` more requests fit. If not, a completion is on its way.
  [[nodiscard]] bool has_room(std::uint32_t count = 1) const noexcept {
    return posted_ - completed_ + count <= send_depth;
  }
  /// Each of these gives the request's number.
  std::uint64_t write(LocalRange from, RemoteAddress to, std::uint32_t immediate);
  std::uint64_t read(LocalRange to, RemoteAddress from, std::uint8_t tag);
  /// With no immediate, so the peer is not told.
  std::uint64_t store(LocalRange from, RemoteAddress to);
  /// Writes nothing, and completes when all before it have.
  std::uint64_t mark(RemoteAddress to);
  [[nodiscard]] bool has_completed(std::uint64_t request) const noexcept {
    return completed_ >= request;
  }
  void ring_doorbell();

  /// Handles one batch of completions, and gives whether there were any.
  bool poll(Handler& handler);
  /// Has the next completion raise an event. One that came before it does not.
  void arm();

 private:
  static constexpr std::uint32_t send_depth = 128;
  static constexpr std::size_t max_chain = 16;

  void create_pair(const Port& port, QueueObserver& observer);
  ibv_send_wr& add(ibv_wr_opcode opcode, LocalRange local, RemoteAddress remote, bool signalled);
  ibv_mr* register_pages(const void* data, std::size_t size, int access, std::uint64_t alias);
  void post_receives();
  void fail(const char* call, int number);

  RailCounters& counters_;
  std::shared_ptr<Domain> domain_;
  VerbsOwner<ibv_cq> queue_;
  VerbsOwner<ibv_qp> pair_;
  std::string failure_;
  std::uint32_t max_inline_ = 0;

  std::uint64_t posted_ = 0;
  std::uint64_t completed_ = 0;
  std::uint32_t unsignalled_ = 0;
  std::uint32_t receives_used_ = 0;
  std::size_t chained_ = 0;
  std::array<ibv_send_wr, max_chain> requests_{};
  std::array<ibv_sge, max_chain> ranges_{};
};

}  // namespace tensorwire::detail
