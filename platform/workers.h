#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "platform/epoll_set.h"
#include "platform/wait.h"

namespace tensorwire::detail {

/// Threads that serve sockets as those become ready. One more starts whenever all are busy, up to a
/// limit, and they sleep when there is nothing to do. Any thread may make any call.
class Workers {
 public:
  class Job {
   public:
    virtual ~Job() = default;
    /// Once after each `arm`, and now and then without cause, even after `remove`.
    virtual void run() noexcept = 0;
  };

  explicit Workers(int most) noexcept : most_(static_cast<std::size_t>(most)) {}
  ~Workers();
  Workers(const Workers&) = delete;
  Workers& operator=(const Workers&) = delete;

  /// Gives false if there are to be no workers, or none can be had.
  bool add(const std::shared_ptr<Job>& job, const Fd& socket);
  void arm(Job& job, const Fd& socket, std::uint32_t events) const noexcept;
  void remove(Job& job, const Fd& socket) noexcept;

 private:
  void start_another() noexcept;
  void serve() noexcept;

  const std::size_t most_;
  EpollSet events_;
  Bell stop_;

  std::mutex mutex_;
  std::map<void*, std::shared_ptr<Job>> jobs_;
  std::vector<std::thread> threads_;
  std::size_t busy_ = 0;
  bool is_open_ = false;
  bool stopping_ = false;
};

/// Half of the cores that this process may use, up to 8; and none if that is fewer than 2.
int default_workers() noexcept;

}  // namespace tensorwire::detail
