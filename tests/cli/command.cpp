#include "command.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <chrono>
#include <csignal>
#include <cstdlib>
#include <sstream>
#include <stdexcept>
#include <string_view>
#include <utility>

namespace tensorwire::perf {
namespace {

// Longer than any command here is silent, even under a sanitizer on a busy machine.
constexpr std::chrono::seconds longest_silence{60};

Words command_line(Words arguments, const std::string& limits) {
  // For tests that have been moved since they were built.
  const char* moved = std::getenv("TENSORWIRE_TEST_COMMAND");
  arguments.insert(arguments.begin(), moved == nullptr ? TENSORWIRE_COMMAND : moved);
  if (!limits.empty()) {
    arguments.insert(arguments.begin(), {"/bin/sh", "-c", limits + R"( && exec "$@")", "sh"});
  }
  return arguments;
}

Words environment_with(Words settings) {
  for (const std::string& inherited : test::own_environment()) {
    const auto overrides = [name = inherited.substr(0, inherited.find('=') + 1)](
                               const std::string& setting) { return setting.starts_with(name); };
    if (!inherited.starts_with("TENSORWIRE_") &&
        std::none_of(settings.begin(), settings.end(), overrides)) {
      settings.push_back(inherited);
    }
  }
  return settings;
}

Words serve_arguments(const std::string& listen, Words options) {
  options.insert(options.begin(), {"serve", "--listen", listen});
  return options;
}

}  // namespace

std::vector<nlohmann::json> Finished::rows() const {
  std::vector<nlohmann::json> rows;
  std::istringstream lines(out);
  for (std::string line; std::getline(lines, line);) {
    rows.push_back(nlohmann::json::parse(line));
  }
  return rows;
}

Command::Command(Words arguments, Words settings, const std::string& limits)
    : child_(command_line(std::move(arguments), limits), environment_with(std::move(settings)),
             out_, err_) {}

std::string Command::read_line() {
  while (out_.text.find('\n') == std::string::npos) {
    if (!out_.read_more(longest_silence)) {
      throw std::runtime_error("the command ended early: " + wait().err);
    }
  }
  std::string line = out_.text.substr(0, out_.text.find('\n'));
  out_.text.erase(0, line.size() + 1);
  return line;
}

Finished Command::wait() {
  while (out_.read_more(longest_silence)) {
  }
  while (err_.read_more(longest_silence)) {
  }
  return {child_.wait(), std::move(out_.text), std::move(err_.text)};
}

Finished Command::stop(int signal) {
  if (pid() <= 0) {
    throw std::logic_error("the command has already ended");
  }
  kill(pid(), signal);
  return wait();
}

Finished run(Words arguments, Words settings) {
  return Command(std::move(arguments), std::move(settings)).wait();
}

std::vector<nlohmann::json> perf_rows(Words arguments, Words settings) {
  arguments.insert(arguments.begin(), {"perf", "--json", "--seconds", "0.01"});
  const Finished finished = run(std::move(arguments), std::move(settings));
  EXPECT_EQ(finished.status, 0) << finished.err;
  return finished.rows();
}

std::map<std::string, std::string> check_results(const std::string& address) {
  const Finished finished = run({"check", address, "--json"});
  EXPECT_EQ(finished.status, 0) << finished.out << finished.err;
  std::map<std::string, std::string> results;
  for (const nlohmann::json& row : finished.rows()) {
    results[row.at("kind").get<std::string>() + " " + row.at("name").get<std::string>()] =
        row.at("result");
    EXPECT_EQ(row.at("result") == "works", row.at("reason") == "") << row;
  }
  return results;
}

RunningServer::RunningServer(const std::string& listen, Words settings, const Words& options)
    : command(serve_arguments(listen, options), std::move(settings)) {
  constexpr std::string_view prefix = "listening on ";
  const std::string line = command.read_line();
  if (!line.starts_with(prefix)) {
    throw std::runtime_error("the server said: " + line);
  }
  address = line.substr(prefix.size());
}

}  // namespace tensorwire::perf
