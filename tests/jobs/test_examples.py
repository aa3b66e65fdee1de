"""The examples that run a real model. They fetch distilgpt2 from Hugging Face once."""

import contextlib
import os
import subprocess
import sys
import threading
from pathlib import Path

import pytest
from huggingface_hub import snapshot_download

EXAMPLES = Path(__file__).parents[2] / "examples"
PATIENCE = 180


@pytest.fixture(scope="module", autouse=True)
def _model():
    try:
        snapshot_download(
            "distilbert/distilgpt2", allow_patterns=["*.json", "*.txt", "model.safet*"]
        )
    except OSError as error:
        pytest.skip(f"distilgpt2 cannot be downloaded: {error}")


@pytest.fixture
def start():
    with contextlib.ExitStack() as stack:

        def start_example(name, *arguments):
            process = subprocess.Popen(
                [sys.executable, EXAMPLES / name, *arguments],
                stdout=subprocess.PIPE,
                text=True,
                env=os.environ | {"HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"},
            )
            stack.enter_context(process)
            stack.callback(process.kill)
            watchdog = threading.Timer(PATIENCE, process.kill)
            watchdog.start()
            stack.callback(watchdog.cancel)
            return process

        yield start_example


def test_workers_join_and_die_and_never_see_half_an_update(start):
    trainer = start("weight_sync.py", "trainer", "127.0.0.1:0", "--steps=1000")
    address = trainer.stdout.readline().split()[-1]
    first = start("weight_sync.py", "worker", address)
    seen = [first.stdout.readline() for _ in range(2)]
    second = start("weight_sync.py", "worker", address)
    seen.append(second.stdout.readline())
    first.kill()
    seen += [second.stdout.readline() for _ in range(3)]
    last = max(int(line.split()[0]) for line in seen)
    trained = [trainer.stdout.readline() for _ in range(last + 1)]
    assert set(seen) <= set(trained)
    assert len({line.split()[1] for line in trained}) == len(trained)


def test_a_decoder_writes_what_one_process_would(start):
    prompt = (
        "--prompt=" + "A cache of keys and values lies in blocks, which cross a pipe. " * 3 + "Then"
    )
    prefill = start("prefill_decode.py", "prefill", "127.0.0.1:0")
    alone = start("prefill_decode.py", "alone", prompt)
    decoder = start("prefill_decode.py", "decode", prefill.stdout.readline().split()[-1], prompt)
    text = decoder.stdout.read()
    assert text == alone.stdout.read()
    assert len(text) > len(prompt) + 20
    assert (prefill.wait(), decoder.wait()) == (0, 0)
