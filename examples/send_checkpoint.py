"""Sends a safetensors checkpoint to another process, which saves it. Needs tqdm, but no PyTorch.

    python send_checkpoint.py receive 127.0.0.1:7400 copy.safetensors
    python send_checkpoint.py send 127.0.0.1:7400 model.safetensors

The first message holds the file's header. Each tensor follows with its name, dtype and shape.
"""

import argparse
import json
import mmap
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import tensorwire
from tqdm import tqdm  # type: ignore[import-untyped, unused-ignore]

TIMEOUT = 60
DTYPES = {
    "BOOL": "bool",
    "BF16": "bfloat16",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
    "F8_E8M0": "float8_e8m0fnu",
    "C64": "complex64",
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}


class Entry(NamedTuple):
    start: int
    end: int
    name: str
    dtype: str
    shape: tuple[int, ...]


def printable(text: str) -> str:
    """Escapes what a peer could use to control the terminal."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)


def parse_header(header: bytes) -> list[Entry]:
    """The tensors, in the order of their bytes."""
    entries = []
    try:
        for name, fields in json.loads(header).items():
            if name != "__metadata__":
                start, end = map(int, fields["data_offsets"])
                dtype, shape = DTYPES[fields["dtype"]], tuple(map(int, fields["shape"]))
                entries.append(Entry(start, end, name, dtype, shape))
    except Exception as error:
        raise ValueError(f"bad safetensors header: {type(error).__name__}: {error}") from error
    entries.sort()
    if [entry.start for entry in entries] != [0, *(entry.end for entry in entries)][:-1]:
        raise ValueError("bad safetensors header: the tensors overlap or leave gaps")
    return entries


def with_progress(entries: list[Entry]) -> Iterator[Entry]:
    with tqdm(total=entries[-1].end if entries else 0, unit="B", unit_scale=True) as bar:
        for entry in entries:
            bar.set_postfix_str(printable(entry.name), refresh=False)
            yield entry
            bar.update(entry.end - entry.start)


def send(context: tensorwire.Context, address: str, path: Path) -> None:
    with path.open("rb") as file:
        content = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
    data_start = 8 + int.from_bytes(content[:8], "little")
    if data_start > len(content):
        raise ValueError(f"{path} is not a safetensors file")
    header, data = bytes(content[8:data_start]), content[data_start:]
    entries = parse_header(header)
    with context.connect(address, timeout=TIMEOUT) as pipe:
        transport = next(one.name for one in pipe.paths() if one.active and one.kind == "transport")
        pipe.send(metadata=header, timeout=TIMEOUT)
        for start, end, name, dtype, shape in with_progress(entries):
            # A view of the mapped file: nothing is loaded first.
            tensor = tensorwire.Tensor(data[start:end], dtype=dtype, shape=shape)
            pipe.send({name: tensor}, timeout=TIMEOUT)
        # The receiver answers when the file is in place.
        pipe.recv(timeout=TIMEOUT)
        print(f"sent {len(entries)} tensors to {printable(pipe.peer_name)} over {transport}")


def receive(context: tensorwire.Context, address: str, path: Path) -> None:
    partial = path.with_name(path.name + ".partial")
    with context.listen(address) as listener:
        print(f"listening on {listener.address}", flush=True)
        pipe = listener.accept()
    with pipe:
        header = pipe.recv(timeout=TIMEOUT).metadata
        entries = parse_header(header)
        try:
            with partial.open("wb") as file:
                file.write(len(header).to_bytes(8, "little") + header)
                for start, end, name, dtype, shape in with_progress(entries):
                    # Look first, so that only the expected tensor is given memory.
                    coming = pipe.peek(timeout=TIMEOUT).tensors
                    layouts = [(one.name, one.dtype, one.shape, one.nbytes) for one in coming]
                    if layouts != [(name, dtype, shape, end - start)]:
                        raise ValueError(f"the peer did not send {name} as its header describes")
                    (tensor,) = pipe.recv(timeout=TIMEOUT).tensors
                    file.write(tensorwire.Tensor(tensor, dtype="uint8"))
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
        pipe.send(metadata=b"saved", timeout=TIMEOUT)
        print(f"saved {len(entries)} tensors from {printable(pipe.peer_name)} to {path}")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("role", choices=("send", "receive"))
    parser.add_argument("address", help="HOST:PORT or unix:PATH")
    parser.add_argument("file", type=Path)
    arguments = parser.parse_args()
    act = send if arguments.role == "send" else receive
    try:
        with tensorwire.Context() as context:
            act(context, arguments.address, arguments.file)
    except (tensorwire.Error, OSError, ValueError) as error:
        sys.exit(f"send_checkpoint: {printable(str(error))}")
    except MemoryError:
        sys.exit("send_checkpoint: out of memory")


if __name__ == "__main__":
    main()
