#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "tensorwire/tensor.h"

namespace tensorwire::detail {

/// What is wrong with a tensor's length, dtype and shape taken together; empty if nothing.
std::string find_layout_fault(std::uint64_t length, const std::optional<DType>& dtype,
                              const std::optional<Shape>& shape);

/// Such as "has 2 GPUs, cuda:0 to cuda:1".
std::string describe_gpus(std::size_t count, std::string_view why_none);

/// Whether any process could have this device.
constexpr bool is_well_formed(Device device) noexcept {
  return device.type == DeviceType::cpu ? device.index == 0
                                        : device.type == DeviceType::cuda && device.index >= 0;
}

}  // namespace tensorwire::detail
