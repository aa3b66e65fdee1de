#include "peer.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <csignal>
#include <future>
#include <system_error>
#include <thread>
#include <utility>

#include "failure.h"
#include "output.h"
#include "serve.h"
#include "session.h"
#include "threads.h"
#include "workload.h"

namespace tensorwire::perf {
namespace {

template <typename Announce>
void serve_one_client(Mode mode, std::stop_token stop, Announce announce) {
  // Every path is permitted here, so that the client's options alone decide.
  Context context({.name = "perf-peer", .mode = mode, .transports = "auto", .channels = "auto"});
  const Listener listener = require(context.listen("127.0.0.1:0"));
  announce(listener.address());
  Resources resources;
  Pipe pipe = require(listener.accept({.stop = std::move(stop)}));
  run_session({.context = &context, .mode = mode, .pipe = std::move(pipe)}, resources);
}

class FileDescriptor {
 public:
  FileDescriptor() = default;
  FileDescriptor(const FileDescriptor&) = delete;
  FileDescriptor& operator=(const FileDescriptor&) = delete;
  FileDescriptor(FileDescriptor&&) = delete;
  FileDescriptor& operator=(FileDescriptor&&) = delete;
  ~FileDescriptor() { reset(-1); }

  [[nodiscard]] int get() const noexcept { return fd_; }
  void reset(int fd) noexcept {
    if (fd_ >= 0) {
      close(fd_);
    }
    fd_ = fd;
  }

 private:
  int fd_ = -1;
};

class PeerProcess final : public Peer {
 public:
  explicit PeerProcess(Mode mode) {
    std::array<int, 2> ends{};
    if (pipe2(ends.data(), O_CLOEXEC) != 0) {
      throw std::system_error(errno, std::generic_category(), "cannot start the peer process");
    }
    output_.reset(ends[0]);
    FileDescriptor child_output;
    child_output.reset(ends[1]);

    const std::string mode_name(name_of(mode, mode_names));
    const pid_t parent = getpid();
    pid_ = fork();
    if (pid_ < 0) {
      throw std::system_error(errno, std::generic_category(), "cannot start the peer process");
    }
    if (pid_ == 0) {
      // The parent may have died before the request to follow it took effect.
      if (prctl(PR_SET_PDEATHSIG, SIGKILL) == 0 && getppid() == parent &&
          dup2(child_output.get(), STDOUT_FILENO) >= 0) {
        execl("/proc/self/exe", "tensorwire", peer_subcommand, mode_name.c_str(), nullptr);
      }
      _exit(127);
    }
    // Under Yama a child may not read its parent, as `cma` must, unless the parent says so.
    // Without Yama this fails, and is not needed.
    (void)prctl(PR_SET_PTRACER, static_cast<unsigned long>(pid_));
  }

  PeerProcess(const PeerProcess&) = delete;
  PeerProcess& operator=(const PeerProcess&) = delete;
  PeerProcess(PeerProcess&&) = delete;
  PeerProcess& operator=(PeerProcess&&) = delete;

  ~PeerProcess() override {
    if (pid_ > 0) {
      kill(pid_, SIGKILL);
      reap();
    }
  }

  std::string wait_for_address() override {
    std::string line;
    char letter = 0;
    while (read(output_.get(), &letter, 1) == 1 && letter != '\n') {
      line += letter;
    }
    if (!line.starts_with(listening_prefix)) {
      throw Failure("the peer process, /proc/self/exe, did not start to listen");
    }
    return line.substr(listening_prefix.size());
  }

  void finish() override {
    const int status = reap();
    if (WIFSIGNALED(status)) {
      throw Failure(fmt::format("the peer process died of signal {}", WTERMSIG(status)));
    }
    if (WEXITSTATUS(status) != 0) {
      throw Failure(fmt::format("the peer process exited with status {}", WEXITSTATUS(status)));
    }
  }

 private:
  int reap() noexcept {
    int status = 0;
    waitpid(std::exchange(pid_, -1), &status, 0);
    return status;
  }

  FileDescriptor output_;
  pid_t pid_ = -1;
};

class PeerThread final : public Peer {
 public:
  explicit PeerThread(Mode mode)
      : thread_(start_thread([this, mode](std::stop_token stop) { run(mode, std::move(stop)); })) {}

  std::string wait_for_address() override { return address_future_.get(); }

  void finish() override {
    thread_.join();
    if (error_) {
      std::rethrow_exception(error_);
    }
  }

 private:
  void run(Mode mode, std::stop_token stop) {
    bool listening = false;
    try {
      serve_one_client(mode, std::move(stop), [&](const std::string& address) {
        address_.set_value(address);
        listening = true;
      });
    } catch (const std::exception&) {
      error_ = std::current_exception();
      if (!listening) {
        address_.set_exception(error_);
      }
    }
  }

  std::promise<std::string> address_;
  std::future<std::string> address_future_ = address_.get_future();
  std::exception_ptr error_;
  std::jthread thread_;
};

}  // namespace

std::unique_ptr<Peer> start_peer_process(Mode mode) { return std::make_unique<PeerProcess>(mode); }

std::unique_ptr<Peer> start_peer_thread(Mode mode) { return std::make_unique<PeerThread>(mode); }

void run_peer(Mode mode) {
  // Process lists would otherwise call it "exe".
  (void)prctl(PR_SET_NAME, "tensorwire");
  serve_one_client(mode, {}, [](const std::string& address) {
    print_line(fmt::format("{}{}", listening_prefix, address));
  });
}

}  // namespace tensorwire::perf
