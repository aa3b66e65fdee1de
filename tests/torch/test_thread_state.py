"""What a handler or a callback leaves on its thread is gone before the next one runs."""

import threading

import torch
from torch._subclasses import FakeTensorMode
from torch.distributed import autograd, rpc
from torch.overrides import BaseTorchFunctionMode
from workers import PATIENCE, on_workers

THREADS = 3
meeting = threading.Barrier(THREADS, timeout=PATIENCE)
entered = []


def enter(context):
    context.__enter__()
    entered.append(context)  # Some end when they are freed.


SPOILERS = {
    "grad": lambda: torch.set_grad_enabled(False),
    "inference": lambda: enter(torch.inference_mode()),
    "autocast": lambda: enter(torch.autocast("cpu", torch.half, cache_enabled=False)),
    "dispatch": lambda: enter(FakeTensorMode()),
    "function": lambda: enter(BaseTorchFunctionMode()),
    "device": lambda: torch.set_default_device("meta"),
    "hooks": lambda: enter(torch.autograd.graph.saved_tensors_hooks(torch.neg, torch.abs)),
    "denormals": lambda: torch.set_flush_denormal(True),
    "script": lambda: torch._C._set_graph_executor_optimize(False),
    "context": lambda: enter(autograd.context()),
}


def state():
    weight = torch.full((1, 1), -3.0, requires_grad=True)
    product = weight @ weight
    nesting = torch.autocast_increment_nesting()
    torch.autocast_decrement_nesting()
    return {
        "product": (type(product).__name__, str(product.dtype), str(product.device)),
        "saved": product.requires_grad and repr(product.grad_fn._saved_self.detach()),
        "inference": torch.is_inference_mode_enabled(),
        "autocast": (nesting, torch.is_autocast_cache_enabled(), torch.get_autocast_dtype("cpu")),
        "function modes": torch._C._len_torch_function_stack(),
        "default device": str(torch.get_default_device()),
        "denormal": repr(torch.tensor(1e-40) * 1),
        "script": torch._C._get_graph_executor_optimize(),
        "context": has_context(),
    }


def has_context():
    try:
        return autograd._current_context() is not None
    except RuntimeError:
        return False


def spoil(name):
    meeting.wait()
    SPOILERS[name]()


def look():
    meeting.wait()
    return state()


def on_several_threads(function, *arguments):
    return [rpc.rpc_async("worker0", function, args=arguments) for _ in range(THREADS)]


def assert_clean(name):
    # One thread polls while the others meet, so a few rounds are sure to use a spoilt one.
    for _ in range(3):
        assert torch.futures.wait_all(on_several_threads(look)) == [state()] * THREADS, name


@on_workers(1)
def test_a_handler_leaves_no_state_to_later_ones(worker):
    worker.init()
    for name in SPOILERS:
        torch.futures.wait_all(on_several_threads(spoil, name))
        assert_clean(name)
    rpc.shutdown()


attached = threading.Event()


def await_callbacks():
    assert attached.wait(PATIENCE)


@on_workers(1)
def test_a_callback_leaves_no_state_to_later_handlers(worker):
    worker.init()
    for name in SPOILERS:
        attached.clear()
        calls = on_several_threads(await_callbacks)
        callbacks = [call.then(lambda _, name=name: spoil(name)) for call in calls]
        attached.set()
        torch.futures.wait_all(callbacks)
        assert_clean(name)
    rpc.shutdown()
