#include "cluster/ticket/fetcher.h"

#include <algorithm>

namespace tensorwire::cluster {
namespace {

/// Each holds its rings, at both ends.
constexpr std::size_t max_idle_links = 32;

}  // namespace

OwnerLink Fetcher::take(const std::string& address) {
  std::erase_if(idle_, [](const OwnerLink& link) { return !link.pipe.status(); });
  const auto found = std::find_if(idle_.rbegin(), idle_.rend(),
                                  [&](const OwnerLink& link) { return link.address == address; });
  if (found == idle_.rend()) {
    return {address};
  }
  OwnerLink link = std::move(*found);
  idle_.erase(std::next(found).base());
  return link;
}

void Fetcher::give_back(OwnerLink link) {
  if (closed_.ok()) {
    idle_.push_back(std::move(link));
  }
  if (idle_.size() > max_idle_links) {
    idle_.pop_front();
  }
}

void Fetcher::close(const Status& why) {
  closed_ = failure(why.code(), "the node cannot be used: {}", why.message());
  idle_.clear();
}

void Fetching::begin(const CallOptions& options, Callback<Status> done) {
  if (!ticket_ || !fetcher_->closed().ok()) {
    return done(Status(ticket_ ? fetcher_->closed() : ticket_.status()));
  }
  options_ = options;
  begun_ = std::move(done);
  link_ = fetcher_->take(ticket_->address);
  is_reused_ = static_cast<bool>(link_.pipe);
  is_reused_ ? ask() : dial();
}

void Fetching::dial() {
  const Result<Key> mark = random_key();
  if (!mark) {
    return fail(mark.status());
  }
  link_ = {ticket_->address, executor().connect(ticket_->address), *mark};
  link_.pipe.write({.metadata = Greeting{.service = Ticket::service(), .proof = *mark}.encode()},
                   nullptr);
  link_.pipe.read_into(
      {},
      [self = shared_from_this()](const Result<Descriptor>& message) {
        const std::optional<Answer> answer = message ? Answer::decode(*message) : std::nullopt;
        answer && answer->verdict == Answer::Verdict::welcome
            ? self->ask()
            : self->fail(message ? Status(Code::unreachable, "what listens there has no tickets")
                                 : message.status());
      },
      options_);
}

void Fetching::ask() {
  link_.pipe.write({.metadata = ticket_->key}, nullptr);
  link_.pipe.read_descriptor(
      [self = shared_from_this()](const Result<Descriptor>& reply) { self->on_reply(reply); },
      options_);
}

void Fetching::on_reply(const Result<Descriptor>& reply) {
  if (!reply) {
    return fail(reply.status());
  }
  FieldReader fields(reply->metadata());
  if (fields.get<Key>() != link_.mark) {
    descriptor_ = *reply;
    return std::exchange(begun_, nullptr)(Status());
  }
  const auto code = fields.get<Code>();
  fail({code == Code::ok || code > Code::revoked ? Code::protocol_error : code,
        escape(fields.get_text(max_reason_bytes))});
}

/// What ends a link that was used before may be left from then, so a new one is asked too.
void Fetching::fail(const Status& cause) {
  link_.pipe.abort();
  const bool expired = cause.code() == Code::timed_out || options_.stop.stop_requested();
  if (std::exchange(is_reused_, false) && !expired) {
    return dial();
  }
  std::exchange(begun_, nullptr)(explain(cause));
}

Status Fetching::explain(const Status& cause) const {
  return failure(cause.code(), "a fetch from the node at {} failed: {}", escape(ticket_->address),
                 cause.message());
}

void Fetching::read(std::span<const Buffer> buffers, const CallOptions& options,
                    Callback<Status> done) {
  if (!link_.pipe) {
    return done(mistake("this fetch has been read, or is being read"));
  }
  const Pipe pipe = std::exchange(link_.pipe, {});
  pipe.read(
      buffers,
      [self = shared_from_this(), pipe, stop = options.stop,
       done = std::move(done)](const Status& status) mutable {
        self->link_.pipe = pipe;
        const Code code = status.code();
        if (code == Code::invalid_argument || code == Code::invalid_device) {
          return done(Status(status));
        }
        OwnerLink link = std::exchange(self->link_, {});
        status ? self->fetcher_->give_back(std::move(link)) : pipe.abort();
        const bool is_owners_doing =
            code == Code::cancelled && !stop.stop_requested() && self->fetcher_->closed().ok();
        done(status ? Status() : self->explain(is_owners_doing ? withdrawn() : status));
      },
      options);
}

}  // namespace tensorwire::cluster
