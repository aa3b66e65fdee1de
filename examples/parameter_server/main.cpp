// A parameter server, a worker that trains a model on it, and a demo that runs both.

#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <charconv>
#include <chrono>
#include <cinttypes>
#include <csignal>
#include <cstdio>
#include <cstring>
#include <new>
#include <span>
#include <stdexcept>
#include <string>
#include <vector>

#include "client.h"
#include "model.h"
#include "server.h"
#include "tensorwire/tensorwire.h"

namespace parameter_server {
namespace {

constexpr const char* usage =
    R"(usage: parameter_server demo [--async] [--workers N] [--steps N]
       parameter_server server ADDRESS [--async] [--workers N]
       parameter_server worker ADDRESS [--steps N]

  --async      apply each gradient as it comes, with no waiting for other workers
  --workers N  how many workers the first step waits for, from 1 to 256 (default 4)
  --steps N    leave when the server has reached this step (default 1000)
)";

// Time enough to start the server second.
constexpr std::chrono::seconds connect_timeout(30);
// Keeps a slip of the finger from filling the host with the demo's processes.
constexpr std::uint64_t max_workers = 256;
constexpr std::uint64_t steps_between_reports = 100;

struct UsageError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

struct Arguments {
  std::string_view command{};
  std::string address = "127.0.0.1:0";
  Mode mode = Mode::synchronous;
  std::uint64_t workers = 4;
  std::uint64_t steps = 1000;
};

void report_loss(Client& client, std::uint64_t step) {
  const float loss = model::test_loss(client.pull(model::all_keys()));
  std::printf("step %" PRIu64 ": loss %.5f\n", step, static_cast<double>(loss));
}

void run_worker(const Arguments& arguments) {
  tensorwire::Context context;
  Client client(context.connect(arguments.address, {.deadline = connect_timeout}));
  client.init(model::initial_parameters());

  std::uint64_t turns = 0;
  for (Turn turn = client.join(); turn.step < arguments.steps; ++turns) {
    if (turn.rank == 0 && turn.step % steps_between_reports == 0) {
      report_loss(client, turn.step);
    }
    const model::Examples examples = model::share_of_batch(turn);
    const Blocks parameters = client.pull(model::keys_for(examples));
    turn = client.push(model::gradients(parameters, examples));
  }
  std::printf("this worker took %" PRIu64 " turns\n", turns);
}

[[noreturn]] void run_server(const Arguments& arguments) {
  const Server server(arguments.address, {.mode = arguments.mode, .quorum = arguments.workers});
  std::printf("listening on %s\n", server.address().c_str());
  while (true) {
    ::pause();
  }
}

pid_t start_worker(std::string address, std::uint64_t steps) {
  std::array<std::string, 5> words{"parameter_server", "worker", std::move(address), "--steps",
                                   std::to_string(steps)};
  std::array<char*, words.size() + 1> argv{};
  for (std::size_t i = 0; i < words.size(); ++i) {
    argv[i] = words[i].data();
  }
  pid_t worker = 0;
  if (const int error =
          ::posix_spawn(&worker, "/proc/self/exe", nullptr, nullptr, argv.data(), environ)) {
    throw std::runtime_error(std::string("cannot start a worker: ") + std::strerror(error));
  }
  return worker;
}

// Kills those that are left when it is dropped. One that has yet to connect would go on trying.
struct Workers {
  Workers() = default;
  Workers(const Workers&) = delete;
  Workers& operator=(const Workers&) = delete;
  ~Workers() {
    for (const pid_t worker : running) {
      ::kill(worker, SIGKILL);
      ::waitpid(worker, nullptr, 0);
    }
  }

  std::vector<pid_t> running;
};

void run_demo(const Arguments& arguments) {
  const Server server(arguments.address, {.mode = arguments.mode, .quorum = arguments.workers});
  Workers workers;
  for (std::uint64_t i = 0; i < arguments.workers; ++i) {
    workers.running.push_back(start_worker(server.address(), arguments.steps));
  }
  int status = 0;
  for (pid_t ended = 0; (ended = ::wait(&status)) > 0;) {
    std::erase(workers.running, ended);
    if (status != 0) {
      throw std::runtime_error("a worker failed");
    }
  }
  workers.running.clear();  // If SIGCHLD is ignored, `wait` names none.
  tensorwire::Context context;
  Client client(context.connect(server.address()));
  report_loss(client, arguments.steps);
}

[[noreturn]] void refuse(std::string_view word, const std::string& why) {
  throw UsageError("'" + tensorwire::escape(word) + "' " + why);
}

std::uint64_t parse_number(std::string_view option, std::string_view text, std::uint64_t least,
                           std::uint64_t most) {
  std::uint64_t number = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  if (error != std::errc() || end != text.data() + text.size() || number < least || number > most) {
    refuse(option, "takes a number from " + std::to_string(least) + " to " + std::to_string(most) +
                       ", in digits alone, not '" + tensorwire::escape(text) + "'");
  }
  return number;
}

Arguments parse(std::span<char* const> words) {
  std::size_t position = 1;
  const auto next = [&]() -> std::string_view {
    return position < words.size() ? words[position++] : "";
  };
  Arguments arguments{.command = next()};
  const bool serves = arguments.command == "server" || arguments.command == "demo";
  const bool trains = arguments.command == "worker" || arguments.command == "demo";
  if (!serves && !trains) {
    refuse(arguments.command, "is not demo, server or worker");
  }
  if (arguments.command != "demo") {
    arguments.address = next();
    if (arguments.address.empty() || arguments.address.starts_with("--")) {
      refuse(arguments.command, "must be followed by an ADDRESS");
    }
  }
  while (position < words.size()) {
    const std::string_view word = next();
    const std::string_view option = word.substr(0, word.find('='));
    const auto value = [&] { return option == word ? next() : word.substr(option.size() + 1); };
    if (serves && word == "--async") {
      arguments.mode = Mode::asynchronous;
    } else if (serves && option == "--workers") {
      arguments.workers = parse_number(option, value(), 1, max_workers);
    } else if (trains && option == "--steps") {
      arguments.steps = parse_number(option, value(), 0, UINT64_MAX);
    } else {
      refuse(word, "is not an option of " + std::string(arguments.command));
    }
  }
  return arguments;
}

void run(const Arguments& arguments) {
  if (arguments.command == "server") {
    run_server(arguments);
  } else if (arguments.command == "worker") {
    run_worker(arguments);
  } else {
    run_demo(arguments);
  }
}

}  // namespace
}  // namespace parameter_server

int main(int argc, char** argv) {
  // Several processes print to one place, and whoever reads it should not have to wait.
  std::setvbuf(stdout, nullptr, _IOLBF, 0);
  try {
    parameter_server::run(parameter_server::parse({argv, argv + argc}));
  } catch (const parameter_server::UsageError& error) {
    std::fprintf(stderr, "parameter_server: %s\n%s", error.what(), parameter_server::usage);
    return 2;
  } catch (const std::bad_alloc&) {
    std::fputs("parameter_server: out of memory\n", stderr);
    return 1;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "parameter_server: %s\n", error.what());
    return 1;
  }
}
