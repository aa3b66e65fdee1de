#pragma once

#include <algorithm>
#include <string>
#include <vector>

#include "tensorwire/status.h"

namespace tensorwire::detail {

/// What each address of a `connect` did when it was last tried, and what that comes to.
class DialFailures {
 public:
  explicit DialFailures(std::size_t targets) noexcept : targets_(targets) {}

  /// `address` is empty for the lookup of the target's name. The status names which it was.
  void note(std::size_t target, const std::string& address, const Status& status) {
    note_if_new(target, address, status);
    find(target, address)->status = status;
  }
  void note_if_new(std::size_t target, const std::string& address, const Status& status) {
    if (find(target, address) == failures_.end()) {
      failures_.push_back({target, address, status});
    }
  }
  void forget(std::size_t target, const std::string& address) noexcept {
    if (const auto found = find(target, address); found != failures_.end()) {
      failures_.erase(found);
    }
  }
  [[nodiscard]] bool empty() const noexcept { return failures_.empty(); }

  /// Whether what answers there is not the peer, so that trying again is of no use. Another kind of
  /// server speaks only for its own address of a name, unless the name is this host's.
  [[nodiscard]] bool rules_out(std::size_t target) const noexcept {
    bool some_foreign = false;
    bool all_foreign = true;
    for (const Failure& failure : failures_) {
      const Code code = failure.status.code();
      const bool foreign = code == Code::protocol_error;
      if (failure.target != target) {
        continue;
      }
      if (code == Code::incompatible_version || code == Code::unauthenticated ||
          (foreign &&
           (failure.address.starts_with("127.0.0.1:") || failure.address.starts_with("[::1]:")))) {
        return true;
      }
      some_foreign = some_foreign || foreign;
      all_foreign = all_foreign && foreign;
    }
    return some_foreign && all_foreign;
  }
  [[nodiscard]] bool rules_out_all() const noexcept {
    for (std::size_t target = 0; target < targets_; ++target) {
      if (!rules_out(target)) {
        return false;
      }
    }
    return true;
  }

  /// The code that most calls for the user's action, or `otherwise`.
  [[nodiscard]] Code code(Code otherwise) const noexcept {
    for (const Code telling :
         {Code::unauthenticated, Code::incompatible_version, Code::resource_exhausted}) {
      if (has(telling)) {
        return telling;
      }
    }
    return rules_out_all() ? Code::protocol_error : otherwise;
  }
  [[nodiscard]] bool has(Code code) const noexcept {
    return std::any_of(failures_.begin(), failures_.end(),
                       [&](const Failure& failure) { return failure.status.code() == code; });
  }
  [[nodiscard]] std::string text() const {
    std::string text;
    for (const Failure& failure : failures_) {
      text += (text.empty() ? "" : "; ") + failure.status.message();
    }
    return text;
  }

 private:
  struct Failure {
    std::size_t target;
    std::string address;
    Status status;
  };

  std::vector<Failure>::iterator find(std::size_t target, const std::string& address) noexcept {
    return std::find_if(failures_.begin(), failures_.end(), [&](const Failure& failure) {
      return failure.target == target && failure.address == address;
    });
  }

  std::size_t targets_;
  std::vector<Failure> failures_;
};

}  // namespace tensorwire::detail
