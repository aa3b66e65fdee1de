#pragma once

#include <ATen/ATen.h>

#include "backend.h"

namespace tensorwire_torch {

/// Makes one `GroupWork`. Every part is described before the first starts, so that a bad argument
/// starts none.
class GroupBackend::Builder {
 public:
  using Kind = tensorwire::GroupCall::Kind;

  /// A rank's part of a collective: some tensors whole, or one cut into a piece for each rank.
  struct Side {
    Side() = default;
    Side(Tensors whole) : tensors(std::move(whole)) {}
    Side(const at::Tensor& whole) : tensors{whole} {}
    Side(const at::Tensor& cut, std::vector<std::int64_t> counts)
        : tensors{cut}, elements(std::move(counts)) {}

    Tensors tensors;
    std::vector<std::int64_t> elements;
  };

  Builder(GroupBackend& backend, c10d::OpType type, const char* title, const Tensors& inputs,
          Tensors results, std::chrono::milliseconds timeout)
      : backend_(backend),
        options_(backend.bound(timeout)),
        work_(c10::make_intrusive<GroupWork>(backend.runtime_, backend.group_, type, title, inputs,
                                             std::move(results))) {}

  /// These three hold for every part.
  Builder& with_op(const c10d::ReduceOp& op);
  Builder& with_rank(std::int64_t rank);
  /// As with gloo, the time-out of a `send` or a `recv` starts only when it is waited for.
  Builder& with_tag(int tag) {
    call_.tag = tag;
    options_ = {};
    work_->set_patience(backend_.timeout_);
    return *this;
  }

  Builder& add_in_place(Kind kind, const at::Tensor& tensor, bool written);
  Builder& add(Kind kind, Side inputs, Side outputs);
  GroupWork& work() noexcept { return *work_; }
  Handle launch();

 private:
  struct Part {
    Kind kind;
    std::optional<tensorwire::DType> dtype;
    std::vector<tensorwire::Tensor> inputs;
    std::vector<tensorwire::Buffer> outputs;
  };

  void select(const Part& part) noexcept;
  void note_order();

  GroupBackend& backend_;
  tensorwire::CallOptions options_;
  const c10::intrusive_ptr<GroupWork> work_;
  tensorwire::GroupCall call_;
  /// What `PREMUL_SUM` multiplies by.
  std::optional<at::Scalar> factor_;
  std::vector<Part> parts_;
};

}  // namespace tensorwire_torch
