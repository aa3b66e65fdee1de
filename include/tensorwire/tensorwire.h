#pragma once

// The whole public API.

#include "tensorwire/call.h"
#include "tensorwire/context.h"
#include "tensorwire/device_memory.h"
#include "tensorwire/diagnostics.h"
#include "tensorwire/executor.h"
#include "tensorwire/exposure.h"
#include "tensorwire/gpu.h"
#include "tensorwire/group.h"
#include "tensorwire/host_memory.h"
#include "tensorwire/limits.h"
#include "tensorwire/listener.h"
#include "tensorwire/message.h"
#include "tensorwire/node.h"
#include "tensorwire/pipe.h"
#include "tensorwire/rdma.h"
#include "tensorwire/region.h"
#include "tensorwire/selector.h"
#include "tensorwire/status.h"
#include "tensorwire/tensor.h"
