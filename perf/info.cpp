#include "info.h"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <sys/resource.h>

#include <array>
#include <cstdlib>
#include <nlohmann/json.hpp>

#include "affinity.h"
#include "failure.h"
#include "host.h"
#include "output.h"
#include "paths.h"
#include "tensorwire/tensorwire.h"
#include "words.h"

namespace tensorwire::perf {
namespace {

using OrderedJson = nlohmann::ordered_json;

struct Limit {
  std::string_view name;
  std::size_t value;
};

constexpr std::array<Limit, 8> library_limits = {{
    {"max_tensors", limits::max_tensors},
    {"max_metadata_bytes", limits::max_metadata_bytes},
    {"max_descriptor_bytes", limits::max_descriptor_bytes},
    {"max_name_bytes", limits::max_name_bytes},
    {"max_dimensions", limits::max_dimensions},
    {"max_inline_tensor_bytes", limits::max_inline_tensor_bytes},
    {"max_inline_message_bytes", limits::max_inline_message_bytes},
    {"eager_allowance_bytes", limits::eager_allowance_bytes},
}};

struct Fact {
  std::string_view name;
  std::string value;
  /// Empty if the value is good as it is.
  std::string remedy{};
};

Fact cores() {
  const std::size_t count = allowed_cpus().size();
  return {"cores", std::to_string(count),
          count > 1 ? "" : "two ends on one core take turns; give each its own"};
}

Fact ptrace_scope() {
  Fact fact{"ptrace_scope", read_setting("/proc/sys/kernel/yama/ptrace_scope").value_or("none")};
  if (fact.value == "3") {
    fact.remedy = "this denies cma, and only a reboot can lower it; send from regions instead";
  } else if (fact.value != "none" && fact.value != "0") {
    fact.remedy =
        "this denies cma between unrelated processes; give them CAP_SYS_PTRACE, "
        "or run: sysctl kernel.yama.ptrace_scope=0";
  }
  return fact;
}

// The file lists the choices, with the one in force in brackets.
Fact huge_pages(std::string_view name, std::string_view file, std::string_view good_choice) {
  const std::string path = fmt::format("/sys/kernel/mm/transparent_hugepage/{}", file);
  const std::string choices = read_setting(path).value_or("");
  const std::size_t open = choices.find('[');
  if (open == std::string::npos) {
    return {name, "unsupported"};
  }
  Fact fact{name, choices.substr(open + 1, choices.find(']') - open - 1)};
  if (fact.value == "never" || fact.value == "deny") {
    fact.remedy = fmt::format("large buffers fill faster after: echo {} > {}", good_choice, path);
  }
  return fact;
}

Fact descriptor_limit() {
  // Enough for a thousand pipes, with room left for the program's own files.
  constexpr rlim_t ample = 4096;
  rlimit limit{};
  if (getrlimit(RLIMIT_NOFILE, &limit) != 0) {
    return {"descriptor_limit", "unknown"};
  }
  Fact fact{"descriptor_limit", std::to_string(limit.rlim_cur)};
  if (limit.rlim_cur < ample) {
    fact.remedy = fmt::format("each pipe takes a few; for many, raise ulimit -n (hard limit: {})",
                              limit.rlim_max);
  }
  return fact;
}

Fact memlock_limit(bool have_rdma) {
  rlimit limit{};
  if (getrlimit(RLIMIT_MEMLOCK, &limit) != 0) {
    return {"memlock_limit", "unknown"};
  }
  if (limit.rlim_cur == RLIM_INFINITY) {
    return {"memlock_limit", "unlimited"};
  }
  Fact fact{"memlock_limit", format_amount(limit.rlim_cur)};
  if (have_rdma) {
    fact.remedy =
        "RDMA pins its buffers and every region that it moves, and is slower or unavailable past "
        "this; run: ulimit -l unlimited (Docker: --ulimit memlock=-1; systemd: "
        "LimitMEMLOCK=infinity), or grant CAP_IPC_LOCK";
  }
  return fact;
}

Fact secret() {
  const char* const value = std::getenv("TENSORWIRE_SECRET");
  if (value != nullptr && *value != '\0') {
    return {"secret", "set"};
  }
  return {
      "secret", "not set",
      "whoever reaches a listener can connect; set TENSORWIRE_SECRET to the same on every host"};
}

std::vector<Fact> host_facts(bool have_rdma) {
  return {cores(),
          {"available_memory", format_amount(available_memory())},
          ptrace_scope(),
          huge_pages("huge_pages", "enabled", "madvise"),
          huge_pages("shared_huge_pages", "shmem_enabled", "advise"),
          descriptor_limit(),
          memlock_limit(have_rdma),
          secret()};
}

OrderedJson to_json(const RdmaPort& port) {
  return {{"device", port.device},         {"port", port.port},
          {"link_layer", port.link_layer}, {"state", port.state},
          {"gbit_per_s", port.gbit_per_s}, {"numa_node", port.numa_node},
          {"gid_index", port.gid_index},   {"gid", port.gid},
          {"gid_type", port.gid_type},     {"usable", port.reason.empty()},
          {"reason", port.reason}};
}

std::string describe(const RdmaPort& port) {
  std::string text =
      fmt::format("{}, {}, {:g} Gbit/s", port.state, port.link_layer, port.gbit_per_s);
  if (port.numa_node >= 0) {
    text += fmt::format(", NUMA node {}", port.numa_node);
  }
  text += port.gid_index < 0
              ? ", no GID"
              : fmt::format(", GID {} is {} ({})", port.gid_index, port.gid, port.gid_type);
  return port.reason.empty() ? text : fmt::format("{} - not used: {}", text, port.reason);
}

OrderedJson to_json(const Gpu& gpu) {
  return {{"device", to_string(gpu.device)},
          {"name", gpu.name},
          {"uuid", gpu.uuid},
          {"memory_bytes", gpu.memory_bytes},
          {"gpudirect", gpu.gpudirect},
          {"nearest_ports", gpu.nearest_ports},
          {"warnings", gpu.warnings}};
}

std::string describe(const Gpu& gpu) {
  return fmt::format("{}, {}, {}, {} GPUDirect RDMA", escape(gpu.name),
                     format_amount(gpu.memory_bytes), gpu.uuid,
                     gpu.gpudirect ? "supports" : "lacks");
}

void print_as_json(const std::vector<Path>& paths, const std::vector<RdmaPort>& ports,
                   const Result<std::vector<Gpu>>& gpus, const std::vector<Fact>& facts) {
  OrderedJson info = {{"version", version()}};
  for (const Path& path : paths) {
    info["paths"].push_back({{"kind", name_of(path.kind)},
                             {"name", path.name},
                             {"available", path.active},
                             {"reason", path.reason}});
  }
  info["rdma_ports"] = OrderedJson::array();
  for (const RdmaPort& port : ports) {
    info["rdma_ports"].push_back(to_json(port));
  }
  info["gpus"] = OrderedJson::array();
  if (gpus) {
    for (const Gpu& gpu : *gpus) {
      info["gpus"].push_back(to_json(gpu));
    }
  }
  info["no_gpu_reason"] = gpus ? "" : gpus.status().message();
  for (const Limit& limit : library_limits) {
    info["limits"][std::string(limit.name)] = limit.value;
  }
  for (const Fact& fact : facts) {
    info["host"][std::string(fact.name)] = {{"value", fact.value}, {"remedy", fact.remedy}};
  }
  print_json(info);
}

void print_as_text(const std::vector<Path>& paths, const std::vector<RdmaPort>& ports,
                   const Result<std::vector<Gpu>>& gpus, const std::vector<Fact>& facts) {
  const auto print_item = [](std::string_view name, std::string_view value) {
    print_line(fmt::format("  {:<25} {}", name, value));
  };
  print_line(fmt::format("tensorwire {}\n\nPaths", version()));
  for (const Path& path : paths) {
    print_item(fmt::format("{:<9} {}", name_of(path.kind), path.name),
               path.active ? "available" : "unavailable: " + path.reason);
  }
  print_line(ports.empty() ? "\nRDMA ports\n  none" : "\nRDMA ports");
  for (const RdmaPort& port : ports) {
    print_item(fmt::format("{}:{}", port.device, port.port), describe(port));
  }
  print_line("\nGPUs");
  if (gpus) {
    for (const Gpu& gpu : *gpus) {
      print_item(to_string(gpu.device), describe(gpu));
      if (!gpu.nearest_ports.empty()) {
        print_item("", fmt::format("nearest RDMA ports: {}", fmt::join(gpu.nearest_ports, ", ")));
      }
      for (const std::string& warning : gpu.warnings) {
        print_item("", "warning: " + warning);
      }
    }
  } else {
    print_line("  none: " + gpus.status().message());
  }
  print_line("\nLimits");
  for (const Limit& limit : library_limits) {
    print_item(limit.name, limit.name.ends_with("_bytes") ? format_size(limit.value)
                                                          : std::to_string(limit.value));
  }
  print_line("\nHost");
  for (const Fact& fact : facts) {
    print_item(fact.name,
               fact.remedy.empty() ? fact.value : fmt::format("{} - {}", fact.value, fact.remedy));
  }
}

}  // namespace

void run_info(bool json) {
  const Context context;
  require_usable(context.status());
  const std::vector<RdmaPort> ports = context.rdma_ports();
  const Result<std::vector<Gpu>> gpus = context.gpus();
  (json ? print_as_json : print_as_text)(context.paths(), ports, gpus, host_facts(!ports.empty()));
}

}  // namespace tensorwire::perf
