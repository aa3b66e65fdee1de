#include "callee.h"

#include <c10/util/Logging.h>

#include "error_text.h"

namespace tensorwire_torch {
namespace {

void write_error(Link& link, const Header& header, const std::string& text, const Member& to) {
  link.write(pack(header, rpc::createExceptionResponse(text, header.id), {}, to), nullptr);
}

}  // namespace

std::vector<std::shared_ptr<Link>> Callee::close() {
  closed_ = true;
  listener_.close();
  const std::lock_guard lock(mutex_);
  return std::exchange(links_, {});
}

std::vector<std::shared_ptr<Link>> Callee::links() {
  const std::lock_guard lock(mutex_);
  return links_;
}

void Callee::accept_next() {
  listener_.accept([self = shared_from_this()](tensorwire::Result<tensorwire::Pipe> pipe) {
    const std::lock_guard lock(self->mutex_);
    if (self->closed_) {
      return;
    }
    if (!pipe) {
      LOG(ERROR) << self->group_->self().info.name_
                 << " takes no more RPC connections: " << pipe.status().message();
      return;
    }
    self->accept_next();
    self->links_.push_back(std::make_shared<Link>(*pipe, self, self->group_, self->workers_));
    self->links_.back()->start();
  });
}

bool Callee::expects(const Header& header) const {
  return (header.type & rpc::REQUEST_TYPE) != 0 && header.token == group_->self().token &&
         header.caller < group_->members.size();
}

void Callee::received(Link& link, std::shared_ptr<PackedMessage> packed) {
  const std::size_t count =
      control::includes(static_cast<rpc::MessageType>(packed->header.type)) ? 0 : 1;
  active_ += count;
  workers_->post(Workers::request, [self = shared_from_this(), link = link.shared_from_this(),
                                    packed = std::move(packed), count] {
    if (!self->closed_) {
      self->serve(link, *packed, count);
    }
  });
}

void Callee::ended(Link& link, const tensorwire::Status& /*reason*/) {
  const std::lock_guard lock(mutex_);
  std::erase_if(links_, [&](const std::shared_ptr<Link>& one) { return one.get() == &link; });
}

void Callee::serve(const std::shared_ptr<Link>& link, PackedMessage& packed, std::size_t count) {
  bool answered = false;
  const auto answer = [&](const FuturePtr& outcome) {
    answered = true;
    deferred_ += count;
    // A future's callback runs on streams that wait for its value.
    outcome->addCallback(
        [self = shared_from_this(), link, header = packed.header, count](rpc::JitFuture& ended) {
          self->deferred_ -= count;
          self->active_ -= count;
          self->reply(link, header, ended);
        });
  };
  try {
    const MessagePtr request = unpack(packed);
    if (!control::includes(request->type())) {
      workers_->check_may_block();
    }
    handler_(*request, std::move(packed.streams), answer);
  } catch (const std::exception& error) {
    active_ -= answered ? 0 : count;
    write_error(*link, packed.header,
                group_->self().info.name_ + " could not take a request: " + what(error),
                group_->members[packed.header.caller]);
  }
}

void Callee::reply(const std::shared_ptr<Link>& link, const Header& header,
                   rpc::JitFuture& outcome) {
  const Member& caller = group_->members[header.caller];
  if (closed_) {
    return;
  }
  if (outcome.hasError()) {
    write_error(*link, header, outcome.tryRetrieveErrorMessage(), caller);
    return;
  }
  const auto refuse = [group = group_, link, header](const std::string& reason) {
    write_error(*link, header, group->self().info.name_ + " could not send its reply: " + reason,
                group->members[header.caller]);
  };
  try {
    MessagePtr message = outcome.constValue().toCustomClass<rpc::Message>();
    link->write(pack(header, std::move(message), caller.reply_map, caller), refuse);
  } catch (const std::exception& error) {
    refuse(what(error));
  }
}

}  // namespace tensorwire_torch
