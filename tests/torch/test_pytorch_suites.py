"""PyTorch's own RPC tests, from the installed package, on this backend."""

import pytest
import tensorwire_torch
import torch
from torch.distributed import rpc
from torch.testing._internal.distributed import rpc_utils
from torch.testing._internal.distributed.rpc.rpc_agent_test_fixture import RpcAgentTestFixture
from workers import processes

# Of the stock backend's own suites: these name it, match its wording, or need dynamic groups.
STOCK_ONLY = (
    "test_mismatched_type_for_options",
    "test_infer_backend_from_options",
    "test_dynamic_",
    "test_device_maps_wrong_worker_name",
    "test_device_maps_invalid_max_",
    "test_device_maps_many_to_one",
    "test_device_maps_missing_config",
    "test_devices_option_mismatch",
)


class Fixture(RpcAgentTestFixture):
    @property
    def rpc_backend(self):
        return tensorwire_torch.BACKEND

    @property
    def rpc_backend_options(self):
        return rpc.backend_registry.construct_rpc_backend_options(
            self.rpc_backend, init_method=self.init_method
        )

    def get_shutdown_error_regex(self):
        return r"RPC to worker\d failed"

    def get_timeout_error_regex(self):
        return "RPC ran for more than"

    def _spawn_processes(self):
        self._start_processes(processes.Process)


def generate(prefix, suites, left_out=()):
    made = rpc_utils.generate_tests(prefix, Fixture, suites, __name__)
    for suite in made.values():
        for name in dir(suite):
            if name.startswith(left_out):
                setattr(suite, name, None)
    globals().update(made)


generate("Generic", rpc_utils.GENERIC_TESTS)
generate("Stock", rpc_utils.TENSORPIPE_TESTS, STOCK_ONLY)
if torch.cuda.device_count() > 0:
    generate("Generic", rpc_utils.GENERIC_CUDA_TESTS)
    generate("Stock", rpc_utils.TENSORPIPE_CUDA_TESTS, STOCK_ONLY)
else:

    def test_the_cuda_suites():
        pytest.skip("PyTorch skips every test in them without a GPU")
