#include "cuda/fixture.h"
#include "support/ranks.h"

namespace tensorwire::test {
namespace {

using GpuGroups = GpuTest;

TEST_F(GpuGroups, CollectivesThatOnlyMoveDataTakeTensorsOnAGpu) {
  using enum GroupCall::Kind;
  Accelerator* gpu = gpu_route().gpu;
  // In the second, rank 1's tensors are on the host.
  for (const bool mixed : {false, true}) {
    on_ranks(3, [&](Rank& rank) {
      Allocator allocator(rank.context, gpu);
      const auto make = [&](std::size_t size) {
        return allocator.make(mixed && rank.number == 1 ? MemoryKind::heap : MemoryKind::device,
                              size);
      };
      for (const std::size_t bytes : {100UL, 300'000UL}) {
        for (const GroupCall::Kind kind : {broadcast, gather, all_gather, scatter, all_to_all}) {
          const Exercise exercise(rank.group, kind, bytes, bytes, make);
          // What comes for rank 0 then comes before it has called.
          const Work work = rank.number != 0 ? rank.group.start(exercise.call()) : Work();
          rank.meet();
          ASSERT_TRUE(is_ok(work ? work.wait() : rank.group.run(exercise.call())));
          ASSERT_TRUE(exercise.is_right());
        }
      }
      std::uint64_t by_gpu = 0;
      for (const ChannelStats& channel : rank.group.stats(2 - rank.number).channels) {
        by_gpu += channel.name.starts_with("cuda") ? channel.bytes_received : 0;
      }
      EXPECT_TRUE(rank.number == 1 || by_gpu >= 300'000) << by_gpu;
    });
  }
}

TEST_F(GpuGroups, AMessageThatWaitedOnTheHostReachesAGpu) {
  Accelerator* gpu = gpu_route().gpu;
  on_ranks(2, [&](Rank& rank) {
    Allocator allocator(rank.context, gpu);
    const Memory small =
        allocator.make(rank.number == 0 ? MemoryKind::heap : MemoryKind::device, 500);
    const Memory large = allocator.make(MemoryKind::device, mib);
    small.fill(rank.number);
    large.fill(rank.number);
    if (rank.number == 0) {
      require(rank.group.send(small.tensor(), 1, 0), "sending");
      require(rank.group.send(large.tensor(), 1, 1), "sending");
    } else {
      require(rank.group.recv(large.buffer(), 0, 1).status(), "receiving");
      require(rank.group.recv(small.buffer(), any_rank, 0).status(), "receiving");
    }
    EXPECT_TRUE(small.holds(0));
    EXPECT_TRUE(large.holds(0));
  });
}

TEST_F(GpuGroups, AGpuThatOneRankLacksFailsTheGroupAndSaysSo) {
  on_ranks(2, [](Rank& rank) {
    std::vector<std::byte> memory(mib);
    const Device device = rank.number == 1 ? Device{DeviceType::cuda, 77} : Device{};
    EXPECT_TRUE(is_one_of(rank.group.broadcast({memory.data(), mib, device}, 0),
                          {Code::invalid_device, Code::ok}));
    EXPECT_TRUE(fails_with(rank.group.barrier(), Code::invalid_device, {"cuda:77"}));
  });
}

}  // namespace
}  // namespace tensorwire::test
