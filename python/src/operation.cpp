#include "operation.h"

#include <nanobind/stl/shared_ptr.h>

#include <atomic>
#include <condition_variable>

#include "tensorwire/limits.h"

namespace tensorwire::python {
namespace {

std::atomic<std::uint64_t> last_operation_id = 0;

}  // namespace

/// What the callback shares. It holds nothing of Python's, since the callback may be its last
/// owner.
struct Operation::Outcome {
  std::mutex mutex;
  std::condition_variable changed;
  bool ended = false;
  Status status;
  Descriptor descriptor;
  Pipe pipe;
  std::shared_ptr<Mailbox> mailbox;
  /// What it posts there, made beforehand so that posting cannot fail.
  Mailbox::Letters letter;
};

Operation::Operation() : id_(++last_operation_id), outcome_(std::make_shared<Outcome>()) {}

Operation::~Operation() {
  if (is_under_way()) {
    stop_.request_stop();
    ends_by({});
  }
}

void Operation::finish(Outcome& outcome, Status status) {
  const std::lock_guard lock(outcome.mutex);
  outcome.status = std::move(status);
  outcome.ended = true;
  outcome.changed.notify_all();
  if (outcome.mailbox != nullptr) {
    outcome.mailbox->post(std::move(outcome.letter));
  }
}

void Operation::finish(Outcome& outcome, Result<Descriptor> descriptor) {
  if (descriptor) {
    outcome.descriptor = std::move(*descriptor);
  }
  finish(outcome, descriptor.status());
}

void Operation::finish(Outcome& outcome, Result<Pipe> pipe) {
  if (pipe) {
    outcome.pipe = std::move(*pipe);
  }
  finish(outcome, pipe.status());
}

bool Operation::ends_by(Deadline deadline) {
  std::unique_lock lock(outcome_->mutex);
  const auto ended = [this] { return outcome_->ended; };
  if (deadline.never()) {
    outcome_->changed.wait(lock, ended);
    return true;
  }
  return outcome_->changed.wait_until(lock, deadline.time(), ended);
}

bool Operation::watch(std::shared_ptr<Mailbox> mailbox) {
  const std::lock_guard lock(outcome_->mutex);
  outcome_->letter = {{id_, {}}};
  outcome_->mailbox = std::move(mailbox);
  return !outcome_->ended;
}

bool Operation::wait(Deadline deadline) {
  return wait_in_slices(deadline, [this](Deadline until) { return ends_by(until); });
}

void Operation::stop() {
  if (is_under_way()) {
    const Unlocked unlocked;
    stop_.request_stop();
    ends_by({});
  }
}

void Operation::request_stop() {
  const Unlocked unlocked;
  stop_.request_stop();
}

const Status& Operation::status() const noexcept { return outcome_->status; }

Descriptor Operation::descriptor() const { return outcome_->descriptor; }

Pipe Operation::take_pipe() { return std::exchange(outcome_->pipe, Pipe()); }

Pace pace_of(const std::vector<Array>& arrays) noexcept {
  std::size_t total = 0;
  for (const Array& array : arrays) {
    if (array.nbytes > limits::max_inline_tensor_bytes || array.device != Device{}) {
      return Pace::may_stall;
    }
    total += array.nbytes;
  }
  return total > limits::max_inline_message_bytes ? Pace::may_stall : Pace::brief;
}

void bind_operations(nb::module_& module) {
  nb::class_<MailboxHandle>(module, "Mailbox")
      .def(nb::init<>())
      .def("fileno", [](const MailboxHandle& self) { return self.mailbox->fd(); })
      .def("post",
           [](const MailboxHandle& self, std::uint64_t number) {
             self.mailbox->post({{number, {}}});
           })
      .def("take", [](const MailboxHandle& self) {
        nb::list letters;
        for (const auto& [number, text] : self.mailbox->take()) {
          letters.append(nb::make_tuple(number, to_str(text)));
        }
        return letters;
      });
  nb::class_<Operation>(module, "Operation")
      .def_prop_ro("id", &Operation::id)
      .def("watch",
           [](Operation& self, const MailboxHandle& handle) { return self.watch(handle.mailbox); })
      .def(
          "wait",
          [](Operation& self, Timeout seconds) { return self.wait(deadline_after(seconds)); },
          nb::arg("timeout") = nb::none())
      .def("stop", &Operation::stop)
      .def("request_stop", &Operation::request_stop)
      .def("is_under_way", &Operation::is_under_way)
      .def("succeeded", [](const Operation& self) { return self.status().ok(); })
      .def("check", [](const Operation& self) { check(self.status()); });
}

}  // namespace tensorwire::python
