#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "packed_message.h"
#include "tensorwire/pipe.h"
#include "workers.h"

namespace tensorwire_torch {

/// A pipe that carries messages: requests from the end that connected, and replies to it.
///
/// It reads each at once, however busy its owner is. PyTorch gives a program no sign that a tensor
/// has left, so one that was kept waiting might be changed or freed after its call had timed out.
class Link : public std::enable_shared_from_this<Link> {
 public:
  /// These run as the context's callbacks, so they must not block or take the GIL.
  class Owner {
   public:
    virtual ~Owner() = default;
    /// Whether a message with this header belongs on the link. If not, the link ends.
    [[nodiscard]] virtual bool expects(const Header& header) const = 0;
    virtual void received(Link& link, std::shared_ptr<PackedMessage> packed) = 0;
    /// Comes once, after the last message.
    virtual void ended(Link& link, const tensorwire::Status& reason) = 0;
  };

  Link(tensorwire::Pipe pipe, std::shared_ptr<Owner> owner, std::shared_ptr<const Group> group,
       std::shared_ptr<Workers> workers)
      : pipe_(std::move(pipe)),
        owner_(std::move(owner)),
        group_(std::move(group)),
        workers_(std::move(workers)) {}

  void start() { read_next(); }
  /// `on_failure` runs as a callback, unless the message left or the receiver knows that it did
  /// not.
  void write(std::shared_ptr<PackedMessage> packed,
             std::function<void(const std::string&)> on_failure);

  [[nodiscard]] const tensorwire::Pipe& pipe() const noexcept { return pipe_; }

 private:
  void read_next();
  void take(const tensorwire::Descriptor& descriptor);
  void end(tensorwire::Status reason);
  void report_end_if_due();

  const tensorwire::Pipe pipe_;
  const std::shared_ptr<Owner> owner_;
  const std::shared_ptr<const Group> group_;
  const std::shared_ptr<Workers> workers_;

  // These belong to the callbacks.
  std::size_t reads_ = 0;
  std::optional<tensorwire::Status> end_reason_;
};

}  // namespace tensorwire_torch
