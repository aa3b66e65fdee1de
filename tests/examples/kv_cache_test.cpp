#include <gtest/gtest.h>

#include <string>

#include "program.h"

namespace tensorwire::test {
namespace {

TEST(KvCacheExample, ALatePutCannotSpoilPagesThatWereReused) {
  for (const std::string transport : {"shm", "tcp"}) {
    SCOPED_TRACE(transport);
    Program decode({example("kv_cache"), "decode", "127.0.0.1:0"});
    Program prefill({"/usr/bin/env", "TENSORWIRE_TRANSPORTS=" + transport, example("kv_cache"),
                     "prefill", decode.address()});
    EXPECT_TRUE(prefill.exits_with(0, {"the rest of request 1: revoked"}));
    EXPECT_TRUE(decode.exits_with(0, {"request 1: gave up", "request 2: all 8 pages are intact"}));
  }
}

TEST(KvCacheExample, AnUnknownRoleGetsTheUsage) {
  EXPECT_TRUE(
      Program({example("kv_cache"), "train", "127.0.0.1:0"}).exits_with(2, {"'train'", "usage"}));
}

}  // namespace
}  // namespace tensorwire::test
