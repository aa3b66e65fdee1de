"""PyTorch's own tests of torch.distributed, from the installed package, on this backend.

Most are gated on a backend's name, so the suite is told that it has gloo, and is given this one.
"""

import os

import pytest
import tensorwire_torch  # noqa: F401
import torch
from torch import distributed
from workers import processes

# A few more of its tests run with 8.
os.environ.update(BACKEND="gloo", WORLD_SIZE=os.environ.get("TENSORWIRE_TEST_RANKS", "4"))

from torch.testing._internal.distributed import distributed_test as suite

# These compare the name of a group's backend with the one that they asked for.
ASK_THE_NAME = ("test_get_backend",)
# The suite runs these only on MPI.
ALL_TO_ALL = {
    "single_equal_split": "_test_all_to_all_single_equal_split_helper",
    "single_unequal_split": "_test_all_to_all_single_unequal_split_helper",
    "lists": "_test_all_to_all_helper",
}


def redirected(function):
    def call(*arguments, **options):
        if options.get("backend") == "gloo":
            options["backend"] = "tensorwire"
        made = function(*arguments, **options)
        group = made or distributed.group.WORLD
        if isinstance(group, distributed.ProcessGroup):
            backend = group._get_backend(torch.device("cpu"))
            assert getattr(backend, "wrapped_pg", backend).name() == "tensorwire"
        return made

    return call


class TestDistributed(suite.TestDistBackend, suite.DistributedTest._DistTestBase):
    def setUp(self):
        super().setUp()
        self._start_processes(self._process)
        torch.backends.cudnn.flags(enabled=True, allow_tf32=False).__enter__()

    @pytest.mark.skip("DDP logs every third party's backend as 'custom'")
    def test_ddp_logging_data_cpu(self):
        super().test_ddp_logging_data_cpu()

    @staticmethod
    def _process(*, kwargs, **rest):
        # The fork server has the environment of an earlier test.
        return processes.Process(kwargs={**kwargs, "environment": dict(os.environ)}, **rest)

    @classmethod
    def _run(cls, rank, test, *arguments, environment, **options):
        os.environ.update(environment)
        torch.set_num_threads(1)
        distributed.init_process_group = redirected(distributed.init_process_group)
        distributed.new_group = redirected(distributed.new_group)
        if test in ASK_THE_NAME:
            named = distributed.get_backend
            distributed.get_backend = lambda *group: named(*group).replace("tensorwire", "gloo")
        suite.PROFILING_SUPPORTED_BACKENDS.append("tensorwire")
        suite.SEND_RECV_PROFILING_SUPPORTED_BACKENDS.append("tensorwire")
        super()._run(rank, test, *arguments, **options)


def all_to_all_test(helper, make_group, dtype):
    def test(self):
        group, group_id, rank = getattr(self, make_group)()
        getattr(self, helper)(group, group_id, rank, dtype=dtype)

    return test


for name in dir(TestDistributed):
    if name.startswith("test_all_to_all") and "cuda" not in name:
        setattr(TestDistributed, name, None)

for name, helper in ALL_TO_ALL.items():
    for kind in ("global", "group", "full_group"):
        for dtype in (torch.float, torch.cfloat) if kind == "global" else (torch.float,):
            title = f"test_all_to_all_{name}_{kind}_{str(dtype).removeprefix('torch.')}"
            setattr(TestDistributed, title, all_to_all_test(helper, f"_init_{kind}_test", dtype))
