"""Each release's examples, as git history has them, build and pass on today's library."""

import json
import random
import re
import shutil
import sys

import pytest
from builds import TODAY, address_of

CONTENT = random.Random(1).randbytes(3_000_000)


@pytest.fixture
def example(release, tmp_path):
    """Builds the example that is one file of this name, or a folder."""

    def build(name):
        examples = release.source / "examples"
        # One unit, so that the headers are read once.
        unit = tmp_path / f"{name}.cpp"
        sources = [*examples.glob(f"{name}.cpp"), *examples.glob(f"{name}/*.cpp")]
        unit.write_text("".join(f'#include "{source}"\n' for source in sources))
        return TODAY.compile([unit], tmp_path / name)

    return build


def converse(listening, dialling):
    """The output of two programs, the second of which takes the first's address for `...`."""
    with TODAY.start(*listening) as server:
        address = address_of(server)
        client = TODAY.run(*(address if word is ... else word for word in dialling))
        return server.output(), client


def test_client_and_server(example):
    printed, _ = converse([example("server"), "127.0.0.1:0"], [example("client"), ...])
    assert printed == "step 7: 1 2 3 4\n"


def test_send_files_and_receive_files(example, tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "weights").write_bytes(CONTENT)
    converse(
        [example("receive_files"), "127.0.0.1:0", tmp_path / "out"],
        [example("send_files"), ..., tmp_path / "weights"],
    )
    assert (tmp_path / "out/weights").read_bytes() == CONTENT


def test_kv_cache(example):
    program = example("kv_cache")
    decode, prefill = converse([program, "decode", "127.0.0.1:0"], [program, "prefill", ...])
    assert "request 2: all 8 pages are intact" in decode
    assert "the rest of request 1: revoked" in prefill


def test_parameter_server(example):
    output = TODAY.run(example("parameter_server"), "demo", "--workers", 2, "--steps", 100)
    losses = [float(loss) for loss in re.findall(r"step \d+: loss (\S+)", output)]
    assert losses[-1] < losses[0]


def test_gpu_kernels_builds_and_says_why_there_is_no_gpu(release, tmp_path):
    if not shutil.which("nvcc"):
        pytest.skip("this example needs nvcc, from the CUDA Toolkit")
    source = release.source / "examples/gpu_kernels.cu"
    program = TODAY.compile([source], tmp_path / "gpu_kernels", compiler=["nvcc"])
    # The stand-in driver runs no kernel.
    hidden = {"LD_LIBRARY_PATH": "", "CUDA_VISIBLE_DEVICES": "-1"}
    with TODAY.start(program, "consume", "127.0.0.1:0", **hidden) as process:
        result = process.wait()
    assert result.returncode == 1
    assert "CUDA" in result.stderr


def test_send_checkpoint(release, tmp_path):
    entry = {"dtype": "BF16", "shape": [1500, 1000], "data_offsets": [0, len(CONTENT)]}
    header = json.dumps({"weights": entry}).encode()
    checkpoint, copy = tmp_path / "model.safetensors", tmp_path / "copy.safetensors"
    checkpoint.write_bytes(len(header).to_bytes(8, "little") + header + CONTENT)
    program = [sys.executable, release.source / "examples/send_checkpoint.py"]
    converse([*program, "receive", "127.0.0.1:0", copy], [*program, "send", ..., checkpoint])
    assert copy.read_bytes() == checkpoint.read_bytes()


def test_torch_parameter_server(release, torch_backend):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    torchrun += ["--local-addr=127.0.0.1", "--nproc-per-node=2"]
    program = release.source / "examples/torch_parameter_server.py"
    output = TODAY.run(*torchrun, program, PYTHONPATH=torch_backend)
    assert "trainer1 took 150 steps, over shm" in output
    before, after = map(float, re.search(r"loss from (\S+) to (\S+)", output).groups())
    assert after < before / 2


def test_every_example_has_a_test_here(release):
    names = {path.stem for path in (release.source / "examples").iterdir()}
    tests = " ".join(name for name in globals() if name.startswith("test_"))
    assert {name for name in names if name not in tests} == {"meson", "file_transfer"}
