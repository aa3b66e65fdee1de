#include "serve.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <atomic>
#include <csignal>
#include <list>
#include <optional>
#include <thread>
#include <utility>

#include "failure.h"
#include "metrics_server.h"
#include "output.h"
#include "protocol.h"
#include "session.h"
#include "threads.h"

namespace tensorwire::perf {
namespace {

class Server {
 public:
  explicit Server(const ServeOptions& options)
      : max_clients_(options.max_clients), resources_(options.memory) {
    require_usable(context_.status());
    Result<Listener> listener = context_.listen(options.address);
    require_usable(listener.status());
    listener_ = *std::move(listener);
    accept();
  }

  Server(const Server&) = delete;
  Server& operator=(const Server&) = delete;
  Server(Server&&) = delete;
  Server& operator=(Server&&) = delete;

  // Closing the context fails every session's pipe, so the threads end and `workers_` joins them.
  ~Server() {
    stopping_ = true;
    context_.close();
  }

  [[nodiscard]] std::vector<std::string> addresses() const { return listener_.addresses(); }
  [[nodiscard]] const Context& context() const noexcept { return context_; }

 private:
  struct Worker {
    std::atomic<bool> finished = false;
    std::jthread thread;
  };

  void accept() {
    listener_.accept([this](const Result<Pipe>& pipe) {
      if (stopping_) {
        return;
      }
      accept();
      if (pipe) {
        admit(*pipe);
      } else {
        print_error(pipe.status().message());
      }
    });
  }

  void admit(const Pipe& pipe) {
    workers_.remove_if([](const Worker& worker) { return worker.finished.load(); });
    if (workers_.size() == max_clients_) {
      turn_away(pipe, fmt::format("the server is full (serve --max-clients {})", max_clients_));
      return;
    }
    Worker& worker = workers_.emplace_back();
    try {
      worker.thread = start_thread([this, &worker, owned = pipe]() mutable {
        // The pipe is let go first, since whoever joins this thread holds up the loop.
        serve(std::move(owned));
        worker.finished = true;
      });
    } catch (const std::exception& error) {
      workers_.pop_back();
      turn_away(pipe, fmt::format("at the server: {}", explain(error)));
    }
  }

  static void turn_away(const Pipe& pipe, std::string_view reason) {
    report(pipe, reason);
    // The refusal answers the client's first request. Closing before that would fail its write.
    constexpr std::chrono::seconds patience{5};
    pipe.write({.metadata = encode_refusal(reason)}, nullptr);
    pipe.read_descriptor([pipe](const Result<Descriptor>&) { pipe.close(nullptr); },
                         {.deadline = patience});
  }

  void serve(Pipe pipe) {
    const Endpoint endpoint{.context = &context_, .mode = Mode::thread, .pipe = std::move(pipe)};
    try {
      run_session(endpoint, resources_);
    } catch (const std::exception& error) {
      if (!stopping_) {
        report(endpoint.pipe, explain(error));
      }
      endpoint.pipe.abort();
    }
  }

  static void report(const Pipe& pipe, std::string_view problem) noexcept {
    try {
      print_error(fmt::format("client {}: {}", pipe.peer_address(), problem));
    } catch (const std::bad_alloc&) {
      print_error(problem);
    }
  }

  std::size_t max_clients_;
  Resources resources_;
  Context context_;
  Listener listener_;
  std::atomic<bool> stopping_ = false;
  // Used by callbacks alone, until the context has closed.
  std::list<Worker> workers_;
};

}  // namespace

void run_serve(const ServeOptions& options) {
  // Threads inherit the mask, so these signals reach `sigwait` alone.
  sigset_t stop_signals;
  sigemptyset(&stop_signals);
  sigaddset(&stop_signals, SIGINT);
  sigaddset(&stop_signals, SIGTERM);
  pthread_sigmask(SIG_BLOCK, &stop_signals, nullptr);
  // Whoever read the address may since have closed the server's output.
  (void)std::signal(SIGPIPE, SIG_IGN);

  Server server(options);
  std::optional<MetricsServer> metrics;
  if (!options.metrics_address.empty()) {
    metrics.emplace(server.context(), options.metrics_address);
  }
  // In one write, since a script may read the first line and then close its end.
  print_line(fmt::format("{}{}{}", listening_prefix, fmt::join(server.addresses(), "\nalso on "),
                         metrics ? "\nmetrics at " + metrics->url() : ""));
  int received = 0;
  sigwait(&stop_signals, &received);
}

}  // namespace tensorwire::perf
