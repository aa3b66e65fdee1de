// Memory and threads run out at each point of a pipe's life in turn. Nothing may crash or hang.

#include <dlfcn.h>
#include <pthread.h>

#include <array>
#include <atomic>
#include <cerrno>
#include <cstdlib>
#include <limits>
#include <new>

#include "support/loopback.h"
#include "support/route.h"
#include "support/sanitizers.h"

namespace {

/// Refuses some of the requests for a resource, by their number.
class Ration {
 public:
  static constexpr long all = std::numeric_limits<long>::max() / 2;

  void refuse(long first, long count) {
    first_ = all;
    asked_ = 0;
    count_ = count;
    first_ = first;
  }
  /// Gives whether it has refused any.
  bool lift() { return asked_ > first_.exchange(all); }
  bool grants() {
    const long number = asked_++;
    return number < first_ || number >= first_ + count_;
  }

 private:
  std::atomic<long> asked_ = 0;
  std::atomic<long> first_ = all;
  std::atomic<long> count_ = 0;
};

constinit Ration memory;
constinit Ration threads;

}  // namespace

// A sanitizer's run time has these itself.
#if !TENSORWIRE_TEST_TSAN
void* operator new(std::size_t size) {
  void* block = memory.grants() ? std::malloc(size) : nullptr;
  return block != nullptr ? block : throw std::bad_alloc();
}
void* operator new(std::size_t size, const std::nothrow_t& /*tag*/) noexcept {
  return memory.grants() ? std::malloc(size) : nullptr;
}
void* operator new[](std::size_t size) { return operator new(size); }
void operator delete(void* block) noexcept { std::free(block); }
void operator delete(void* block, std::size_t /*size*/) noexcept { std::free(block); }
void operator delete[](void* block) noexcept { std::free(block); }
void operator delete[](void* block, std::size_t /*size*/) noexcept { std::free(block); }
#endif

#if !TENSORWIRE_TEST_SANITIZED
// NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name)
extern "C" int pthread_create(pthread_t* thread, const pthread_attr_t* attributes,
                              void* (*body)(void*), void* argument) noexcept {
  static const auto real =
      reinterpret_cast<decltype(&pthread_create)>(::dlsym(RTLD_NEXT, "pthread_create"));
  return threads.grants() ? real(thread, attributes, body, argument) : EAGAIN;
}
#endif

namespace tensorwire::test {
namespace {

/// Uses most of the API, and stops at the first failure. It allocates nothing itself.
class Life {
 public:
  explicit Life(const Route& route)
      : near_options_(route.options()), far_options_(route.options()) {
    near_options_.log_level = far_options_.log_level = LogLevel::debug;
    near_options_.log_sink = far_options_.log_sink = [](LogLevel, std::string_view) {};
    far_options_.mode = Mode::thread;
    // Each further lane would repeat the first one's allocations.
    near_options_.lanes = 1;
    address_.reserve(64);
  }

  /// Gives the first failure.
  Status run() {
    try {
      Context near(std::move(near_options_));
      Context far(std::move(far_options_));
      Status status = connect(near, far);
      return status ? converse(near, far) : status;
    } catch (const std::bad_alloc&) {
      return {Code::resource_exhausted, {}};
    }
  }

  [[nodiscard]] int unanswered_calls() const { return owed_; }

 private:
  /// One end may have given up unseen, and then the other has only this.
  static CallOptions soon() { return {.deadline = patience() / 400}; }

  template <typename Argument = Status, typename Call>
  void submit(Call call) {
    call(Callback<Argument>([this](const Argument&) { --owed_; }));
    ++owed_;
  }

  Status connect(Context& near, Context& far) {
    const Result<Listener> listener = far.listen("127.0.0.1:0");
    if (!listener) {
      return listener.status();
    }
    const std::string bound = listener->address();
    address_.append("localhost").append(bound, bound.rfind(':'));
    client_ = near.connect(address_);
    submit([&](auto callback) { client_.write({"early"}, std::move(callback)); });
    if (Status status = client_.wait_connected(soon()); !status) {
      return status;
    }
    const Result<Pipe> accepted = listener->accept(soon());
    server_ = accepted ? *accepted : Pipe();
    submit<Result<Pipe>>([&](auto callback) { listener->accept(std::move(callback), soon()); });
    listener_ = *listener;
    return accepted.status();
  }

