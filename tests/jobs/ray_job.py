"""Prints a word for each thing that holds."""

import os
import signal
import time
import weakref

import pytest
import ray
import tensorwire
import torch
from ray.experimental import set_target_for_ref
from ray.experimental.rdt.util import get_tensor_transport_manager

tensorwire.ray.register()


@ray.remote(num_cpus=0, enable_tensor_transport=True)
class Actor:
    @ray.method(tensor_transport="tensorwire")
    def make(self, elements):
        weight = torch.arange(elements, dtype=torch.float32)
        self.made = weakref.ref(weight)
        odd = torch.ones(3, 2, dtype=torch.bfloat16).t()
        return {"weight": weight, "view": weight.view(-1, 2), "odd": odd, "step": 7}

    @ray.method(tensor_transport="tensorwire")
    def make_nothing(self):
        return "plain"

    @ray.method(tensor_transport="tensorwire")
    def make_unusual(self, sparse):
        tensorwire.ray.register()
        return torch.eye(2).to_sparse() if sparse else torch.tensor([1j], requires_grad=True).conj()

    def check(self, tree):
        weight = tree["weight"]
        assert torch.equal(weight, torch.arange(len(weight), dtype=torch.float32))
        assert tree["view"].data_ptr() == weight.data_ptr()
        assert torch.equal(tree["odd"], torch.ones(2, 3, dtype=torch.bfloat16))
        return tree["step"]

    def echo(self, value):
        return value

    def holds_it(self):
        return self.made() is not None

    def pid(self):
        return os.getpid()

    def abort(self):
        transport = get_tensor_transport_manager("TENSORWIRE")
        fetches = list(transport._fetches)
        for name in fetches:
            transport.abort_transport(name, None)
        return bool(fetches)

    def kill_in_mid_transfer(self, victim):
        """The read has been started by then."""
        complete = tensorwire._node.complete_transfer

        async def kill_then_wait(operation):
            os.kill(victim, signal.SIGKILL)
            await complete(operation)

        tensorwire._node.complete_transfer = kill_then_wait


def eventually(condition):
    end = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < end
        time.sleep(0.05)


def main():
    ray.init(num_cpus=2, include_dashboard=False, log_to_driver=False, object_store_memory=10**8)
    tensorwire.ray.register()
    sender, receiver = Actor.remote(), Actor.remote()

    tree = sender.make.remote(1 << 20)
    assert ray.get(receiver.check.remote(tree)) == 7
    assert ray.get(receiver.echo.remote(sender.make_nothing.remote())) == "plain"
    assert ray.get(tree)["weight"][-1] == (1 << 20) - 1
    targets = [torch.zeros(4), torch.zeros(2, 2), torch.zeros(2, 3, dtype=torch.bfloat16)]
    small = sender.make.remote(4)
    set_target_for_ref(small, targets)
    assert ray.get(small)["weight"].data_ptr() == targets[0].data_ptr()
    assert targets[1].tolist() == [[0, 1], [2, 3]]
    unusual = ray.get(sender.make_unusual.remote(False))
    assert (unusual.tolist(), unusual.requires_grad) == ([-1j], True)
    with pytest.raises(Exception, match="cannot cross"):
        ray.get(sender.make_unusual.remote(True))
    print("passes")

    assert ray.get(sender.holds_it.remote())
    del tree, small
    eventually(lambda: not ray.get(sender.holds_it.remote()))
    print("collects")

    victim = ray.get(sender.pid.remote())
    tree = sender.make.remote(1 << 26)
    ray.wait([tree])
    os.kill(victim, signal.SIGSTOP)
    stuck = receiver.check.remote(tree)
    aborter = receiver.abort.options(concurrency_group="_ray_system_error")
    eventually(lambda: ray.get(aborter.remote()))
    with pytest.raises(ray.exceptions.RayError, match="cancelled"):
        ray.get(stuck, timeout=20)
    os.kill(victim, signal.SIGCONT)
    print("aborts")

    ray.get(receiver.kill_in_mid_transfer.remote(victim))
    with pytest.raises(ray.exceptions.RayError, match="a fetch from the node"):
        ray.get(receiver.check.remote(tree), timeout=20)
    assert ray.get(receiver.echo.remote("alive"), timeout=20) == "alive"
    print("outlives")


if __name__ == "__main__":
    main()
