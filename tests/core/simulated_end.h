#pragma once

#include <deque>
#include <map>
#include <memory>
#include <set>

#include "tests/core/plain_host.h"
#include "tests/core/simulated_exposure.h"
#include "tests/core/simulated_paths.h"

namespace tensorwire::detail::testing {

/// One end of a simulated pipe: a session, and a caller who checks the contract as it goes.
class SimulatedEnd final : private PlainHost {
 public:
  SimulatedEnd(Network& network, bool connecting, std::vector<PathChoice> paths,
               std::uint64_t window, Features features);
  ~SimulatedEnd() override;

  void write();
  void read_descriptor();
  /// With the buffers of a message that the peer has written, most often the next.
  void read_into();
  /// Reads, discards or misreads the oldest descriptor in hand. Gives whether there was one.
  bool answer(bool always_read);
  void expose();
  void revoke();
  /// A get or a put. The token comes by another way than the pipe, so it may be early or stale.
  void reach(OpKind kind);
  /// A call that has been given up, and has not ended, is now and then given up again.
  void cancel_something();
  void tick();
  /// For a pipe that is open and has nothing in flight.
  void check_counters();
  void close();
  void abort();
  /// One turn of the loop, unless it is asleep with nothing to wake it. Gives whether it worked.
  bool turn();

  /// Checks that each call has ended once, and that no buffer has changed since.
  void check_all_ended() const;
  /// For a pipe with nothing in flight: only the exposures that should remain do.
  void check_exposures() const;
  [[nodiscard]] bool is_asking() const { return asking_ != 0; }
  /// Writes, gets, puts and revokes, which all must end if only the peer reads.
  [[nodiscard]] std::size_t pending_calls() const { return pending_calls_; }
  [[nodiscard]] const Session& session() const { return session_; }

  SimulatedEnd* peer = nullptr;
  // Messages, by the number that each carries in its metadata.
  std::map<std::uint32_t, Code> written;
  std::set<std::uint32_t> described;
  std::set<std::uint32_t> read;
  /// The outcome of `close`, once it has one.
  std::optional<Code> closed;
  bool closing = false;
  /// Messages whose writes were given up, and said to be withdrawn or never begun.
  std::set<std::uint32_t> withdrawn;
  /// It aborted, or gave up a call that could not end alone.
  bool broke_pipe = false;
  bool saw_end = false;
  std::map<OpKind, std::size_t> ended_at_once;
  std::map<std::pair<OpKind, Code>, std::size_t> outcomes;

 private:
  struct Attempt;

  Attempt& make(OpKind kind);
  void start(Attempt& call);
  /// Half of the time, first tries to end the call at once.
  template <typename AtOnce>
  void start(Attempt& call, AtOnce at_once);
  void run_callbacks();
  void on_ended(Attempt& call);
  void on_reach_ended(const Attempt& call) const;
  void check_puts_before(std::uint32_t message) const;
  SimulatedExposure* pick_exposure();
  void exposure_ended() noexcept override { ++exposures_ended_; }

  Network& network_;
  const bool connecting_;
  const std::vector<PathChoice> paths_;
  std::vector<std::unique_ptr<Attempt>> calls_;
  std::deque<SimulatedExposure> exposures_;
  std::size_t exposures_ended_ = 0;
  Session session_;
  bool asleep_ = false;
  std::deque<Descriptor> in_hand_;
  std::size_t asking_ = 0;
  std::size_t pending_calls_ = 0;
  std::uint32_t next_message_ = 0;
  /// Of each message that it has written.
  std::vector<std::vector<std::size_t>> lengths_;
  std::uint64_t bytes_read_ = 0;
  std::map<OpKind, std::size_t> last_success_;
};

}  // namespace tensorwire::detail::testing
