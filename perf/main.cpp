// The command line of `tensorwire`.

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <CLI/CLI.hpp>
#include <algorithm>
#include <exception>
#include <string>
#include <vector>

#include "arguments.h"
#include "check.h"
#include "collectives.h"
#include "failure.h"
#include "info.h"
#include "numbers.h"
#include "output.h"
#include "paths.h"
#include "peer.h"
#include "perf.h"
#include "serve.h"
#include "tensorwire/limits.h"
#include "words.h"

namespace tensorwire::perf {
namespace {

constexpr int exit_failure = 1;
constexpr int exit_usage = 2;
// A day: longer than any soak, and far from overflowing the clock.
constexpr double max_seconds = 86400;
// A server has one for each client, and few hosts allow more.
constexpr std::size_t max_threads = 65536;
constexpr std::size_t max_forked_ranks = 1024;

constexpr const char* main_footer = R"(Examples:
  tensorwire perf                          measure this host
  tensorwire serve --listen 0.0.0.0:7400   on one host, and then on another:
  tensorwire check node1:7400              see which paths work
  tensorwire perf --connect node1:7400     measure them

To keep strangers out, set TENSORWIRE_SECRET to the same at both ends.
Exit status: 0 for success, 1 for a failure, 2 for bad usage.)";

constexpr const char* perf_footer = R"(Tests:
  latency, bandwidth, get, put         between two processes
  all-reduce, reduce, reduce-scatter,  among --ranks processes; --size is one rank's tensor
  broadcast, all-gather, gather,
  scatter, all-to-all, barrier

Results:
  transport, channel   the ones that really carried the bytes
  p50, p99             latency: one way, which is half a round trip
                       the others: the time per message or call, over batches
  GB/s                 10^9 bytes of tensors a second

Examples:
  tensorwire perf --test latency --size 8 --mode poll --pin
  tensorwire perf --test bandwidth --size 1MiB,16MiB --memory region
  tensorwire perf --size 4K --tensors 200 --transport tcp
  tensorwire perf --test get --size 4K --tensors 10000 --memory region
  tensorwire perf --test all-reduce --ranks 4 --size 8,25MiB
  tensorwire perf --transport verbs --memory region
  TENSORWIRE_LANES=8 tensorwire perf --connect node1:7400 --channel lanes
  tensorwire perf --memory cuda-region:0 --peer-memory cuda:1
  tensorwire perf --connect node1:7400 --verify --json)";

constexpr const char* serve_footer =
    R"(Prints "listening on ADDRESS" with the real port, and "also on ADDRESS" for each other
address of a wildcard. Runs until SIGINT or SIGTERM. With TENSORWIRE_SECRET set, it serves
only clients that have the same.

Examples:
  tensorwire serve --listen 0.0.0.0:7400
  tensorwire serve --listen 127.0.0.1:0
  tensorwire serve --listen unix:/tmp/tensorwire.sock)";

constexpr const char* check_footer =
    R"(A path that is unavailable, such as shm to another host, is not a failure. The exit
status is 1 if no path works, or if one that should work fails.

Example:
  tensorwire check node1:7400)";

template <typename Store>
CLI::Option* add_value(CLI::App& command, const std::string& option, const std::string& placeholder,
                       const std::string& help, Store store) {
  return command.add_option_function<std::string>(option, store, help)->type_name(placeholder);
}

// `store` takes the index of the choice. `choices` must outlive the parse.
template <typename Store>
CLI::Option* add_choice(CLI::App& command, const std::string& option,
                        std::span<const std::string_view> choices, const std::string& help,
                        Store store) {
  return add_value(command, option, fmt::format("{}", fmt::join(choices, "|")), help,
                   [=](const std::string& text) { store(parse_choice(option, text, choices)); });
}

class CommandLine {
 public:
  CommandLine() {
    for (const Path& path : paths_) {
      (path.kind == PathKind::transport ? transports_ : channels_).push_back(path.name);
    }
    tests_.insert(tests_.end(), collective_names.begin(), collective_names.end());
    app_.set_version_flag("--version", fmt::format("tensorwire {}", version()),
                          "Print the version and exit");
    app_.require_subcommand(0, 1);
    app_.ignore_case();
    app_.footer(main_footer);
    add_perf();
    add_serve();
    add_check();
    add_info();
    add_peer();
  }

