// `tensorwire perf --test all-reduce`, and the other collectives.

#include "collectives.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "command.h"

namespace tensorwire::perf {
namespace {

TEST(PerfOfCollectives, EachIsVerifiedAtEveryRank) {
  for (const std::string_view name : collective_names) {
    const auto rows = perf_rows(
        {"--test", std::string(name), "--ranks", "3", "--verify", "--size", "0,1001,300K"});
    ASSERT_EQ(rows.size(), name == "barrier" ? 1U : 3U);
    for (const nlohmann::json& row : rows) {
      EXPECT_EQ(row.at("test"), name);
      EXPECT_EQ(row.at("ranks"), 3);
      EXPECT_EQ(row.at("transport"), "shm");
      EXPECT_EQ(row.at("verified"), true);
      EXPECT_GT(row.at("p50_us"), 0);
    }
  }
}

TEST(PerfOfCollectives, ARowNamesThePathsThatWereTaken) {
  EXPECT_EQ(perf_rows({"--test", "All_Reduce", "--transport", "tcp", "--size", "8"})
                .at(0)
                .at("transport"),
            "tcp");
  EXPECT_EQ(
      perf_rows({"--test", "broadcast", "--memory", "region", "--size", "1M"}).at(0).at("channel"),
      "mapped");
}

TEST(PerfOfCollectives, OptionsThatDoNotApplyAreRefused) {
  for (const Words& words :
       {Words{"perf", "--ranks", "2"}, Words{"perf", "--test", "all-reduce", "--ranks", "0"},
        Words{"perf", "--test", "gather", "--connect", "127.0.0.1:1"}}) {
    const Finished refused = run(words);
    EXPECT_EQ(refused.status, 2);
    EXPECT_THAT(refused.err, testing::HasSubstr(words[words.size() - 2]));
  }
}

}  // namespace
}  // namespace tensorwire::perf