  Status converse(Context& near, Context& far) {
    const Result<Region> source = far.allocate(size);
    const Result<Region> target = near.register_memory(bytes.data(), size);
    if (!source || !target) {
      return source ? target.status() : source.status();
    }
    const Result<ExposureToken> token = server_.expose(*source, {.writable = true});
    if (!token) {
      return token.status();
    }
    const std::array<Tensor, 2> tensors{{{source->data(), size, "large"}, {source->data(), 8}}};
    const std::array<Buffer, 2> buffers{{{bytes.data(), size}, {bytes.data() + size, 8}}};
    const GetPiece get{0, bytes.data(), size};
    const PutPiece put{0, bytes.data(), size};
    submit([&](auto callback) { server_.write({{}, tensors}, std::move(callback)); });
    submit<Result<Descriptor>>(
        [&](auto callback) { server_.read_descriptor(std::move(callback), soon()); });
    Status status = client_.read_descriptor(soon()).status();
    status = status ? client_.read(buffers, soon()) : status;
    status = status ? client_.get(*token, {&get, 1}, soon()) : status;
    status = status ? client_.put(*token, {&put, 1}, soon()) : status;
    status = status ? server_.revoke(*token, soon()) : status;
    if (const Status idle = client_.read_descriptor({std::chrono::seconds(0)}).status();
        status && idle.code() != Code::timed_out) {
      status = idle;
    }
    status = status ? client_.close(soon()) : status;
    listener_.close();
    server_.abort();
    client_.abort();
    return status;
  }

  static constexpr std::size_t size = mib;
  static inline std::array<std::byte, size + 8> bytes;

  ContextOptions near_options_;
  ContextOptions far_options_;
  std::string address_;
  std::atomic<int> owed_ = 0;
  Listener listener_;
  Pipe client_;
  Pipe server_;
};

class Exhaustion : public ::testing::TestWithParam<Route> {
 protected:
  /// Refuses `count` requests from the first on, then from the second on, and so forth.
  static void run_out_of(Ration& ration, long count, long step) {
    long reported = 0;
    for (long first = 0;; first += step) {
      SCOPED_TRACE("from request " + std::to_string(first));
      Life life(GetParam());
      ration.refuse(first, count);
      const Status status = life.run();
      const bool refused = ration.lift();
      ASSERT_EQ(life.unanswered_calls(), 0);
      // The far end's shortage reaches the near one as a lost or silent peer.
      ASSERT_TRUE(is_one_of(status, {Code::ok, Code::resource_exhausted, Code::peer_lost,
                                     Code::unreachable, Code::timed_out}));
      reported += status.code() == Code::resource_exhausted ? 1 : 0;
      if (status && !refused) {
        break;
      }
      ASSERT_LT(first, 5000) << "it never succeeds: " << status.message();
    }
    EXPECT_GT(reported, 2);
  }

  static void run_out_of_memory(long count) {
    if (TENSORWIRE_TEST_TSAN) {
      GTEST_SKIP() << "ThreadSanitizer's operator new cannot be replaced";
    }
    run_out_of(memory, count, TENSORWIRE_TEST_SANITIZED ? 7 : 1);
  }
};
INSTANTIATE_TEST_SUITE_P(, Exhaustion,
                         ::testing::Values(find_route("shm", "auto"),
                                           find_route("tcp", "lanes", Mode::poll)),
                         route_name);

TEST_P(Exhaustion, OfMemoryForOneAllocation) { run_out_of_memory(1); }

TEST_P(Exhaustion, OfMemoryForGood) { run_out_of_memory(Ration::all); }

TEST_P(Exhaustion, OfThreads) {
  if (TENSORWIRE_TEST_SANITIZED) {
    GTEST_SKIP() << "a sanitizer's pthread_create cannot be replaced";
  }
  run_out_of(threads, 1, 1);
  run_out_of(threads, Ration::all, 1);
}

TEST(NoThread, IsBlamedOnThisProcess) {
  if (TENSORWIRE_TEST_SANITIZED) {
    GTEST_SKIP() << "a sanitizer's pthread_create cannot be replaced";
  }
  Loopback ends;
  threads.refuse(0, Ration::all);
  Context threadless;
  EXPECT_TRUE(
      fails_with(threadless.status(), Code::resource_exhausted, {"this process", "thread"}));
  const Pending write;
  threadless.connect(ends.listener.address()).write({}, write.callback());
  EXPECT_TRUE(fails_with(write.wait(), Code::resource_exhausted));
  Context polled({.mode = Mode::poll});
  EXPECT_TRUE(fails_with(polled.connect(ends.listener.address()).wait_connected(patiently()),
                         Code::resource_exhausted, {"this process", "heartbeats"}));
  threads.lift();
}

}  // namespace
}  // namespace tensorwire::test
