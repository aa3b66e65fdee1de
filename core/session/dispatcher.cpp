#include "core/session/dispatcher.h"

namespace tensorwire::detail {

void Dispatcher::begin_other_frame() {
  Fault& fault = connection.fault;
  const FrameHeader& header = connection.input.header();
  const FrameType type = header.type;
  const bool proves = type == FrameType::proof || type == FrameType::fail;
  const bool negotiates = proves || type == FrameType::control || type == FrameType::verdict ||
                          type == FrameType::beat || type == FrameType::name;
  body_.truncate(0);
  if (connection.phase == Phase::proving && !proves) {
    fault.raise(Code::unauthenticated, "the peer went on without proving that it has the secret");
  } else if (connection.phase != Phase::open && !negotiates) {
    fault.breach("it sent a frame of type {} during the handshake", static_cast<int>(type));
  } else if (type == FrameType::bulk) {
    InBand* channel = header.path == PathId::stream ? connection.paths.in_band() : nullptr;
    bulk_target_ = channel != nullptr ? channel->bulk_target(header) : nullptr;
    if (bulk_target_ == nullptr) {
      fault.breach("it sent {} bytes that nobody asked for", header.length);
    }
  } else if (header.length > max_control_bytes) {
    fault.breach("a frame of type {} claims {} bytes", static_cast<int>(type), header.length);
  }
}

void Dispatcher::continue_other_frame() {
  Input& input = connection.input;
  const FrameHeader& header = input.header();
  if (header.type != FrameType::bulk) {
    if (input.gather(body_, header.length)) {
      on_control_frame(header, body_.view());
    }
    return;
  }
  if (Transfer& target = *bulk_target_; target.abandoned()) {
    input.drop_body();
  } else {
    input.read(target.data + target.moved + (header.length - input.left()), input.left(),
               target.passes_cache());
  }
  if (input.left() == 0) {
    connection.paths.in_band()->bulk_arrived(header);
  }
}

void Dispatcher::on_control_frame(const FrameHeader& header, Bytes body) {
  Fault& fault = connection.fault;
  if (connection.phase == Phase::proving) {
    return opening.on_proof(header, body);
  }
  if (!connection.is_read_by_peer()) {
    return;
  }
  switch (header.type) {
    case FrameType::beat:
      return connection.link.on_beat(header);
    case FrameType::name:
      return opening.on_name(body);
    case FrameType::move:
      return connection.link.move_input(header.path);
    case FrameType::done:
      return sender.on_done(header, body);
    case FrameType::credit:
      return sender.on_credit(header.argument);
    case FrameType::reroute:
      return sender.on_reroute(header, body);
    case FrameType::route:
      return reads.on_route(header, body);
    case FrameType::withdraw:
      return receiver.on_withdraw(header.argument);
    case FrameType::exposed:
      return remote.on_exposed(header, body);
    case FrameType::revoked:
      return remote.on_revoked(header.argument);
    case FrameType::released:
      return exposures.on_released(header.argument);
    case FrameType::sync:
      return connection.output.control({.type = FrameType::synced});
    case FrameType::synced:
      if (++connection.syncs_answered > connection.syncs_sent) {
        fault.breach("it answered a question that nobody asked");
      }
      return;
    case FrameType::progress:
      if (!connection.has(feature::progress) || header.flags > progress_of_stores ||
          (header.flags != progress_of_message &&
           connection.paths.channel(header.path) == nullptr)) {
        return fault.breach("it sent a malformed report of progress");
      }
      return header.flags == progress_of_message ? sender.on_progress(header, body)
                                                 : connection.progress.on_report(header);
    case FrameType::close:
      if (connection.has(feature::receipts)) {
        connection.link.socket().send_receipt();
      }
      return fault.raise(Code::closed, "the peer closed it");
    case FrameType::fail:
      closing.on_fail(header.argument);
      return fault.raise(Code::peer_lost, "it ended at the peer: " + reason_text(body));
    case FrameType::control:
      connection.paths.on_control(header, body);
      return opening.negotiate();
    case FrameType::verdict:
      connection.paths.on_verdict(header, body);
      return opening.negotiate();
    default:
      return fault.breach("it sent a frame of unknown type {}", static_cast<int>(header.type));
  }
}

}  // namespace tensorwire::detail
