#include "link.h"

#include <c10/util/Logging.h>

#include "error_text.h"

namespace tensorwire_torch {

void Link::write(std::shared_ptr<PackedMessage> packed,
                 std::function<void(const std::string&)> on_failure) {
  const tensorwire::Message message{.metadata = {&packed->header, sizeof(Header)},
                                    .tensors = packed->tensors};
  pipe_.write(message, [workers = workers_, packed = std::move(packed),
                        on_failure = std::move(on_failure)](tensorwire::Status status) mutable {
    if (!status && status.code() != tensorwire::Code::discarded && on_failure) {
      on_failure(status.message());
    }
    // Freeing a storage may take the GIL, or be slow.
    if (!packed->parts.storages.empty()) {
      workers->post(Workers::chore, [packed = std::move(packed)] {});
    }
  });
}

void Link::read_next() {
  pipe_.read_descriptor([self = shared_from_this()](auto descriptor) {
    if (descriptor) {
      self->take(*descriptor);
    } else {
      self->end(descriptor.status());
    }
  });
}

void Link::take(const tensorwire::Descriptor& descriptor) {
  const std::optional<Header> header = header_of(descriptor);
  if (!header || !owner_->expects(*header)) {
    const std::string reason = c10::str(pipe_.peer_name(), " at ", pipe_.peer_address(),
                                        " sent a message that is not meant for this RPC worker");
    LOG(WARNING) << reason;
    pipe_.abort();
    end({tensorwire::Code::protocol_error, reason});
    return;
  }
  auto packed = std::make_shared<PackedMessage>();
  packed->header = *header;
  std::vector<tensorwire::Buffer> buffers;
  try {
    buffers = make_room(*packed, descriptor, group_->devices);
  } catch (const std::exception& error) {
    packed->fault = "no room could be made for the message: " + what(error);
  }

  const bool has_room = packed->fault.empty();
  auto deliver = [self = shared_from_this(), packed](tensorwire::Status status) mutable {
    if (!status && packed->fault.empty()) {
      packed->fault = status.message();
      // A read that was refused has not answered its descriptor. After any other, this does
      // nothing.
      static_cast<void>(self->pipe_.discard());
    }
    self->owner_->received(*self, std::move(packed));
    --self->reads_;
    self->report_end_if_due();
  };
  ++reads_;
  if (has_room) {
    pipe_.read(buffers, std::move(deliver));
  } else {
    pipe_.discard(std::move(deliver));
  }
  read_next();
}

void Link::end(tensorwire::Status reason) {
  end_reason_ = std::move(reason);
  report_end_if_due();
}

void Link::report_end_if_due() {
  if (end_reason_ && reads_ == 0) {
    owner_->ended(*this, *end_reason_);
  }
}

}  // namespace tensorwire_torch
