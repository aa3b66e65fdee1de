#include "link.h"

#include <c10/util/Logging.h>

#include "error_text.h"

namespace tensorwire_torch {

void Link::write(std::shared_ptr<Parcel> parcel,
                 std::function<void(const std::string&)> on_failure) {
  const tensorwire::Message message{.metadata = {&parcel->header, sizeof(Header)},
                                    .tensors = parcel->tensors};
  pipe_.write(message, [workers = workers_, parcel = std::move(parcel),
                        on_failure = std::move(on_failure)](tensorwire::Status status) mutable {
    if (!status && status.code() != tensorwire::Code::discarded && on_failure) {
      on_failure(status.message());
    }
    // Freeing a storage may take the GIL, or be slow.
    if (!parcel->parts.storages.empty()) {
      workers->post(Workers::chore, [parcel = std::move(parcel)] {});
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
  auto parcel = std::make_shared<Parcel>();
  parcel->header = *header;
  std::vector<tensorwire::Buffer> buffers;
  try {
    buffers = make_room(*parcel, descriptor, group_->devices);
  } catch (const std::exception& error) {
    parcel->fault = "no room could be made for the message: " + what(error);
  }

  const bool has_room = parcel->fault.empty();
  auto deliver = [self = shared_from_this(), parcel](tensorwire::Status status) mutable {
    if (!status && parcel->fault.empty()) {
      parcel->fault = status.message();
      // A read that was refused has not answered its descriptor. After any other, this does
      // nothing.
      static_cast<void>(self->pipe_.discard());
    }
    self->owner_->received(*self, std::move(parcel));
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
