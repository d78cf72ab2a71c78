"""Reads a DCP checkpoint from S3, beside downloading the same bytes and DCP's own fsspec reader. It prints JSON.

    python -m benchmarks.object_store CHECKPOINT

The store is SeaweedFS on loopback; its `weed` must be on PATH (conda-forge has it, as `seaweedfs`). Each contender runs
in a new process, whose time includes its imports. Linux only.
"""

import argparse
import hashlib
import json
import os
import re
import secrets
import socket
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from pathlib import Path
from shutil import which

from benchmarks import measure

SOURCE, DEST = "s3://bench/source", "s3://bench/result.safetensors"
BLOCK = 8 << 20


def convert(source=SOURCE, dest=DEST):
    """unshard convert, S3 to S3"""
    import unshard

    unshard.convert(source, dest, part="all", overwrite=True)


def verify():
    """unshard verify"""
    import unshard

    if not unshard.verify(SOURCE):
        sys.exit("The checkpoint is damaged.")


def download():
    """bare download, 8 ranges at a time"""
    import s3fs

    fs = s3fs.S3FileSystem()
    files = fs.find(SOURCE, detail=True)
    blocks = [(name, at) for name, info in files.items() for at in range(0, info["size"], BLOCK)]
    with ThreadPoolExecutor(8) as pool:
        received = sum(pool.map(lambda b: len(fs.cat_file(b[0], start=b[1], end=b[1] + BLOCK)), blocks))
    assert received == sum(info["size"] for info in files.values())


def load_with_dcp():
    """DCP's fsspec reader"""
    import torch
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint._fsspec_filesystem import FsspecReader

    entries = FsspecReader(SOURCE).read_metadata().state_dict_metadata
    tensors = {name: entry for name, entry in entries.items() if isinstance(entry, dcp.TensorStorageMetadata)}
    state = {name: torch.empty(entry.size, dtype=entry.properties.dtype) for name, entry in tensors.items()}
    dcp.load(state, storage_reader=FsspecReader(SOURCE), no_dist=True)


CONTENDERS = {contender.__name__: contender for contender in (verify, download, load_with_dcp, convert)}
REPEATED = ("verify", "download")  # the others take long


def is_available():
    return bool(which("weed") and find_spec("s3fs"))


def run(name):
    """Seconds, and the peak of resident memory in bytes."""
    started = time.perf_counter()
    ended = subprocess.run([sys.executable, "-m", __spec__.name, "--run", name], capture_output=True, text=True)
    if ended.returncode:
        sys.exit(f"{name} failed:\n{ended.stderr}")
    return time.perf_counter() - started, int(ended.stdout.split()[-1])


def peak_memory():
    """Unlike getrusage, this does not count what the parent had before the exec."""
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def free_ports(count):
    with ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


@contextmanager
def seaweed(folder):
    """Starts the store, and points this process and its children at it."""
    key, secret = "bench", secrets.token_hex(16)
    identity = {"name": key, "credentials": [{"accessKey": key, "secretKey": secret}], "actions": ["Admin"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    names = [f"{service}.port{kind}" for service in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")]
    flags = dict(zip(names, free_ports(len(names)), strict=True))
    flags |= {"ip": "127.0.0.1", "ip.bind": "127.0.0.1", "s3.ip.bind": "127.0.0.1", "master.telemetry": "false"}
    flags |= {"dir": folder, "s3": "true", "s3.config": folder / "s3.json", "s3.port.iceberg": 0}
    flags |= {"s3.localSocket": folder / "s3.sock", "filer.localSocket": folder / "filer.sock"}
    flags |= {"master.volumeSizeLimitMB": 1024, "volume.max": 100}
    endpoint = f"http://127.0.0.1:{flags['s3.port']}"
    for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_"))]:
        del os.environ[name]
    os.environ.update(AWS_ACCESS_KEY_ID=key, AWS_SECRET_ACCESS_KEY=secret, AWS_DEFAULT_REGION="us-east-1")
    os.environ.update(AWS_ENDPOINT_URL=endpoint, AWS_EC2_METADATA_DISABLED="true")
    line = ["weed", f"-logdir={folder}", "server", *(f"-{name}={value}" for name, value in flags.items())]
    with (folder / "log").open("w") as log, subprocess.Popen(line, cwd=folder, stdout=log, stderr=log) as server:
        try:
            wait_for(flags["s3.port"], server, folder / "log")
            yield
        finally:
            server.kill()


def wait_for(port, server, log):
    deadline = time.monotonic() + 120
    while server.poll() is None and time.monotonic() < deadline:
        with socket.socket() as probe:
            if probe.connect_ex(("127.0.0.1", port)) == 0:
                return
        time.sleep(0.2)
    sys.exit(f"SeaweedFS did not start:\n{log.read_text()[-2000:]}")


def digest(file):
    with file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def compare(checkpoint, runs):
    import s3fs

    files = [path for path in checkpoint.iterdir() if path.is_file()]
    with tempfile.TemporaryDirectory() as scratch, seaweed(Path(scratch)):
        fs = s3fs.S3FileSystem()
        fs.mkdir("bench")
        for path in files:
            fs.put_file(str(path), f"{SOURCE}/{path.name}")
        samples = {name: [] for name in CONTENDERS}
        for number in range(runs):
            for name in CONTENDERS if number == 0 else REPEATED:
                samples[name].append(run(name))
        convert(checkpoint, local := Path(scratch) / "local.safetensors")
        if digest(fs.open(DEST)) != digest(local.open("rb")):
            sys.exit("The result in the store differs from a local conversion.")
    return {CONTENDERS[name].__doc__: measure.summary(found) for name, found in samples.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checkpoint", type=Path, nargs="?", help="a local DCP folder")
    parser.add_argument("--repeat", type=int, default=3)
    parser.add_argument("--run", choices=CONTENDERS, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.run:
        CONTENDERS[arguments.run]()
        print(peak_memory())
    elif not arguments.checkpoint or not (arguments.checkpoint / ".metadata").is_file():
        parser.error("give a DCP folder")
    elif not is_available():
        parser.error("it needs s3fs, and SeaweedFS's `weed` on PATH")
    else:
        print(json.dumps({"S3": compare(arguments.checkpoint, arguments.repeat)}))


if __name__ == "__main__":
    main()
