"""Importing, options, and what init_rpc refuses."""

import os
import shutil
from datetime import timedelta
from pathlib import Path

import pytest
import tensorwire_torch
import torch
from tensorwire_torch import metrics
from tensorwire_torch._devices import Seat, devices_of, faults, reply_map
from torch import distributed
from torch.distributed import rpc
from workers import echo, listening, on_workers, python

STOCK_AFTER_IMPORT = """
import sys, torch
from torch.distributed.rpc import BackendType
from tensorwire_torch import metrics
from torch.distributed import rpc
import tensorwire_torch
options = rpc.TensorPipeRpcBackendOptions(init_method=f"file://{sys.argv[1]}", _transports=["uv"])
rpc.init_rpc("alone", BackendType.TENSORPIPE, 0, 1, options)
assert isinstance(rpc.api._get_current_rpc_agent(), rpc.TensorPipeAgent)
assert rpc.rpc_sync("alone", abs, args=(-2,)) == 2
rpc.shutdown()
"""


def test_another_pytorch_is_an_error_at_import(tmp_path):
    copy = shutil.copytree(Path(tensorwire_torch.__file__).parent, tmp_path / "tensorwire_torch")
    (copy / "built_for.txt").write_text("2.0.1 e9ebda2")
    error = python("import tensorwire_torch", PYTHONPATH=str(tmp_path)).stderr.splitlines()[-1]
    assert error.startswith("ImportError: tensorwire_torch was built for PyTorch 2.0.1, but")
    assert f"{torch.__version__} is installed" in error


def test_the_stock_backend_works_by_a_name_from_before_the_import(tmp_path):
    done = python(
        STOCK_AFTER_IMPORT, tmp_path / "store", TP_SOCKET_IFNAME="lo", GLOO_SOCKET_IFNAME="lo"
    )
    assert done.returncode == 0, done.stderr


@on_workers(1)
def test_the_backend_outlives_the_registration_of_another(worker):
    rpc.backend_registry.register_backend("LATER", None, None)
    worker.init(backend=tensorwire_torch.BACKEND)
    assert rpc.rpc_sync("worker0", echo, args=(1,)) == 1
    rpc.shutdown()


@on_workers(1)
def test_the_options_alone_choose_the_backend(worker):
    options = worker.options(num_worker_threads=3, rpc_timeout=77, listen=f"unix:{worker.folder}/s")
    worker.init(options, backend=None)
    assert (metrics()["agent.thread_pool_size"], rpc.get_rpc_timeout()) == ("3", 77)
    assert (worker.folder / "s").is_socket()
    assert metrics()["tensorwire.worker0.transport"] == "shm"
    rpc.shutdown()
    assert not (worker.folder / "s").exists()


@on_workers(2)
def test_init_waits_without_a_timeout_and_leaves_the_store_as_it_was(worker):
    if worker.rank == 0:
        store = distributed.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
        worker.tell("port", store.port)
    else:
        store = distributed.TCPStore("127.0.0.1", int(worker.hear("port")))
    keys = store.num_keys()
    worker.tell(f"counted{worker.rank}")
    worker.hear(f"counted{1 - worker.rank}")
    store.set_timeout(timedelta(0))  # As init_rpc does.
    options = worker.options(rpc_timeout=0)
    name = f"worker{worker.rank}"
    rpc._init_rpc_backend(tensorwire_torch.BACKEND, store, name, worker.rank, 2, options)
    assert worker.rank == 1 or store.num_keys() == keys
    rpc.shutdown(graceful=False)


@on_workers(2)
def test_workers_of_one_host_listen_on_loopback_alone(worker):
    worker.init()
    assert listening() == ["0100007F"]
    rpc.shutdown()
    assert listening() == []


def refused(worker, error, pattern, **options):
    with pytest.raises(error, match=pattern):
        worker.init(**options)
    assert not rpc.api._is_current_rpc_agent_set()


@on_workers(3)
def test_a_bad_device_map_is_refused_by_every_worker(worker):
    maps = {"worker2": {"cpu": "cuda:99"}} if worker.rank == 1 else {}
    pattern = "worker1 maps its cpu to cuda:99 of worker2, but worker2 has no cuda:99"
    refused(worker, ValueError, pattern, device_maps=maps)


