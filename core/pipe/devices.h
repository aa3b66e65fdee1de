#pragma once

#include <span>
#include <string>

#include "core/path/request.h"
#include "tensorwire/gpu.h"

// The checks of devices and their memory that a call makes in the caller's thread.

namespace tensorwire::detail {

/// Why this process cannot use a device; empty if it can.
std::string find_device_fault(Device device);

/// Checks each piece against the device claimed for it, and marks the caller's streams. That must
/// happen here, since the default streams depend on the thread.
Status prepare_devices(Request& request);

Status encode_device_map(std::span<const DeviceMapping> map, Request& request);

}  // namespace tensorwire::detail
