#pragma once

#include <map>
#include <memory>
#include <mutex>

#include "core/path/path.h"
#include "platform/token.h"

namespace tensorwire::detail {

/// The trial of a channel within one process. Each end files a `Shared` under a random key and
/// tells the other, which finds it only if it is in the same process.
template <typename Shared>
class ProcessTrial {
 public:
  ProcessTrial() = default;
  ~ProcessTrial() {
    if (key_ != Token{}) {
      take(key_);
    }
  }
  ProcessTrial(const ProcessTrial&) = delete;
  ProcessTrial& operator=(const ProcessTrial&) = delete;

  [[nodiscard]] Shared& own() const noexcept { return *own_; }
  /// Once the trial has succeeded.
  [[nodiscard]] Shared& peer() const noexcept { return *peer_; }

  void start(PathHost& host) {
    const Result<Token> key = make_token();
    if (!key) {
      return host.refuse(key.status().message());
    }
    {
      const std::lock_guard lock(registry().mutex);
      registry().entries.emplace(*key, own_);
    }
    key_ = *key;
    host.send(0, bytes_of(key_));
  }

  void on_control(PathHost& host, Bytes body) {
    const auto key = ByteReader(body).get<Token>();
    if (peer_ != nullptr || key == key_) {
      return host.fault().breach("it repeated a key");
    }
    peer_ = take(key);
    if (peer_ != nullptr) {
      host.accept();
    } else {
      host.refuse("the peer is another process");
    }
  }

 private:
  struct Registry {
    std::mutex mutex;
    std::map<Token, std::shared_ptr<Shared>> entries;
  };

  static Registry& registry() {
    // Never destroyed, since a loop's thread may outlive `main`.
    static auto* const all = new Registry;
    return *all;
  }
  static std::shared_ptr<Shared> take(const Token& key) {
    const std::lock_guard lock(registry().mutex);
    auto entry = registry().entries.extract(key);
    return entry ? std::move(entry.mapped()) : nullptr;
  }

  Token key_{};
  const std::shared_ptr<Shared> own_ = std::make_shared<Shared>();
  std::shared_ptr<Shared> peer_;
};

}  // namespace tensorwire::detail
