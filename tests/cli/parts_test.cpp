// The parts of the command that need no peer.

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <vector>

#include "arguments.h"
#include "failure.h"
#include "histogram.h"
#include "numbers.h"
#include "pattern.h"
#include "payload.h"
#include "protocol.h"
#include "words.h"

namespace tensorwire::perf {
namespace {

using namespace std::chrono_literals;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::ThrowsMessage;

TEST(Sizes, TakeUnitsInAnyCaseAndWithSpaces) {
  EXPECT_THAT(parse_sizes("0,8,8b,4K,1MiB"), ElementsAre(0, 8, 8, 4096, 1 << 20));
  EXPECT_THAT(parse_sizes(" 4 kib , 1.5 M,5g "), ElementsAre(4096, 3 << 19, 5ULL << 30));
  EXPECT_THAT(parse_sizes("1KB,1.1kb,2 MB"), ElementsAre(1000, 1100, 2'000'000));
}

TEST(Sizes, ThatAreMalformedOrTooLargeAreUsageErrors) {
  for (const char* text : {"", "8,", ",8", "K", "-1", "8 64", "4Q", "4KiBs", "0.5", "1e", "nan",
                           "inf", "0x10", "2T", "99999999999999999999999"}) {
    EXPECT_THROW(parse_sizes(text), UsageError) << text;
  }
}

TEST(Sizes, TakeGroupedDigitsAndExponents) {
  for (const char* text : {"1,000,000", " 1,000,000\n", "1_000_000", "1e6", "1E+6", "+1mb",
                           "1_000 kB", "1000000 bytes"}) {
    EXPECT_THAT(parse_sizes(text), ElementsAre(1'000'000)) << text;
  }
  EXPECT_THAT(parse_sizes("1,048,576"), ElementsAre(1 << 20));
  EXPECT_EQ(parse_size("--max-memory", "65,536"), 65536U);
}

TEST(Sizes, AreAListWhereverTheyCouldBeOne) {
  EXPECT_THAT(parse_sizes("64,512"), ElementsAre(64, 512));
  EXPECT_THAT(parse_sizes("1,5M"), ElementsAre(1, 5 << 20));
  EXPECT_THAT(parse_sizes("8,0,0.5K"), ElementsAre(8, 0, 512));
  EXPECT_THAT(parse_sizes("008,064"), ElementsAre(8, 64));
}

TEST(Counts, TakeGroupedDigitsAndExponents) {
  for (const char* text : {"10000", " 10000 ", "10,000", "10_000", "1e4", "0.1e5"}) {
    EXPECT_EQ(parse_count("--tensors", text, 1, 10000), 10000U) << text;
  }
  for (const char* text :
       {"", "0", "10001", "1.000", "1,5", "1k", "1 000", "_1", "1__0", "15e-1"}) {
    EXPECT_THROW(parse_count("--tensors", text, 1, 10000), UsageError) << text;
  }
}

TEST(Times, TakeUnits) {
  for (const char* text : {"90", "9e1", " 90 S ", "90secs", "90_000ms", "1.5m", "1.5 minutes"}) {
    EXPECT_DOUBLE_EQ(parse_seconds("--wait", text, 0.001, 90), 90) << text;
  }
  EXPECT_DOUBLE_EQ(parse_seconds("--wait", "1ms", 0.001, 90), 0.001);
  for (const char* text : {"", "s", "1h", "1us", "1,500", "1m30s", "-1", "inf"}) {
    EXPECT_THROW(parse_seconds("--wait", text, 0.001, 90), UsageError) << text;
  }
}

TEST(Arguments, LeaveAnAddressAsItWasTyped) {
  const auto operand_of = [](const std::string&) { return Operand::address; };
  for (const std::string address : {" tcp://Host_A:1 ", "*:1", ":1", "a:1, b:2", "unix:/A b=c"}) {
    const std::vector<std::string> words = {address, "--connect", address, "--connect=" + address};
    EXPECT_THAT(tidy_arguments(words, operand_of),
                ElementsAre(address, "--connect", address, "--connect", address));
  }
}

TEST(Sizes, ArePrintedSoThatTheyReadBackExactly) {
  EXPECT_EQ(format_size(4096), "4 KiB");
  for (const std::size_t size : {0ULL, 1023ULL, 4097ULL, 3ULL << 19, 5ULL << 30, 1ULL << 40}) {
    EXPECT_THAT(parse_sizes(format_size(size)), ElementsAre(size));
  }
}

TEST(Pattern, CheckFindsOneWrongBitAtEveryOffset) {
  const std::uint64_t seed = pattern_seed(3, 4);
  for (const std::size_t length : {0, 1, 7, 8, 9, 267}) {
    std::vector<std::byte> bytes(length);
    fill_pattern(bytes, seed);
    EXPECT_EQ(find_wrong_byte(bytes, seed), std::nullopt);
    for (std::size_t offset = 0; offset < length; ++offset) {
      const auto bit = static_cast<std::byte>(1U << (offset % 8));
      bytes[offset] ^= bit;
      EXPECT_EQ(find_wrong_byte(bytes, seed), offset);
      bytes[offset] ^= bit;
    }
  }
}

TEST(Pattern, DependsOnMessageTensorAndOffset) {
  std::vector<std::byte> bytes(8192);
  fill_pattern(bytes, pattern_seed(1, 2));
  EXPECT_TRUE(find_wrong_byte(bytes, pattern_seed(2, 2)));
  EXPECT_TRUE(find_wrong_byte(bytes, pattern_seed(1, 3)));
  EXPECT_TRUE(find_wrong_byte(bytes, pattern_seed(2, 1)));
  EXPECT_TRUE(find_wrong_byte(std::span(bytes).subspan(4096), pattern_seed(1, 2)));
}

TEST(Pattern, StaysAsOtherReleasesExpectIt) {
  std::vector<unsigned char> bytes(10);
  fill_pattern(std::as_writable_bytes(std::span(bytes)), pattern_seed(1, 2));
  EXPECT_THAT(bytes, ElementsAre(0x73, 0x6b, 0x85, 0x77, 0x13, 0x5c, 0x1a, 0x08, 0x88, 0xe7));
}

TEST(Histogram, GivesPercentilesFromNanosecondsToSeconds) {
  for (const Clock::duration unit : std::vector<Clock::duration>{1ns, 1us, 1s}) {
    Histogram histogram;
    for (int i = 1; i <= 100; ++i) {
      histogram.record(i * unit);
    }
    const double unit_us = std::chrono::duration<double, std::micro>(unit).count();
    EXPECT_NEAR(histogram.percentile_us(0.50) / unit_us, 50, 50 * 0.002);
    EXPECT_NEAR(histogram.percentile_us(0.99) / unit_us, 99, 99 * 0.002);
  }
}

TEST(Layout, GivesEveryVerifiedMessageInFlightItsOwnSlot) {
  for (std::size_t size = 1; size <= max_size; size *= 4) {
    const Layout layout({.test = perf::Test::bandwidth, .size = size, .verify = true});
    EXPECT_GE(layout.slots, layout.window) << size;
  }
}

TEST(Layout, HoldsAMessageOfGibibytesOnce) {
  constexpr std::size_t size = 5ULL << 30;
  for (const perf::Test test : {perf::Test::latency, perf::Test::bandwidth}) {
    const Layout layout({.test = test, .size = size, .cold = true, .verify = true});
    EXPECT_LT(layout.host_bytes, size + (1 << 20));
  }
}

TEST(Protocol, ReadsVersionOneAndIgnoresUnknownFields) {
  const Request request = decode_request(
      R"({"protocol":1,"request":"run","test":"bandwidth","size":4096,"tensors":3,"later":[{}],)"
      R"("memory":"region","cold":true,"verify":true,"first_number":9,"client_cpu":2})");
  const Workload expected{perf::Test::bandwidth, 4096, 3, {.region = true}, true, true};
  EXPECT_EQ(request.workload, expected);
  EXPECT_EQ(request.first_number, 9U);
  EXPECT_EQ(request.client_cpu, 2);
  EXPECT_EQ(decode_request(encode_request(request)).workload, expected);
}

TEST(Protocol, AsksTheFarEndForItsOwnMemory) {
  const Memory far{.region = true, .device = {DeviceType::cuda, 3}};
  const std::string text = encode_request({.workload = {.far_memory = far}});
  EXPECT_THAT(text, HasSubstr(R"("memory":"cuda-region:3")"));
  EXPECT_EQ(decode_request(text).workload.memory, far);
}

TEST(Protocol, EscapesThePeersText) {
  EXPECT_THAT([] { decode_acceptance(encode_refusal("\x1b[2J")); },
              ThrowsMessage<Failure>(HasSubstr("\\x1b[2J")));
  EXPECT_EQ(decode_tally(encode_tally({.fault = "\n"})).fault, "\\x0a");
}

}  // namespace
}  // namespace tensorwire::perf
