#pragma once

// Checks for the programs that are built against each release. Those cannot use tests/support,
// which follows today's API.

#include <tensorwire/tensorwire.h>

#include <chrono>
#include <future>
#include <memory>
#include <stdexcept>
#include <string>
#include <utility>

/// Throws, with the line and the condition's text, unless the condition holds.
#define EXPECT(...) released::expect(static_cast<bool>(__VA_ARGS__), __LINE__, #__VA_ARGS__)
/// Throws, with the line and the error, unless a `Status` has the code of this name.
#define EXPECT_CODE(name, ...) released::expect_code(tensorwire::Code::name, __LINE__, __VA_ARGS__)
#define EXPECT_OK(...) EXPECT_CODE(ok, __VA_ARGS__)
/// The value of a `Result` that must have one.
#define VALUE_OF(...) released::value_of(__LINE__, __VA_ARGS__)

namespace released {

/// Only a failing call waits this long, even in an emulated guest.
inline tensorwire::CallOptions patiently() { return {.deadline = std::chrono::seconds(60)}; }

inline void expect(bool holds, int line, const std::string& text) {
  if (!holds) {
    throw std::runtime_error("line " + std::to_string(line) + ": expected " + text);
  }
}

inline void expect_code(tensorwire::Code code, int line, const tensorwire::Status& status) {
  expect(status.code() == code, line,
         std::string(to_string(code)) + ", but got " + std::string(to_string(status.code())) +
             ": " + status.message());
}

template <typename T>
T value_of(int line, tensorwire::Result<T> result) {
  expect_code(tensorwire::Code::ok, line, result.status());
  return *std::move(result);
}

/// Catches what the callback of one call is given.
template <typename Argument = tensorwire::Status>
class Outcome {
 public:
  [[nodiscard]] tensorwire::Callback<Argument> callback() const {
    return [promise = promise_](Argument argument) { promise->set_value(std::move(argument)); };
  }
  Argument wait() { return promise_->get_future().get(); }

 private:
  std::shared_ptr<std::promise<Argument>> promise_ = std::make_shared<std::promise<Argument>>();
};

}  // namespace released
