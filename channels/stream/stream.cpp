#include "channels/stream/stream.h"

#include <array>

#include "channels/source_table.h"
#include "core/base/queue.h"
#include "core/wire/token.h"
#include "transport/shared/ring_queue.h"

namespace tensorwire::detail {
namespace {

/// One run of frames, after which messages and other pipes get a turn.
constexpr std::size_t run_bytes = std::size_t{512} << 10;
constexpr std::size_t max_chunks_per_run = 64;
/// Pulls that a receiver may have unanswered. It bounds what a sender must remember.
constexpr std::size_t max_pulls = 1024;

/// The body of a control frame, whose argument is the source's handle. Pulls are answered in
/// order, so a chunk needs no name.
struct Pull {
  std::uint64_t offset;
  std::uint64_t length;
};

class Stream final : public Channel, public Revocable, public InBand {
 public:
  explicit Stream(PathHost& host) : Channel(host, {.withdraws_messages = true}) {}

  void start() override { host().accept(); }

  void stop() noexcept override {
    owed_.clear();
    for (Queue<Transfer>* queue : {&pulled_, &waiting_}) {
      while (Transfer* target = queue->pop()) {
        target->owner->fetched(*target, host().fault().status());
      }
    }
  }

  // The sender's side.

  [[nodiscard]] Fit fit(const Piece& source) const noexcept override {
    return source.device.type == DeviceType::cpu ? Fit::copied : Fit::unable;
  }

  bool offer(Transfer& source, ByteBuffer& to) override {
    sources_.offer(source, to);
    return true;
  }

  bool share(Transfer& source, ByteBuffer& to) override { return offer(source, to); }

  Withdrawal withdraw(Transfer& source, std::uint64_t /*notice*/) override {
    bool unsent = sources_.withdraw(source);
    for (std::size_t index = 0; index < owed_.size(); ++index) {
      if (Owed& owed = owed_[index]; owed.handle == source.handle) {
        unsent = unsent || owed.left != 0;
        if (std::exchange(owed.next, nullptr) != nullptr && index < staged_ &&
            !std::exchange(detached_, true)) {
          output_->detach();
        }
      }
    }
    return unsent ? Withdrawal::certain : Withdrawal::too_late;
  }

  void release(Transfer& source) override {
    retire_sent_chunks();
    if (sources_.is_being_pulled(source)) {
      host().fault().breach("it ended a message while still receiving it");
    }
    sources_.remove(source);
  }

  void on_control(std::uint64_t handle, Bytes body) override {
    ByteReader reader(body);
    const auto pull = reader.get<Pull>();
    if (!reader.finished() || !sources_.covers(handle, pull.offset, pull.length)) {
      host().fault().breach("it pulled bytes that were not offered");
    } else if (owed_.size() - staged_ >= max_pulls) {
      host().fault().breach("it has more than {} pulls unanswered", max_pulls);
    } else {
      owed_.push({handle, sources_.begin_pull(handle, pull.offset, pull.length), pull.length});
      has_output = true;
    }
  }

  bool produce(Output& output) override {
    output_ = &output;
    detached_ = false;
    std::size_t room = run_bytes;
    for (; staged_ < std::min(owed_.size(), headers_.size()) && room != 0; ++staged_) {
      Owed& owed = owed_[staged_];
      const bool withdrawn = owed.next == nullptr;
      owed.left = withdrawn ? 0 : owed.left;
      const std::size_t length = std::min(owed.left, room);
      headers_[staged_] = {.type = FrameType::bulk,
                           .path = PathId::stream,
                           .flags = withdrawn ? withdrawn_flag : no_flags,
                           .length = static_cast<std::uint32_t>(length)};
      output.add(&headers_[staged_], sizeof(FrameHeader));
      output.add(owed.next, length);
      owed.next += length;
      owed.left -= length;
      owed.end_in_run = output.left();
      room -= length;
    }
    run_size_ = output.left();
    return staged_ != 0;
  }

  void produced() override {
    retire_sent_chunks();
    staged_ = 0;
  }

  // The receiver's side.

  [[nodiscard]] bool check(Bytes offer, std::uint64_t /*length*/) const noexcept override {
    return SourceTable::is_offer(offer);
  }

  void fetch(std::span<Transfer> targets) noexcept override {
    waiting_.push_each(targets);
    host().fault().attempt([this] { pull(); });
  }

  Transfer* bulk_target(const FrameHeader& header) override {
    Transfer* target = pulled_.first();
    if (target == nullptr || header.length > target->length - target->moved) {
      return nullptr;
    }
    return (header.length == 0) == (header.flags == withdrawn_flag) ? target : nullptr;
  }

  void bulk_arrived(const FrameHeader& header) override {
    Transfer& target = *pulled_.first();
    target.moved += header.length;
    if (target.moved == target.length || header.length == 0) {
      pulled_.pop();
      --pulls_;
      target.owner->fetched(
          target, header.length != 0 ? Status() : Status(Code::revoked, token_was_revoked));
      pull();
    }
  }

 private:
  struct Owed {
    std::uint64_t handle = 0;
    const std::byte* next = nullptr;
    std::size_t left = 0;
    std::size_t end_in_run = 0;
  };

  /// The peer may answer the start of a run while its end is still leaving.
  void retire_sent_chunks() {
    for (; staged_ != 0 && owed_.front().left == 0 &&
           owed_.front().end_in_run <= run_size_ - output_->left();
         --staged_, owed_.pop()) {
      sources_.end_pull(owed_.front().handle);
    }
  }

  void pull() {
    for (; !waiting_.empty() && pulls_ < max_pulls; ++pulls_) {
      const Transfer& target = *waiting_.first();
      host().send(SourceTable::handle_in(target.offer),
                  bytes_of(Pull{target.offset, target.length}));
      pulled_.push(*waiting_.pop());
    }
  }

  SourceTable sources_;
  RingQueue<Owed> owed_;
  /// How many of `owed_` have a chunk in the run.
  std::size_t staged_ = 0;
  std::size_t run_size_ = 0;
  Output* output_ = nullptr;
  /// The run no longer refers to any source.
  bool detached_ = false;
  std::array<FrameHeader, max_chunks_per_run> headers_{};

  Queue<Transfer> waiting_;
  Queue<Transfer> pulled_;
  std::size_t pulls_ = 0;
};

}  // namespace

std::unique_ptr<PathInstance> make_stream_channel(PathHost& host) {
  return make_path<Stream>(host);
}

}  // namespace tensorwire::detail