  void run(const std::vector<std::string>& typed) {
    std::vector<std::string> words =
        tidy_arguments(typed, [this](const std::string& name) { return operand_of(name); });
    std::reverse(words.begin(), words.end());  // The parser takes them from the back.
    try {
      app_.parse(words);  // Runs the subcommand too.
    } catch (const CLI::Success& help_or_version) {
      app_.exit(help_or_version);
      return;
    } catch (const CLI::ParseError& error) {
      throw UsageError(fmt::format("{}; {}", escape(error.what()), hint()));
    }
    if (app_.get_subcommands().empty()) {
      throw UsageError(hint());
    }
  }

 private:
  [[nodiscard]] std::string hint() const {
    const std::vector<CLI::App*> given = app_.get_subcommands();
    return given.empty() ? "choose a subcommand: perf, serve, check or info; see tensorwire --help"
                         : fmt::format("see tensorwire {} --help", given.front()->get_name());
  }

  [[nodiscard]] Operand operand_of(const std::string& name) const {
    for (const CLI::App* command : app_.get_subcommands({})) {
      const CLI::Option* option = command->get_option_no_throw(name);
      if (option != nullptr && option->get_items_expected_max() != 0) {
        return option->get_type_name() == "ADDRESS" ? Operand::address : Operand::text;
      }
    }
    return Operand::none;
  }

  void set_test(std::size_t choice) {
    if (choice < test_names.size()) {
      perf_.tests = {static_cast<Test>(choice)};
    } else {
      perf_.collective = static_cast<GroupCall::Kind>(choice - test_names.size());
    }
  }

  void set_sizes(const std::string& text) {
    perf_.sizes = parse_sizes(text);
    if (perf_.sizes.size() > 1 && has_grouped_digits(text)) {
      print_error(fmt::format("--size: '{}' is taken as {} sizes; for one, leave out the commas",
                              trim(text), perf_.sizes.size()));
    }
  }

  void add_perf() {
    CLI::App& command = *app_.add_subcommand("perf", "Measure latency and bandwidth");
    command.footer(perf_footer)->callback([this] { run_perf(perf_); });
    add_value(command, "--connect", "ADDRESS",
              "Where `tensorwire serve` listens. By default a peer is\nstarted on loopback",
              [this](const std::string& text) { perf_.connect = text; });
    add_value(command, "--wait", "S",
              fmt::format("How long to try that address (default: {})", perf_.wait_seconds),
              [this](const std::string& text) {
                perf_.wait_seconds = parse_seconds("--wait", text, 0.001, max_seconds);
              })
        ->needs("--connect");
    add_choice(command, "--test", tests_, "By default, latency and bandwidth",
               [this](std::size_t choice) { set_test(choice); })
        ->type_name("TEST");
    add_value(command, "--ranks", "N", "Processes in a collective, on this host (default: 2)",
              [this](const std::string& text) {
                perf_.ranks = parse_count("--ranks", text, 1, max_forked_ranks);
              });
    add_value(command, "--size", "8,4K,1MiB",
              "Bytes in each tensor. K and KiB are 1024, KB is 1000.\nBy default, 8 B to 64 MiB",
              [this](const std::string& text) { set_sizes(text); });
    add_value(command, "--tensors", "N",
              "Tensors in each message, or scattered pieces in each\nget or put (default: 1)",
              [this](const std::string& text) {
                perf_.tensors = parse_count("--tensors", text, 1, limits::max_tensors);
              });
    add_choice(command, "--transport", transports_,
               "Use no other transport. Any but shm rules out the\n"
               "same-host channels too, unless --channel names one",
               [this](std::size_t choice) { perf_.transport = transports_[choice]; });
    add_choice(command, "--channel", channels_, "Use no other channel",
               [this](std::size_t choice) { perf_.channel = channels_[choice]; });
    add_value(command, "--memory", "heap|region|cuda:N|cuda-region:N|cuda-mappable:N",
              "Where tensors lie (default: heap, unless the channel\nneeds a region or a GPU)",
              [this](const std::string& text) { perf_.memory = parse_memory("--memory", text); });
    add_value(
        command, "--peer-memory", "MEMORY",
        "Where they lie at the far end, whose GPUs count as\nit sees them (default: as --memory)",
        [this](const std::string& text) {
          perf_.peer_memory = parse_memory("--peer-memory", text);
        });
    add_choice(command, "--mode", mode_names,
               "Who drives the loop: the library's thread (default),\nor the caller",
               [this](std::size_t choice) { perf_.mode = static_cast<Mode>(choice); });
    add_value(command, "--seconds", "S",
              fmt::format("Time for each size of each test, such as 2 or 500ms\n(default: {})",
                          perf_.seconds),
              [this](const std::string& text) {
                perf_.seconds = parse_seconds("--seconds", text, 0.001, max_seconds);
              });
    command.add_flag("--pin", perf_.pin, "Give each end a core of its own");
    command.add_flag("--cold", perf_.cold, "Rotate through more memory than the caches hold");
    command.add_flag("--verify", perf_.verify,
                     "Check every byte. The figures then include the time\nto fill and to check");
    command.add_flag("--json", perf_.json, "Print one JSON object a row");
  }

