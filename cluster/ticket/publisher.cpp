#include "cluster/ticket/publisher.h"

namespace tensorwire::cluster {
namespace {

Key index_of(const Key& key) noexcept { return derive(key, "index"); }

}  // namespace

Result<std::string> Publisher::publish(const Message& message) {
  if (Status fault = check_message(message); !fault) {
    return fault;
  }
  const Result<Key> key = random_key();
  if (!key) {
    return key.status();
  }
  auto copy = std::make_shared<Published>();
  copy->metadata = message.metadata.text();
  copy->tensors.assign(message.tensors.begin(), message.tensors.end());
  for (const Tensor& tensor : message.tensors) {
    const Shape shape = tensor.shape.value_or(Shape());
    copy->names += tensor.name;
    copy->extents.insert(copy->extents.end(), shape.begin(), shape.end());
  }
  const char* name = copy->names.data();
  const std::int64_t* extent = copy->extents.data();
  for (Tensor& tensor : copy->tensors) {
    tensor.name = {std::exchange(name, name + tensor.name.size()), tensor.name.size()};
    if (tensor.shape) {
      tensor.shape =
          Shape(std::exchange(extent, extent + tensor.shape->size()), tensor.shape->size());
    }
  }
  std::string ticket = Ticket{*key, address_}.encode();
  const std::lock_guard lock(mutex_);
  if (!closed_.ok()) {
    return closed_;
  }
  published_.emplace(index_of(*key), std::move(copy));
  return ticket;
}

std::shared_ptr<Publisher::Published> Publisher::find(const Key& key) const {
  const Key index = index_of(key);
  const std::lock_guard lock(mutex_);
  const auto found = published_.find(index);
  return found != published_.end() ? found->second : nullptr;
}

void Publisher::withdraw(const Ticket& ticket, Completion completion) {
  if (ticket.address != address_) {
    return completion.finish(
        mistake("only its owner can withdraw a ticket, and that is the node at {}",
                escape(ticket.address)));
  }
  const std::shared_ptr<Published> published = find(ticket.key);
  if (published == nullptr) {
    return completion.finish({});
  }
  published->withdrawers.add(*this, std::move(completion), {});
  published->withdrawal.request_stop();
  forget_if_free(ticket.key, *published);
}

void Publisher::forget_if_free(const Key& key, Published& published) {
  if (published.writes == 0 && published.withdrawal.stop_requested()) {
    {
      const std::lock_guard lock(mutex_);
      published_.erase(index_of(key));
    }
    published.withdrawers.finish({});
  }
}

void Publisher::on_greeting(const Greeting& greeting, const Pipe& pipe) {
  Answer().send(pipe);
  listen(clients_.insert(clients_.end(), {pipe, greeting.proof}));
}

/// Each client has one call pending, and only that call's end removes it.
void Publisher::listen(ClientAt client) {
  client->pipe.read_into({}, [self = self(), client](const Result<Descriptor>& request) {
    request ? self->serve(client, FieldReader(request->metadata()).get<Key>())
            : self->dismiss(client, request.status());
  });
}

void Publisher::serve(ClientAt client, const Key& key) {
  const std::shared_ptr<Published> published = find(key);
  if (published == nullptr || published->withdrawal.stop_requested()) {
    return dismiss(client, withdrawn());
  }
  client->pipe.write(
      {published->metadata, published->tensors},
      [self = self(), client, key, published](const Status& status) {
        --published->writes;
        self->forget_if_free(key, *published);
        status
            ? self->listen(client)
            : self->dismiss(client, published->withdrawal.stop_requested() ? withdrawn() : status);
      },
      {.stop = published->withdrawal.get_token()});
  ++published->writes;
}

void Publisher::dismiss(ClientAt client, const Status& why) {
  const Client gone = std::move(*client);
  clients_.erase(client);
  const std::string_view text = std::string_view(why.message()).substr(0, max_reason_bytes);
  gone.pipe.write({.metadata = FieldWriter().put(gone.mark).put(why.code()).put_text(text).bytes()},
                  nullptr);
}

void Publisher::close(const Status& why) {
  std::vector<std::stop_source> withdrawals;
  {
    const std::lock_guard lock(mutex_);
    closed_ = failure(why.code(), "the node cannot be used: {}", why.message());
    for (const auto& [index, published] : published_) {
      withdrawals.push_back(published->withdrawal);
    }
  }
  for (std::stop_source& withdrawal : withdrawals) {
    withdrawal.request_stop();
  }
  for (const Client& client : clients_) {
    client.pipe.close(nullptr);
  }
}

}  // namespace tensorwire::cluster
