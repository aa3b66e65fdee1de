#pragma once

#include "core/session/closing.h"
#include "core/session/opening.h"
#include "core/session/receiver.h"
#include "core/session/remote_access.h"

namespace tensorwire::detail {

/// The parts of a session. It reads the peer's frames, and gives each to the part that it is for.
class Dispatcher {
 protected:
  using Patience = Receiver::Patience;

  Dispatcher(SessionHost& host, Resources& resources, const SessionSetup& setup)
      : connection(host, resources, setup), opening(connection, sender, exposures, writer, setup) {}

  /// Reads a bounded amount. Gives whether it did anything but use the input up.
  bool read_frames(Patience patience) {
    Input& input = connection.input;
    for (std::size_t spent = 0; spent < bytes_per_poll && !connection.fault;
         spent += bytes_per_frame + input.header().length) {
      if (input.left() == 0 && !(input.read_header() && begin_frame())) {
        return connection.link.starved();
      }
      const bool is_message = input.header().type == FrameType::message;
      if (!is_message) {
        continue_other_frame();
        if (!opening.expects_frames()) {
          return true;
        }
      } else if (!receiver.continue_message(patience)) {
        ++polls_held;
        return false;
      }
      if (input.left() != 0) {
        return connection.link.starved();
      }
      // Looking further would only delay a caller who now has what it wanted.
      if (is_message && patience != Patience::take_all && !receiver.hungry()) {
        break;
      }
    }
    return false;
  }

  Connection connection;
  Sender sender{connection};
  FrameWriter writer{connection, sender};
  Reads reads{connection};
  Exposures exposures{connection, reads};
  Receiver receiver{connection, reads, exposures};
  RemoteAccess remote{connection, sender};
  Closing closing{connection, sender, writer};
  Opening opening;
  /// For how many calls of `read_frames` a message has lain in the transport, with no call for it.
  std::uint32_t polls_held = 0;

 private:
  bool begin_frame() {
    if (connection.input.header().type == FrameType::message && connection.phase == Phase::open) {
      receiver.begin_message();
    } else {
      begin_other_frame();
    }
    return !connection.fault;
  }
  [[gnu::noinline]] void begin_other_frame();
  [[gnu::noinline]] void continue_other_frame();
  void on_control_frame(const FrameHeader& header, Bytes body);

  Transfer* bulk_target_ = nullptr;
  ByteBuffer body_;
};

}  // namespace tensorwire::detail