  void add_serve() {
    CLI::App& command = *app_.add_subcommand("serve", "Be the far end for perf and check");
    command.footer(serve_footer)->callback([this] { run_serve(serve_); });
    command.add_option("--listen", serve_.address, "HOST:PORT, [IPV6]:PORT or unix:PATH")
        ->type_name("ADDRESS")
        ->required();
    command
        .add_option("--metrics", serve_.metrics_address,
                    "HOST:PORT on which to serve Prometheus's metrics")
        ->type_name("ADDRESS");
    add_value(command, "--max-memory", "SIZE",
              "For all clients' buffers together (default: half of\nthe available memory)",
              [this](const std::string& text) {
                serve_.memory.all_clients = parse_size("--max-memory", text);
              });
    add_value(command, "--max-client-memory", "SIZE",
              fmt::format("For one client's (default: {})", format_size(default_client_memory)),
              [this](const std::string& text) {
                serve_.memory.one_client = parse_size("--max-client-memory", text);
              });
    add_value(command, "--max-clients", "N",
              fmt::format("Clients at once (default: {})", serve_.max_clients),
              [this](const std::string& text) {
                serve_.max_clients = parse_count("--max-clients", text, 1, max_threads);
              });
  }

  void add_check() {
    CLI::App& command =
        *app_.add_subcommand("check", "Try every path to a server: it works, or why not");
    command.footer(check_footer)->callback([this] { run_check(address_, json_); });
    command.add_option("ADDRESS", address_, "Where `tensorwire serve` listens")
        ->type_name("")
        ->required();
    command.add_flag("--json", json_, "Print one JSON object a path");
  }

  void add_info() {
    CLI::App& command = *app_.add_subcommand(
        "info", "Show this host's paths, NICs, GPUs and limits, with remedies");
    command.footer("Example:\n  tensorwire info --json")->callback([this] { run_info(json_); });
    command.add_flag("--json", json_, "Print one JSON object");
  }

  void add_peer() {
    // An empty group hides it from the help.
    CLI::App& command = *app_.add_subcommand(peer_subcommand)->group("");
    command.callback([this] { run_peer(perf_.mode); });
    add_choice(command, "mode", mode_names, "",
               [this](std::size_t choice) { perf_.mode = static_cast<Mode>(choice); });
  }

  std::vector<Path> paths_ = all_paths();
  std::vector<std::string_view> transports_ = {"auto"};
  std::vector<std::string_view> channels_ = {"auto"};
  std::vector<std::string_view> tests_{test_names.begin(), test_names.end()};
  PerfOptions perf_;
  ServeOptions serve_;
  std::string address_;
  bool json_ = false;
  CLI::App app_{"Measures and checks the paths on which Tensorwire moves tensors.", "tensorwire"};
};

}  // namespace
}  // namespace tensorwire::perf

int main(int argc, char** argv) {
  namespace perf = tensorwire::perf;
  try {
    perf::CommandLine().run({argv + std::min(argc, 1), argv + argc});
    return 0;
  } catch (const perf::UsageError& error) {
    perf::print_error(error.what());
    return perf::exit_usage;
  } catch (const std::exception& error) {
    perf::print_error(perf::explain(error));
    return perf::exit_failure;
  }
}
