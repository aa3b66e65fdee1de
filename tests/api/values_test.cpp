// The API's small value types.

#include <array>
#include <chrono>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "support/checks.h"
#include "tensorwire/tensorwire.h"

namespace tensorwire::test {
namespace {

using namespace std::chrono_literals;

TEST(Status, IsASuccessWithNoMessageByDefault) {
  const Status status;
  EXPECT_TRUE(status.ok());
  EXPECT_TRUE(static_cast<bool>(status));
  EXPECT_EQ(status.message(), "");
}

TEST(Status, KeepsItsCodeAndACopyOfItsMessage) {
  Status copy;
  {
    std::string text = "the peer went away without a word";
    const Status status(Code::peer_lost, text);
    text.assign(text.size(), '?');
    copy = status;
  }
  EXPECT_FALSE(copy.ok());
  EXPECT_EQ(copy.code(), Code::peer_lost);
  EXPECT_EQ(copy.message(), "the peer went away without a word");
}

TEST(Status, CodesKeepTheirNumbersAndNames) {
  std::string names;
  for (int number = 0; number <= static_cast<int>(Code::callback_failed); ++number) {
    names += std::string(to_string(static_cast<Code>(number))) + ' ';
  }
  EXPECT_EQ(names,
            "ok closed peer_lost unreachable timed_out cancelled discarded invalid_argument "
            "invalid_device device_error protocol_error incompatible_version unauthenticated "
            "resource_exhausted address_in_use callback_failed ");
  EXPECT_FALSE(to_string(static_cast<Code>(200)).empty());
}

TEST(Result, HoldsAValueThatCanBeMovedOut) {
  Result<std::unique_ptr<int>> result = std::make_unique<int>(7);
  EXPECT_TRUE(result.ok());
  EXPECT_TRUE(is_ok(result.status()));
  const std::unique_ptr<int> value = *std::move(result);
  EXPECT_EQ(*value, 7);
}

TEST(Result, WithAnErrorThrowsOnAccess) {
  const Result<std::string> result = Status(Code::timed_out, "too late");
  EXPECT_FALSE(result.ok());
  EXPECT_TRUE(fails_with(result.status(), Code::timed_out, {"too late"}));
  EXPECT_THROW(static_cast<void>(*result), std::bad_optional_access);
  EXPECT_THROW(static_cast<void>(result->size()), std::bad_optional_access);
}

TEST(Result, MadeFromASuccessIsAnError) {
  EXPECT_TRUE(fails_with(Result<int>(Status()).status(), Code::invalid_argument));
}

TEST(Callback, WhenEmptyIgnoresItsArgument) {
  Callback<int> callback = nullptr;
  callback(1);
  EXPECT_FALSE(callback);
}

template <std::size_t Padding>
void expect_moves_and_destroys_its_callable() {
  const auto total = std::make_shared<int>(0);
  Callback<int> first = [total, padding = std::array<char, Padding>{1}](int amount) {
    *total += amount * padding[0];
  };
  Callback<int> second = std::move(first);
  second(2);
  first = std::move(second);
  first(3);
  EXPECT_EQ(*total, 5);
  EXPECT_EQ(total.use_count(), 2);
  first = nullptr;
  EXPECT_EQ(total.use_count(), 1);
}

TEST(Callback, IsEmptyIfItsFunctionIs) {
  void (*const null)(int) = nullptr;
  EXPECT_FALSE(Callback<int>(null));
  EXPECT_FALSE(Callback<int>(std::function<void(int)>()));
  EXPECT_TRUE(Callback<int>(std::function<void(int)>([](int) {})));
}

TEST(Callback, MovesAndDestroysASmallCallable) { expect_moves_and_destroys_its_callable<1>(); }

TEST(Callback, MovesAndDestroysALargeCallable) {
  expect_moves_and_destroys_its_callable<Callback<int>::inline_size>();
}

TEST(Callback, TakesAMoveOnlyCallableAndArgument) {
  int sum = 0;
  Callback<std::unique_ptr<int>> callback =
      [&sum, own = std::make_unique<int>(1)](std::unique_ptr<int> given) { sum = *own + *given; };
  callback(std::make_unique<int>(2));
  EXPECT_EQ(sum, 3);
}

TEST(Deadline, IsNeverByDefaultAndForAHugeDuration) {
  EXPECT_TRUE(Deadline().never());
  EXPECT_TRUE(Deadline(std::chrono::hours::max()).never());
}

TEST(Deadline, CountsADurationFromNow) {
  const auto before = Deadline::Clock::now();
  const Deadline deadline(1.5s);
  EXPECT_TRUE(deadline.time() >= before + 1500ms);
  EXPECT_TRUE(deadline.time() <= Deadline::Clock::now() + 1500ms);
  EXPECT_TRUE(Deadline(0s).time() <= before);
  EXPECT_TRUE(Deadline(std::chrono::hours::min()).time() <= before);
}

TEST(Bytes, TakesAllOfAnArrayOfBytesAndNeverGuessesAtABufferOfChar) {
  const std::uint8_t header[4] = {1, 0, 0, 2};
  EXPECT_EQ(Bytes(header).size(), 4U);
  static_assert(!std::is_convertible_v<char(&)[8], Bytes>);
}

TEST(Bytes, ViewsStringsAndContainersOfBytes) {
  EXPECT_EQ(Bytes("text").text(), "text");
  EXPECT_EQ(Bytes(std::string("a\0b", 3)).size(), 3U);
  EXPECT_EQ(Bytes(std::vector<unsigned char>{'h', 'i'}).text(), "hi");
  EXPECT_TRUE(Bytes(static_cast<const char*>(nullptr)).empty());
}

TEST(Descriptor, IsEmptyByDefault) {
  const Descriptor descriptor;
  EXPECT_TRUE(Descriptor(descriptor).metadata().empty());
  EXPECT_TRUE(descriptor.tensors().empty());
}

TEST(Device, PrintsAsUsersTypeIt) {
  EXPECT_EQ(to_string(Device{}), "cpu");
  EXPECT_EQ(to_string(Device{DeviceType::cuda, 3}), "cuda:3");
}

TEST(Escape, KeepsPrintableUtf8) {
  EXPECT_EQ(escape("naïve 重み ~ 🙂"), "naïve 重み ~ 🙂");
}

TEST(Escape, DoublesBackslashesAndSpellsOutControlBytes) {
  EXPECT_EQ(escape("a\\b"), R"(a\\b)");
  EXPECT_EQ(escape(std::string("\x1b[2J\n\0\x7f", 7)), R"(\x1b[2J\x0a\x00\x7f)");
  EXPECT_EQ(escape("\xc2\x9b"), R"(\xc2\x9b)") << "a control character, in valid UTF-8";
}

TEST(Escape, SpellsOutMalformedUtf8) {
  EXPECT_EQ(escape("\xff"), R"(\xff)");
  EXPECT_EQ(escape("\xe9\x87"), R"(\xe9\x87)") << "cut short";
  EXPECT_EQ(escape("\xc0\xaf"), R"(\xc0\xaf)") << "overlong";
  EXPECT_EQ(escape("\xed\xa0\x80"), R"(\xed\xa0\x80)") << "a surrogate";
}

}  // namespace
}  // namespace tensorwire::test
