#include "channels/lanes/lane_pump.h"

namespace tensorwire::detail {
namespace {

/// Each way, after which the other lanes and pipes get a turn.
constexpr std::size_t bytes_per_step = std::size_t{512} << 10;
/// For each system call, of what is sent or received only to keep count.
constexpr std::size_t filler_bytes = std::size_t{16} << 10;
/// The loop is woken for half a lane's window, so that it can sleep meanwhile; or after this long.
constexpr std::size_t most_untold_bytes = std::size_t{2} << 20;
constexpr Duration longest_untold = std::chrono::milliseconds(20);

}  // namespace

iovec LanePump::Stripe::part(std::size_t room, Bytes filler) const noexcept {
  const Bytes rest = next != nullptr ? Bytes(next, left) : filler;
  return {const_cast<std::byte*>(rest.data()), std::min({left, room, rest.size()})};
}

bool LanePump::Stripe::advance(std::size_t count) noexcept {
  next += next != nullptr ? count : 0;
  return (left -= count) == 0;
}

bool LanePump::hand_to(Workers& workers, std::shared_ptr<const Bell> bell) {
  const std::lock_guard lock(mutex_);
  if (workers.add(shared_from_this(), socket.fd)) {
    workers_ = &workers;
    bell_ = std::move(bell);
    arm();
  }
  return workers_ != nullptr;
}

void LanePump::run() noexcept {
  std::unique_lock lock(mutex_);
  if (std::exchange(is_running_, true)) {
    return;
  }
  lock.unlock();
  const bool more = step();
  lock.lock();
  may_hold_input_ = more && socket.tls != nullptr;
  is_running_ = false;
  armed_ = {};
  arm();
  const TimePoint now = Clock::now();
  if (has_news_ || untold_bytes_ >= most_untold_bytes ||
      (untold_bytes_ != 0 && now - told_at_ >= longest_untold)) {
    has_news_ = false;
    untold_bytes_ = 0;
    told_at_ = now;
    lock.unlock();
    bell_->ring();
  }
}

Events LanePump::wanted_now() noexcept {
  if (is_closed_ || failure_) {
    return {};
  }
  return {.read = received_ != in_.size(),
          .write = socket.has_unsent() ||
                   (sent_ != out_.size() && (out_[sent_].next != nullptr || allows_zeros_))};
}

void LanePump::arm() noexcept {
  Events events = wanted_now();
  // No event tells of what TLS has read ahead, but there is nearly always room to write.
  events.write = events.write || (events.read && may_hold_input_);
  if (workers_ != nullptr && !is_running_ && events != Events{} &&
      std::exchange(armed_, events) != events) {
    workers_->arm(*this, socket.fd, (events.read ? EPOLLIN : 0U) | (events.write ? EPOLLOUT : 0U));
  }
}

Events LanePump::wanted() noexcept {
  const std::lock_guard lock(mutex_);
  return wanted_now();
}

std::optional<int> LanePump::failure() noexcept {
  const std::lock_guard lock(mutex_);
  return failure_;
}

void LanePump::close() noexcept {
  const std::lock_guard no_step(stepping_);
  const std::lock_guard lock(mutex_);
  if (!std::exchange(is_closed_, true) && workers_ != nullptr) {
    workers_->remove(*this, socket.fd);
  }
  socket.tls = nullptr;
  socket.fd = Fd();
}

bool LanePump::step() noexcept {
  const std::lock_guard stepping(stepping_);
  const bool more = send();
  return receive() || more;
}

std::size_t LanePump::count_of(ssize_t outcome, int number) noexcept {
  if (outcome == 0 || (outcome < 0 && number != EAGAIN && number != EINTR)) {
    failure_ = outcome == 0 ? 0 : number;
    has_news_ = true;
  }
  return static_cast<std::size_t>(std::max<ssize_t>(outcome, 0));
}

bool LanePump::send() noexcept {
  static constexpr std::array<std::byte, filler_bytes> zeros{};
  std::unique_lock lock(mutex_);
  for (std::size_t room = bytes_per_step; wanted_now().write;) {
    if (room == 0) {
      return true;
    }
    const bool flushes = socket.has_unsent();
    const iovec part = flushes ? iovec{} : out_[sent_].part(room, zeros);
    lock.unlock();
    const ssize_t outcome = flushes ? socket.tls->flush() : socket.send({&part, 1});
    const int number = errno;
    lock.lock();
    const std::size_t count = count_of(outcome, number);
    if (!flushes) {
      sent_ += out_[sent_].advance(count) ? 1 : 0;
      room -= count;
    }
    if (count == 0 || count < part.iov_len || socket.has_unsent()) {
      break;
    }
  }
  return false;
}

bool LanePump::receive() noexcept {
  std::unique_lock lock(mutex_);
  for (std::size_t room = bytes_per_step; wanted_now().read;) {
    if (room == 0) {
      return true;
    }
    std::array<std::byte, filler_bytes> bin;
    const iovec part = in_[received_].part(room, bin);
    lock.unlock();
    const ssize_t outcome = socket.receive({&part, 1});
    const int number = errno;
    lock.lock();
    const std::size_t count = count_of(outcome, number);
    untold_bytes_ += count;
    room -= count;
    if (Stripe& stripe = in_[received_]; stripe.advance(count)) {
      // It may be the last that its fetch waits for.
      has_news_ = ++received_ == in_.size() || in_[received_].target != stripe.target || has_news_;
    }
    if (count < part.iov_len) {
      break;
    }
  }
  return false;
}

void LanePump::owe(std::uint64_t handle, const std::byte* from, std::size_t length) {
  const std::lock_guard lock(mutex_);
  out_.push({const_cast<std::byte*>(from), length, handle});
  arm();
}

bool LanePump::withdraw(std::uint64_t handle, bool allows_zeros) noexcept {
  const std::lock_guard no_step(stepping_);
  const std::lock_guard lock(mutex_);
  allows_zeros_ = allows_zeros;
  bool unsent = false;
  for (std::size_t index = sent_; index < out_.size(); ++index) {
    if (out_[index].handle == handle) {
      out_[index].next = nullptr;
      unsent = true;
    }
  }
  return unsent;
}

void LanePump::allow_zeros(bool allowed) noexcept {
  const std::lock_guard lock(mutex_);
  allows_zeros_ = allowed;
  arm();
}

std::optional<std::uint64_t> LanePump::take_sent(bool surely) noexcept {
  const auto no_step = surely ? std::unique_lock(stepping_) : std::unique_lock<std::mutex>();
  const std::lock_guard lock(mutex_);
  if (out_.empty() || (sent_ == 0 && !is_closed_)) {
    return std::nullopt;
  }
  const std::uint64_t handle = out_.front().handle;
  out_.pop();
  sent_ -= sent_ != 0 ? 1 : 0;
  return handle;
}

std::size_t LanePump::owed() noexcept {
  const std::lock_guard lock(mutex_);
  return out_.size();
}

void LanePump::make_room() {
  const std::lock_guard lock(mutex_);
  in_.make_room();
}

void LanePump::expect(const FetchRange& stripe) {
  const std::lock_guard lock(mutex_);
  in_.push({.next = stripe.data(),
            .left = stripe.length(),
            .range = stripe,
            .target = &stripe.target()});
  expected_bytes_ += stripe.length();
  arm();
}

void LanePump::drop_abandoned() noexcept {
  const std::lock_guard no_step(stepping_);
  const std::lock_guard lock(mutex_);
  for (std::size_t index = received_; index < in_.size(); ++index) {
    in_[index].next = in_[index].range.target().abandoned() ? nullptr : in_[index].next;
  }
}

std::optional<FetchRange> LanePump::take_received() noexcept {
  const std::lock_guard lock(mutex_);
  const std::size_t landed =
      in_.empty() ? 0 : in_.front().range.length() - (is_closed_ ? 0 : in_.front().left);
  if (landed == 0) {
    return std::nullopt;
  }
  const FetchRange part = in_.front().range.take(landed);
  expected_bytes_ -= landed;
  if (in_.front().range.length() == 0) {
    in_.pop();
    received_ -= received_ != 0 ? 1 : 0;
  }
  return part;
}

}  // namespace tensorwire::detail
