#include "cluster/node/pairing.h"

#include "cluster/base/errors.h"

namespace tensorwire::cluster {
namespace {

/// A peer that makes its service late dials by itself if it needs to, so tries may be this rare.
constexpr std::chrono::milliseconds longest_redial_pause(2000);

}  // namespace

std::shared_ptr<Pairing> Pairing::dial(const Executor& executor, Terms terms, Done done) {
  auto pairing = std::make_shared<Pairing>(executor, std::move(terms), std::move(done));
  pairing->connect();
  return pairing;
}

void Pairing::connect() {
  pipe_ = executor_.connect(terms_.address);
  pipe_.write({.metadata = terms_.greeting.encode()}, nullptr);
  pipe_.read_into({}, [owner = weak_from_this()](const Result<Descriptor>& message) {
    if (const std::shared_ptr<Pairing> self = owner.lock()) {
      self->on_answer(message);
    }
  });
}

void Pairing::on_answer(const Result<Descriptor>& message) {
  if (!message && message.status().code() != Code::invalid_argument) {
    return finish(message.status());
  }
  const std::optional<Answer> answer = message ? Answer::decode(*message) : std::nullopt;
  const std::string address = escape(terms_.address);
  if (!answer) {
    finish(!pipe_.status() ? pipe_.status()
                           : failure(Code::protocol_error, "{} is not a node's address", address));
  } else if (answer->verdict == Answer::Verdict::refused) {
    finish(
        failure(Code::unreachable, "the node at {} refused: {}", address, escape(answer->detail)));
  } else if (answer->verdict == Answer::Verdict::later && Clock::now() >= terms_.give_up_at) {
    finish(failure(Code::unreachable, "the node at {} is not ready: {}", address,
                   escape(answer->detail)));
  } else if (answer->verdict == Answer::Verdict::later) {
    put_off_ = true;
    pipe_ = {};
    executor_.post(
        [owner = weak_from_this()](const Status& status) {
          if (const std::shared_ptr<Pairing> self = owner.lock()) {
            status ? self->connect() : self->finish(status);
          }
        },
        {std::exchange(pause_, std::min(2 * pause_, longest_redial_pause))});
  } else if (!keys_match(answer->proof, terms_.proof)) {
    finish(failure(Code::unauthenticated, "the node at {} is not the one that was meant", address));
  } else {
    finish(std::exchange(pipe_, {}));
  }
}

void Pairing::finish(Result<Pipe> outcome) { std::exchange(done_, nullptr)(std::move(outcome)); }

}  // namespace tensorwire::cluster
