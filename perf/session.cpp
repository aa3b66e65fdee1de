#include "session.h"

#include <fmt/format.h>

#include <algorithm>
#include <limits>

#include "affinity.h"
#include "bandwidth.h"
#include "failure.h"
#include "gpus.h"
#include "host.h"
#include "latency.h"
#include "one_sided.h"
#include "protocol.h"
#include "words.h"

namespace tensorwire::perf {
namespace {

// A client asks again as soon as a run ends. One that does not would hold its buffers for good.
constexpr std::chrono::minutes idle_timeout{5};

class Session {
 public:
  Session(const Endpoint& endpoint, Resources& resources)
      : endpoint_(endpoint), resources_(resources) {}

  void answer(std::string_view text) {
    Payload* payload = nullptr;
    try {
      payload = &prepare(decode_request(text));
    } catch (const Failure& refusal) {
      send_text(endpoint_.pipe, encode_refusal(refusal.what()));
      return;
    } catch (const std::bad_alloc&) {
      send_text(endpoint_.pipe, encode_refusal("it is out of memory"));
      return;
    }
    send_text(endpoint_.pipe, encode_acceptance());
    if (payload->workload().test == Test::latency) {
      answer_latency(endpoint_.pipe, *payload);
    } else if (payload->workload().one_sided()) {
      answer_one_sided(endpoint_, *payload);
    } else {
      answer_bandwidth(endpoint_, *payload);
    }
    send_text(endpoint_.pipe, encode_tally(payload->tally()));
  }

 private:
  Payload& prepare(const Request& request) {
    // Before the buffers are touched, so that they lie near the CPU that uses them.
    if (request.client_cpu && !cpu_) {
      cpu_ = resources_.take_cpu(*request.client_cpu);
    }
    // A timed run finds the buffers that its warm-up used.
    if (!payload_ || payload_->workload() != request.workload) {
      payload_.reset();
      memory_.clear();
      std::vector<Resources::Lease> memory = lease_memory(request.workload);
      payload_ = std::make_unique<Payload>(*endpoint_.context, request.workload);
      memory_ = std::move(memory);
    }
    if (request.workload.one_sided()) {
      payload_->as_region(*endpoint_.context);  // Here, a failure is a refusal with its reason.
    }
    payload_->begin(request.first_number);
    return *payload_;
  }

  std::vector<Resources::Lease> lease_memory(const Workload& workload) {
    const Layout layout(workload);
    std::vector<Resources::Lease> leases;
    if (workload.memory.on_gpu()) {
      const Gpu gpu = find_gpu(*endpoint_.context, workload.memory.device);
      leases.push_back(resources_.take_gpu_memory(gpu, layout.gpu_bytes));
    }
    leases.push_back(resources_.take_memory(layout.host_bytes));
    return leases;
  }

  const Endpoint& endpoint_;
  Resources& resources_;
  Resources::Lease cpu_;
  std::vector<Resources::Lease> memory_;
  std::unique_ptr<Payload> payload_;
};

}  // namespace

Resources::Resources(MemoryBounds bounds)
    : memory_limit_(bounds.all_clients.value_or(available_memory() / 2)),
      client_limit_(bounds.one_client.value_or(std::numeric_limits<std::size_t>::max())),
      cpus_(allowed_cpus()) {}

Resources::Lease Resources::take_memory(std::size_t bytes) {
  return take({}, memory_limit_, bytes);
}

Resources::Lease Resources::take_gpu_memory(const Gpu& gpu, std::size_t bytes) {
  return take(gpu.device, gpu.memory_bytes / 2, bytes);
}

Resources::Lease Resources::take(Device device, std::size_t limit, std::size_t bytes) {
  const std::string name = to_string(device);
  {
    const std::lock_guard lock(mutex_);
    std::size_t& taken = taken_[name];
    if (const std::size_t most = std::min(limit - taken, client_limit_); bytes > most) {
      throw Failure(
          fmt::format("the buffers need {} of memory{}, and {} is {}", format_amount(bytes),
                      device == Device{} ? "" : " on " + name, format_amount(most),
                      most == client_limit_ ? "the most for one client (serve --max-client-memory)"
                                            : "left for clients"));
    }
    taken += bytes;
  }
  return {this, [name, bytes](Resources* self) {
            const std::lock_guard lock(self->mutex_);
            self->taken_[name] -= bytes;
          }};
}

Resources::Lease Resources::take_cpu(int client_cpu) {
  {
    const std::lock_guard lock(mutex_);
    if (pins_ == 0) {
      const int cpu = cpu_apart_from(client_cpu, cpus_);
      confine_process({&cpu, 1});
    }
    ++pins_;
  }
  return {this, [](Resources* self) {
            const std::lock_guard lock(self->mutex_);
            if (--self->pins_ == 0) {
              confine_process(self->cpus_);
            }
          }};
}

void run_session(const Endpoint& endpoint, Resources& resources) {
  Session session(endpoint, resources);
  for (;;) {
    const Result<std::string> text = receive_text(endpoint.pipe, idle_timeout);
    if (text.status().code() == Code::closed) {
      // The client's own close may wait for this end, whose context may be about to go.
      static_cast<void>(endpoint.pipe.close());
      return;
    }
    require(text.status());
    session.answer(*text);
  }
}

}  // namespace tensorwire::perf
