"""Four ranks on this machine, which talk over loopback: by gloo, or by NCCL, for which they share one GPU."""

import functools
import multiprocessing
import os
import tempfile
from collections.abc import Callable
from concurrent import futures
from datetime import timedelta

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

RANKS = 4
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}
# It covers the compiles of a first call.
TIMEOUT = timedelta(minutes=3)


class Ranks:
    def __init__(self, device: str) -> None:
        # The server imports the package once for all. It can fork only if nothing has started CUDA to look for it.
        os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["fusewire.distributed", "pytest", "torch.distributed.checkpoint.state_dict"])
        self.folder = tempfile.TemporaryDirectory()
        self.processes = [
            futures.ProcessPoolExecutor(1, context, _join, (device, rank, self.folder.name)) for rank in range(RANKS)
        ]

    def run(self, function: Callable[..., None], **arguments: object) -> None:
        """Calls `function` on every rank, and raises the first failure."""
        calls = [process.submit(_seeded, function, arguments) for process in self.processes]
        for call in futures.as_completed(calls, TIMEOUT.total_seconds()):
            call.result()

    def close(self) -> None:
        """After a failure, some ranks may still wait for the one that failed."""
        for process in self.processes:
            for worker in process._processes.values():
                worker.kill()
            process.shutdown()
        self.folder.cleanup()


def _join(device: str, rank: int, folder: str) -> None:
    # NCCL refuses two ranks on one GPU unless it takes them for two hosts.
    os.environ.update(LOOPBACK, NCCL_HOSTID=f"rank{rank}", LOCAL_RANK="0")
    torch.set_num_threads(1)
    backend = "nccl" if device == "cuda" else "gloo"
    dist.init_process_group(backend, f"file://{folder}/store", TIMEOUT, RANKS, rank)


def _seeded(function: Callable[..., None], arguments: dict[str, object]) -> None:
    torch.manual_seed(0)
    torch.use_deterministic_algorithms(True, warn_only=True)
    function(**arguments)


@functools.cache
def grid(device: str, size: int) -> DeviceMesh:
    """The ranks as replicas of a group of `size`."""
    return init_device_mesh(device, (RANKS // size, size), mesh_dim_names=("replicas", "experts"))