@pytest.mark.parametrize(
    ("variable", "value", "cause"),
    [
        ("TENSORWIRE_TRANSPORTS", "pigeon", "pigeon.*shm"),
        ("TP_SOCKET_IFNAME", "absent0", "TP_SOCKET_IFNAME.*absent0"),
        ("TENSORWIRE_SECRET", "only one has it", "secret"),
    ],
)
@on_workers(3)
def test_one_workers_bad_setting_is_raised_by_all(worker, variable, value, cause):
    if worker.rank == 1:
        os.environ[variable] = value
    refused(worker, (RuntimeError, ValueError), cause)
    os.environ.pop(variable, None)
    os.environ["TENSORWIRE_SECRET"] = "all have it"
    worker.folder /= "again"
    worker.folder.mkdir(exist_ok=True)
    worker.init()
    assert rpc.rpc_sync("worker1", echo, args=(1,)) == 1
    rpc.shutdown()


@on_workers(1)
def test_what_the_backend_lacks_is_named(worker):
    options = worker.options()
    options.num_worker_threads = 0
    refused(worker, ValueError, "num_worker_threads must be positive", options=options)
    worker.size = None
    worker.folder /= "again"
    worker.folder.mkdir()
    refused(worker, ValueError, "no dynamic groups")


@pytest.mark.parametrize(
    ("option", "value"),
    [
        ("num_worker_threads", "8"),
        ("num_worker_threads", 8.0),
        ("rpc_timeout", "60s"),
        ("rpc_timeout", timedelta(minutes=1)),
        ("rpc_timeout", float("inf")),
        ("rpc_timeout", -1),
        ("init_method", Path("store")),
        ("devices", "cuda:0"),
        ("device_maps", {0: 1}),
        ("device_maps", {"worker1": {"gpu0": 1}}),
    ],
)
def test_an_option_in_the_wrong_form_is_named(option, value):
    with pytest.raises((TypeError, ValueError, RuntimeError), match=f"^`{option}` must be"):
        tensorwire_torch.BackendOptions(**{option: value})


@on_workers(1)
def test_a_port_alone_is_no_address(worker):
    refused(worker, TypeError, "`listen` must be", listen=7400)


def seats(maps, own_devices=(), other_devices=()):
    return [Seat("a", 2, list(own_devices), maps), Seat("b", 4, list(other_devices), {})]


@pytest.mark.parametrize(
    ("given", "fault"),
    [
        (seats({"b": {"cuda:2": "cuda:0"}}), "a has no cuda:2: it sees 2 GPUs"),
        (seats({"b": {"cuda:0": "cuda:4"}}), "b has no cuda:4: it sees 4 GPUs"),
        (seats({"b": {"cuda": "cuda:0"}}), "cuda is neither the cpu nor a CUDA device with an"),
        (seats({"c": {"cuda:0": "cuda:0"}}), "a has a device map for 'c', but no worker has"),
        (seats({"b": {"cuda:0": "cuda:3", "cuda:1": "cuda:3"}}), "one to one"),
        (seats({"b": {"cuda:0": "cuda:3"}}, ["cuda:1"]), "cuda:0 is not among the `devices` of a"),
        (seats({"b": {"cuda:0": "cuda:3"}}, [], ["cuda:1"]), "cuda:3 is not among the `devices`"),
        (seats({}, ["cuda:1", "cuda:1"]), "a lists cuda:1 twice"),
        (seats({}, ["cuda:7"]), "a has no cuda:7"),
    ],
)
def test_each_fault_of_a_map_names_its_worker_and_device(given, fault):
    (found,) = faults(given)
    assert fault in found


def test_a_map_gives_both_ends_their_devices():
    a, b = seats({"b": {"cuda:1": "cuda:3", "cpu": "cuda:0"}})
    cpu, gpus = torch.device("cpu"), [torch.device("cuda", index) for index in range(4)]
    assert not list(faults([a, b]))
    assert reply_map(a, b) == {gpus[3]: gpus[1], gpus[0]: cpu}
    assert devices_of(a, [a, b]) == [gpus[1]]
    assert devices_of(b, [a, b]) == [gpus[0], gpus[3]]
