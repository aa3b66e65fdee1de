#include "cluster/group/links.h"

#include "cluster/base/errors.h"
#include "cluster/group/group_core.h"

namespace tensorwire::cluster {

std::shared_ptr<Links> Links::self() { return {group_.shared_from_this(), this}; }

void Links::dial(int rank) {
  const Key& token = group_.roster().token;
  links_[rank].pairing =
      Pairing::dial(group_.executor(),
                    {.address = group_.roster().members[rank].address,
                     .greeting = {.service = group_.id(),
                                  .proof = proof_of(token, true, group_.rank(), rank),
                                  .rank = group_.rank()},
                     .proof = proof_of(token, false, rank, group_.rank()),
                     .precedence = group_.rank() < rank},
                    [this, rank](const Result<Pipe>& pipe) {
                      const std::shared_ptr<Links> alive = self();
                      if (!pipe) {
                        note_cause(rank, pipe.status());
                      } else if (rank == group_.rank()) {
                        make_ready(rank, *pipe);
                      } else {
                        attach(rank, *pipe);
                      }
                    });
  links_[rank].state = State::dialling;
}

void Links::on_greeting(const Greeting& greeting, const Pipe& pipe) {
  const int rank = greeting.rank;
  const Key& token = group_.roster().token;
  const auto refuse = [&](std::string why) {
    Answer{.verdict = Answer::Verdict::refused, .detail = std::move(why)}.send(pipe);
  };
  if (rank < 0 || rank >= group_.size() ||
      !keys_match(greeting.proof, proof_of(token, true, rank, group_.rank()))) {
    return refuse("the dialler did not prove that it is a member");
  }
  Link& link = links_[rank];
  if (closed_ || link.state == State::ended) {
    return refuse(closed_ ? "it has closed the group" : "it has given the dialler up for lost");
  }
  const bool is_own = rank == group_.rank();
  if (link.inbound || (!is_own && link.pairing != nullptr && !link.pairing->yields())) {
    return Answer{.verdict = Answer::Verdict::later}.send(pipe);
  }
  Answer{.proof = proof_of(token, false, group_.rank(), rank)}.send(pipe);
  if (is_own) {
    ignore(group_.executor().adopt(link.inbound = pipe));
    listen(self(), rank);
  } else {
    attach(rank, pipe);
  }
}

void Links::attach(int rank, const Pipe& pipe) {
  links_[rank].inbound = pipe;
  ignore(group_.executor().adopt(pipe));
  listen(self(), rank);
  make_ready(rank, pipe);
}

void Links::make_ready(int rank, const Pipe& pipe) {
  Link& link = links_[rank];
  if (rank == group_.rank()) {
    ignore(group_.executor().adopt(pipe));
  }
  {
    const std::lock_guard lock(mutex_);
    link.pipe = pipe;
  }
  link.state = State::ready;
  link.pairing = nullptr;
  for (const std::string& message : std::exchange(link.unsent, {})) {
    pipe.write({.metadata = message}, nullptr);
  }
  group_.on_link_ready(rank);
}

Pipe Links::pipe_to(int rank) const {
  const std::lock_guard lock(mutex_);
  return rank >= 0 && rank < group_.size() ? links_[rank].pipe : Pipe();
}

void Links::notify(int rank, const Header& header, std::string_view rest) {
  std::string message(sizeof header, 0);
  message.resize(header.encode(reinterpret_cast<std::byte*>(message.data())));
  message += rest;
  if (Link& link = links_[rank]; reach(rank)) {
    link.pipe.write({.metadata = message}, nullptr);
  } else if (link.state == State::dialling) {
    link.unsent.push_back(std::move(message));
  }
}

void Links::listen(std::shared_ptr<Links> self, int rank) {
  links_[rank].inbound.read_descriptor(
      [self = std::move(self), rank](const Result<Descriptor>& descriptor) mutable {
        Links& links = *self;
        if (!descriptor) {
          return links.note_cause(rank, descriptor.status());
        }
        try {
          links.on_message(rank, *descriptor);
        } catch (const std::bad_alloc&) {
          links.links_[rank].inbound.abort();
          links.note_cause(rank, no_memory());
        }
        links.listen(std::move(self), rank);
      });
}

void Links::on_message(int rank, const Descriptor& descriptor) {
  const Bytes metadata = descriptor.metadata();
  Incoming message{
      .rank = rank, .link = rank, .tensors = descriptor.tensors(), .descriptor = &descriptor};
  const std::size_t header_size = message.header.decode(metadata);
  answered_ = false;
  if (header_size == 0) {
    breach(rank, "it sent a message with no header");
  } else if (links_[rank].cause.ok() && !closed_) {
    message.rest = {metadata.data() + header_size, metadata.size() - header_size};
    if (const std::int64_t origin = message.header.origin;
        rank == group_.rank() && origin >= 0 && origin < group_.size()) {
      message.rank = static_cast<int>(origin);
    }
    group_.on_message(message);
  }
  if (!answered_) {
    // A read is quicker, where it will do.
    message.tensors.empty() ? links_[rank].inbound.read({}, nullptr) : drop_if_unanswered(rank);
  }
}

/// A read that is refused leaves its message in line, where the next read would take it.
void Links::drop_if_unanswered(int rank) const { ignore(links_[rank].inbound.discard()); }

void Links::breach(int rank, std::string_view what) {
  links_[rank].inbound.abort();
  note_cause(rank, failure(Code::protocol_error, "it broke the protocol: {}", what));
}

void Links::note_cause(int rank, const Status& cause) {
  if (Link& link = links_[rank]; link.cause.ok()) {
    link.cause = cause;
    link.state = State::ended;
    link.unsent = {};
    link.pairing = nullptr;
    if (link.reads == 0) {
      end(rank);
    }
  }
}

/// A task learns whether the pipe ended only because this rank's context did.
void Links::end(int rank) {
  group_.executor().post([self = self(), rank](const Status& status) {
    Link& link = self->links_[rank];
    if (!status) {
      self->group_.close({Code::closed, "its context has been closed"});
    }
    if (link.ending.ok()) {
      link.ending = link.cause;
      self->group_.on_link_ended(rank, static_cast<bool>(link.pipe));
    }
  });
}

void Links::close(Deadline deadline, Callback<Status> done) {
  struct Closing {
    ~Closing() { done(std::move(first_failure)); }
    Callback<Status> done;
    Status first_failure;
  };
  const auto closing = std::make_shared<Closing>();
  closing->done = std::move(done);
  closed_ = true;
  for (Link& link : links_) {
    if (link.state == State::ready) {
      link.pipe.close(
          [closing](const Status& status) {
            // A rank that has gone needs nothing more.
            if (closing->first_failure.ok() && status.code() == Code::timed_out) {
              closing->first_failure = status;
            }
          },
          {deadline});
    }
    link.state = State::ended;
    link.pairing = nullptr;
  }
}

}  // namespace tensorwire::cluster
