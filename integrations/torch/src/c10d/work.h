#pragma once

#include <ATen/ThreadLocalState.h>

#include <functional>
#include <mutex>
#include <optional>
#include <torch/csrc/distributed/c10d/Work.hpp>
#include <vector>

#include "runtime.h"
#include "staging.h"
#include "tensorwire/group.h"

namespace tensorwire_torch {

/// Throws PyTorch's `DistBackendError` unless it is a success.
void check_status(const tensorwire::Status& status);

/// One of PyTorch's collectives: one or more of the library's, and then what it takes to put their
/// bytes into the caller's tensors. A thread that waits does all of that itself. Another thread
/// does it only if there is a future, or the result is not yet where it belongs.
class GroupWork final : public c10d::Work {
 public:
  /// `title` is for the profiler.
  GroupWork(Runtime& runtime, const tensorwire::Group& group, c10d::OpType type, const char* title,
            const std::vector<at::Tensor>& inputs, std::vector<at::Tensor> results);
  ~GroupWork() override;

  Staging& staging() noexcept { return staging_; }
  void add(tensorwire::Work part) { parts_.push_back(std::move(part)); }
  void set_epilogue(std::function<void()> epilogue) { epilogue_ = std::move(epilogue); }
  /// For a call with no deadline of its own: a `wait` that is given no limit gives it up after
  /// this.
  void set_patience(std::chrono::milliseconds patience) noexcept { patience_ = patience; }
  /// The work whose future's callbacks this thread is running in the background, or null.
  static const GroupWork* completing() noexcept;
  /// Whether it was made of that very handle, and not of a copy.
  [[nodiscard]] bool is_of(const tensorwire::Group& group) const noexcept {
    return origin_ == &group;
  }
  /// Follows the last of those. With `overlaps`, it goes on while the caller computes.
  void launch(std::uint64_t number, bool overlaps);

  bool isCompleted() override;
  bool isSuccess() const override;
  std::exception_ptr exception() const override;
  bool wait(std::chrono::milliseconds timeout) override;
  void abort() override;
  int sourceRank() const override;
  std::vector<at::Tensor> result() override;
  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override;
  std::uint64_t getSequencenumber() const override { return number_; }

 private:
  /// They end in order.
  [[nodiscard]] bool parts_are_done() const { return parts_.empty() || parts_.back().done(); }
  void settle_in_background();
  /// Once the parts are done.
  void settle();
  void complete(c10::ivalue::Future& future) const;

  Runtime& runtime_;
  /// Its calls go on though the backend is dropped.
  const tensorwire::Group group_;
  const void* const origin_;
  const std::vector<at::Tensor> results_;
  Staging staging_;
  std::vector<tensorwire::Work> parts_;
  std::function<void()> epilogue_;
  /// The caller's, such as inference mode, if tensors have yet to be written.
  std::optional<at::ThreadLocalState> state_;
  std::uint64_t number_ = 0;

  std::chrono::milliseconds patience_ = kNoTimeout;

  /// Python's threads take it while they hold the GIL, so nothing under it may touch a tensor.
  std::mutex settling_;
  bool claimed_ = false;
  bool settled_ = false;
  bool watched_ = false;
  c10::intrusive_ptr<c10::ivalue::Future> future_;
};

}  // namespace tensorwire_torch
