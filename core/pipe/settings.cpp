#include "core/pipe/settings.h"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <climits>
#include <cstdio>
#include <cstdlib>
#include <cstring>

#include "core/pipe/variables.h"
#include "core/wire/handshake.h"
#include "platform/text.h"
#include "platform/tls.h"
#include "platform/workers.h"

namespace tensorwire::detail {
namespace {

constexpr std::array<std::string_view, 5> level_names{"debug", "info", "warning", "error", "off"};

/// An option's value, and the name under which it was given.
struct Given {
  /// In lower case, and without spaces.
  std::string text;
  /// Escaped.
  std::string as_typed;
  std::string_view origin;
};

Given given(std::string_view value, std::string_view option, const char* name) {
  Given result{.text = {}, .as_typed = {}, .origin = option};
  if (const char* set = value.empty() ? std::getenv(name) : nullptr) {
    value = set;
    result.origin = name;
  }
  result.text = normalise(value);
  result.as_typed = escape(trim(value));
  return result;
}

/// The paths that a list names; empty for "auto".
Result<PathMask> parse_paths(const Given& list, PathRole role) {
  PathMask named = 0;
  if (list.text.empty() || list.text == "auto") {
    return named;
  }
  const std::span<const PathType> types = builtin_paths();
  std::vector<std::string_view> entries = split_list(list.text);
  if (entries.empty()) {
    entries.emplace_back(list.text);
  }
  for (const std::string_view name : entries) {
    const auto type = std::find_if(types.begin(), types.end(), [&](const PathType& each) {
      return each.role == role && each.name == name;
    });
    if (type == types.end()) {
      std::string names;
      for (const PathType& each : types) {
        names += each.role == role ? fmt::format("{}{}", names.empty() ? "" : ", ", each.name) : "";
      }
      return error(
          Code::invalid_argument,
          "{} has the unknown value \"{}\"; give auto alone, or any of {}, joined by commas",
          list.origin, entries.size() == 1 ? list.as_typed : escape(name), names);
    }
    named |= mask_of(type->id);
  }
  return named;
}

Status choose_paths(const ContextOptions& options, std::vector<PathChoice>& choices) {
  const Given transport_list =
      given(options.transports, "the option `transports`", variable::transports);
  const Given channel_list = given(options.channels, "the option `channels`", variable::channels);
  const Result<PathMask> transports = parse_paths(transport_list, PathRole::transport);
  Result<PathMask> channels = parse_paths(channel_list, PathRole::channel);
  // Staging moves nothing without a host channel beneath it.
  constexpr PathMask beneath = mask_of(PathId::stream) | mask_of(PathId::local) |
                               mask_of(PathId::lanes) | mask_of(PathId::cma) |
                               mask_of(PathId::verbs_channel);
  if (channels &&
      (*channels & (beneath | mask_of(PathId::cuda_staged))) == mask_of(PathId::cuda_staged)) {
    *channels |= mask_of(PathId::stream);
  }
  Status status = transports ? channels.status() : transports.status();
  const auto excluded_by = [](const Given& list) {
    return fmt::format("{} permits only {}", list.origin, list.text);
  };
  const auto find_refusal = [&](const PathType& type) -> std::string {
    if (!status) {
      return status.message();
    }
    if (*options.encrypt && type.needs == PathId::rails && (*channels & mask_of(type.id)) == 0 &&
        (*transports & mask_of(PathId::verbs_transport)) == 0) {
      return "it would not be encrypted; to use it all the same, name it in the transports or "
             "channels";
    }
    if (type.role == PathRole::channel && *channels != 0) {
      return (*channels & mask_of(type.id)) == 0 ? excluded_by(channel_list) : "";
    }
    const PathId decider = type.role == PathRole::transport ? type.id : type.companion;
    const bool governed = decider != PathId::none;
    return governed && *transports != 0 && (*transports & mask_of(decider)) == 0
               ? excluded_by(transport_list)
               : "";
  };
  for (const PathType& type : builtin_paths()) {
    choices.push_back({&type, find_refusal(type), status && (*channels & mask_of(type.id)) != 0});
  }
  // A path is worth probing only if a permitted one needs it, and those come after it.
  for (auto choice = choices.rbegin(); choice != choices.rend(); ++choice) {
    bool needed = choice->type->role != PathRole::support;
    for (auto other = choices.rbegin(); other != choice; ++other) {
      if (other->refusal.empty() && other->type->needs == choice->type->id) {
        needed = true;
        choice->named = choice->named || other->named;
      }
    }
    if (!needed && choice->refusal.empty()) {
      choice->refusal = "its options permit no such path";
    }
  }
  for (PathChoice& choice : choices) {
    const auto needed = std::find_if(choices.begin(), choices.end(), [&](const PathChoice& other) {
      return other.type->id == choice.type->needs;
    });
    if (choice.refusal.empty() && needed != choices.end()) {
      choice.refusal = needed->refusal;
    }
    if (choice.refusal.empty() && choice.type->find_obstacle != nullptr) {
      const Status obstacle = choice.type->find_obstacle(options);
      choice.refusal = obstacle.message();
      status = obstacle.code() == Code::invalid_argument ? obstacle : status;
    }
  }
  return status;
}

Status choose_number(std::optional<int>& value, std::string_view option, const char* name,
                     int least = 0, int most = 255) {
  const Given text = given(value ? std::to_string(*value) : "", option, name);
  if (text.text.empty()) {
    return {};
  }
  int number = -1;
  const char* end = text.text.data() + text.text.size();
  const bool is_hex = text.text.starts_with("0x");
  if (std::from_chars(text.text.data() + (is_hex ? 2 : 0), end, number, is_hex ? 16 : 10).ptr !=
          end ||
      number < least || number > most) {
    return error(Code::invalid_argument, "{} is \"{}\"; give a number from {} to {}", text.origin,
                 text.as_typed, least, most);
  }
  value = number;
  return {};
}

Status choose_rdma(RdmaOptions& rdma) {
  rdma.devices = given(rdma.devices, "", variable::rdma_devices).text;
  if (rdma.devices == "auto") {
    rdma.devices.clear();
  }
  for (const Status& status :
       {choose_number(rdma.gid_index, "the option `rdma.gid_index`", variable::rdma_gid_index),
        choose_number(rdma.traffic_class, "the option `rdma.traffic_class`",
                      variable::rdma_traffic_class),
        choose_number(rdma.pkey, "the option `rdma.pkey`", variable::rdma_pkey, 1, 0xffff),
        choose_number(rdma.service_level, "the option `rdma.service_level`",
                      variable::rdma_service_level, 0, 15),
        choose_number(rdma.timeout, "the option `rdma.timeout`", variable::rdma_timeout, 1, 31),
        choose_number(rdma.queue_pairs, "the option `rdma.queue_pairs`", variable::rdma_queue_pairs,
                      1, 8)}) {
    if (!status) {
      return status;
    }
  }
  return {};
}

Status choose_peer_timeout(std::optional<std::chrono::milliseconds>& timeout) {
  using Seconds = std::chrono::duration<double>;
  // Outlasts a host that swaps or a long garbage collection, yet a job does not hang for long.
  constexpr std::chrono::seconds by_default(30);
  const Given text = given(timeout ? fmt::format("{}", Seconds(*timeout).count()) : "",
                           "the option `peer_timeout`", variable::peer_timeout);
  timeout = by_default;
  if (text.text.empty()) {
    return {};
  }
  double seconds = -1;
  const char* end = text.text.data() + text.text.size();
  if (std::from_chars(text.text.data(), end, seconds).ptr != end ||
      !(seconds == 0 || (seconds >= Seconds(min_peer_timeout).count() &&
                         seconds <= Seconds(max_peer_timeout).count()))) {
    return error(Code::invalid_argument,
                 "{} is \"{}\" seconds; give a number from {} to {}, or 0 for never", text.origin,
                 text.as_typed, Seconds(min_peer_timeout).count(),
                 Seconds(max_peer_timeout).count());
  }
  timeout = std::chrono::round<std::chrono::milliseconds>(Seconds(seconds));
  return {};
}

/// Leaves no copy of the secret in the options.
std::optional<SecretKey> take_key(std::string& secret) {
  const char* set = std::getenv(variable::secret);
  const std::string_view text = secret.empty() && set != nullptr ? set : std::string_view(secret);
  std::optional<SecretKey> key;
  if (!text.empty()) {
    key.emplace(text);
  }
  ::explicit_bzero(secret.data(), secret.size());
  secret.clear();
  return key;
}

Status choose_encryption(std::optional<bool>& encrypt, bool has_secret) {
  constexpr std::array<std::string_view, 8> words{"0",  "1",   "false", "true",
                                                  "no", "yes", "off",   "on"};
  const Given text =
      given(encrypt ? words[*encrypt ? 1 : 0] : "", "the option `encrypt`", variable::encrypt);
  const auto* word = std::find(words.begin(), words.end(), text.text);
  encrypt = (word - words.begin()) % 2 == 1;
  if (word == words.end() && !text.text.empty()) {
    return error(Code::invalid_argument, "{} is \"{}\"; give 1 or 0", text.origin, text.as_typed);
  }
  if (*encrypt && !TlsSession::is_available()) {
    return error(Code::invalid_argument, "{} is set, but this build has no OpenSSL", text.origin);
  }
  return *encrypt && !has_secret
             ? error(Code::invalid_argument, "{} is set, but there is no secret to key it; set {}",
                     text.origin, variable::secret)
             : Status();
}

Status choose_log_level(const ContextOptions& options, LogLevel& level) {
  if (options.log_level) {
    level = std::min(*options.log_level, LogLevel::off);
    return {};
  }
  const Given name = given("", "", variable::log);
  const auto* found = std::find(level_names.begin(), level_names.end(), name.text);
  if (found != level_names.end()) {
    level = static_cast<LogLevel>(found - level_names.begin());
  } else if (!name.text.empty()) {
    return error(Code::invalid_argument,
                 "{} has the unknown value \"{}\"; give debug, info, warning, error or off",
                 name.origin, name.as_typed);
  }
  return {};
}

std::string default_name() {
  std::array<char, HOST_NAME_MAX + 1> host{};
  ::gethostname(host.data(), host.size() - 1);
  return fmt::format("{}:{}", host.data(), ::getpid());
}

void log_to_standard_error(LogLevel level, std::string_view line) {
  const std::string text =
      fmt::format("tensorwire: {}: {}\n", level_names[static_cast<std::size_t>(level)], line);
  std::fwrite(text.data(), 1, text.size(), stderr);
}

}  // namespace

Settings make_settings(ContextOptions& options) {
  Settings settings;
  settings.name = options.name.empty() ? default_name() : options.name;
  settings.mode = options.mode == Mode::poll ? Mode::poll : Mode::thread;
  settings.log_sink = options.log_sink ? std::move(options.log_sink) : log_to_standard_error;
  settings.key = take_key(options.secret);
  for (const Status& status :
       {choose_rdma(options.rdma), choose_peer_timeout(options.peer_timeout),
        choose_number(options.lanes, "the option `lanes`", variable::lanes, 1, max_lanes),
        choose_number(options.workers, "the option `workers`", variable::workers, 0, 256),
        choose_encryption(options.encrypt, settings.key.has_value()),
        choose_paths(options, settings.paths), choose_log_level(options, settings.log_level)}) {
    settings.status = settings.status.ok() ? status : settings.status;
  }
  if (settings.mode != options.mode) {
    settings.status = error(Code::invalid_argument, "the option `mode` is neither thread nor poll");
  }
  if (settings.name.size() > max_context_name_bytes) {
    settings.status =
        error(Code::invalid_argument, "the option `name` has {} bytes, past the limit of {}",
              settings.name.size(), max_context_name_bytes);
  }
  options.workers = options.workers.value_or(default_workers());
  const char* trace_file = std::getenv(variable::trace);
  settings.trace_file = trace_file != nullptr ? trace_file : "";
  settings.remarks = remark_on_variables();
  settings.options = std::move(options);
  return settings;
}

}  // namespace tensorwire::detail
