#include "channels/cma/cma.h"

#include <sys/uio.h>

#include <cerrno>

#include "channels/copy_channel.h"
#include "core/path/path_set.h"
#include "transport/shared/local_peer.h"

namespace tensorwire::detail {
namespace {

void* as_pointer(std::uint64_t address) {
  return reinterpret_cast<void*>(static_cast<std::uintptr_t>(address));
}

std::string explain(int number) {
  std::string text = "process_vm_readv failed: " + describe_errno(number);
  if (number == EPERM || number == ENOSYS) {
    text +=
        " (it needs the same user, kernel.yama.ptrace_scope=0, and a seccomp profile that "
        "allows it; in a container, add CAP_SYS_PTRACE)";
  }
  return text;
}

/// Each end keeps a random mark in its memory, and tells the other where and what it is. Every
/// read ends with the mark, so one from a process that has taken over the pid is never believed.
class Cma final : public CopyChannel {
 public:
  explicit Cma(PathHost& host) : CopyChannel(host), local_peer_(LocalPeer::of(host)) {}

  void start() override {
    const Result<Token> mark = make_token();
    if (!mark) {
      return host().refuse(mark.status().message());
    }
    if (local_peer_.peer_pid() == 0) {
      return host().refuse("the peers are in different PID namespaces");
    }
    mark_ = *mark;
    host().send(reinterpret_cast<std::uintptr_t>(&mark_), bytes_of(mark_));
  }

  void on_control(std::uint64_t address, Bytes body) override {
    if (std::exchange(tried_, true)) {
      return host().fault().breach("it began the cma trial twice");
    }
    peer_mark_address_ = address;
    peer_mark_ = ByteReader(body).get<Token>();
    if (const int number = read({})) {
      host().refuse(explain(number));
    } else {
      host().accept();
    }
  }

  [[nodiscard]] Fit fit(const Piece& source) const noexcept override {
    if (source.device.type != DeviceType::cpu) {
      return Fit::unable;
    }
    // Two cores copying through a ring beat one that must also pin each page.
    return source.region != nullptr || host().paths().transport() != PathId::shm ? Fit::fetched
                                                                                 : Fit::last_resort;
  }

  bool offer(Transfer& source, ByteBuffer& to) override {
    to.put(std::uint64_t{reinterpret_cast<std::uintptr_t>(source.data)});
    return true;
  }

  // Unless the user asks for it, the owner checks each get from memory that cannot be mapped.
  bool share(Transfer& source, ByteBuffer& to) override {
    return host().named() && offer(source, to);
  }

  [[nodiscard]] bool check(Bytes offer, std::uint64_t length) const noexcept override {
    ByteReader reader(offer);
    return reader.get<std::uint64_t>() <= ~length && reader.finished();
  }

 private:
  /// Gives `errno`, or 0.
  [[nodiscard]] int read(std::span<const Slice> slices) const {
    std::array<iovec, max_slices + 1> local;
    std::array<iovec, max_slices + 1> remote;
    std::size_t count = 0;
    std::size_t total = sizeof(Token);
    for (const Slice& slice : slices) {
      local[count] = {slice.to, slice.length};
      remote[count++] = {as_pointer(ByteReader(slice.offer).get<std::uint64_t>() + slice.offset),
                         slice.length};
      total += slice.length;
    }
    Token mark{};
    local[count] = {&mark, sizeof mark};
    remote[count++] = {as_pointer(peer_mark_address_), sizeof mark};
    const ssize_t copied =
        ::process_vm_readv(local_peer_.peer_pid(), local.data(), count, remote.data(), count, 0);
    if (copied < 0) {
      return errno;
    }
    if (static_cast<std::size_t>(copied) != total) {
      return EFAULT;
    }
    return mark == peer_mark_ ? 0 : ESRCH;
  }

  [[nodiscard]] NoticeBoard& board(bool connecting) const noexcept override {
    return local_peer_.board(connecting);
  }

  std::size_t copy(std::span<const Slice> slices, std::string& failure) override {
    int number = read(slices);
    // Some memory, such as a device's, cannot be read this way. That fails its own tensor alone.
    if (number == EFAULT && slices.size() > 1) {
      slices = slices.first(1);
      number = read(slices);
    }
    if (local_peer_.revoked() || number == ESRCH) {
      note_peer_ended();
      return 0;
    }
    if (number == 0) {
      return slices.size();
    }
    failure = explain(number);
    if (number != EFAULT && number != ENOMEM) {
      host().refuse(failure);
    }
    return 0;
  }

  LocalPeer& local_peer_;
  bool tried_ = false;
  Token mark_{};
  Token peer_mark_{};
  std::uint64_t peer_mark_address_ = 0;
};

}  // namespace

std::unique_ptr<PathInstance> make_cma_channel(PathHost& host) { return make_path<Cma>(host); }

}  // namespace tensorwire::detail
