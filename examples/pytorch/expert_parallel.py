#!/usr/bin/env python3
"""Trains a small model with its experts shared out among the ranks, and the rest under DDP.

    torchrun --standalone --nproc-per-node 2 examples/pytorch/expert_parallel.py

Each rank also trains the whole model alone on all the tokens, and the run fails if the two losses differ. With no GPU
it runs on the CPU. With fewer GPUs than ranks they share, which checks the results and says nothing about speed.
"""

import argparse
import os
import sys
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

import fusewire
from fusewire.distributed import ExpertParallel, exclude_from_data_parallel

EXPERTS, TOP_K, HIDDEN, INNER, TOKENS = 8, 2, 128, 64, 64
# The ranks round their sums to BF16 before they are added, so the losses are not quite the same.
TOLERANCE = 0.01


class Block(torch.nn.Module):
    def __init__(self, experts: torch.nn.Module) -> None:
        super().__init__()
        self.router, self.experts = torch.nn.Linear(HIDDEN, EXPERTS), experts

    def forward(self, x: Tensor) -> Tensor:
        gates, ids = fusewire.route(self.router(x), TOP_K, renormalize=True)
        with torch.autocast(x.device.type, torch.bfloat16):
            return x + self.experts(x, ids, gates)


def trainer(model: torch.nn.Module) -> Callable[[Tensor], Tensor]:
    """Gives a function that takes a step, and returns the loss before it. The task is to halve each token."""
    # A `foreach` step takes DTensors or plain tensors, but not both in one group.
    parameters = dict(model.named_parameters())
    groups = [[value for name, value in parameters.items() if ("experts" in name) == kind] for kind in (True, False)]
    optimizer = torch.optim.SGD([{"params": group} for group in groups], lr=40.0)

    def step(x: Tensor) -> Tensor:
        loss = torch.nn.functional.mse_loss(model(x), x / 2)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step


def join() -> torch.device:
    if not torch.cuda.is_available():
        dist.init_process_group("gloo")
        return torch.device("cpu")
    if int(os.environ["LOCAL_WORLD_SIZE"]) > torch.cuda.device_count():
        # NCCL lets ranks share a GPU only if it takes them for different hosts.
        os.environ.update(NCCL_HOSTID=f"rank{os.environ['RANK']}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    torch.cuda.set_device(device)
    dist.init_process_group("nccl", device_id=device)
    return device


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=12)
    parser.add_argument("--chunks", type=int, default=1, help="overlap one chunk's exchange with another's products")
    parser.add_argument("--capacity", type=int, help="the tokens that a rank may send to another in each chunk")
    parser.add_argument("--send-fp8", action="store_true", help="send the tokens in FP8")
    options = parser.parse_args()
    if "RANK" not in os.environ:
        parser.error("start this with torchrun")
    device = join()
    rank, ranks = dist.get_rank(), dist.get_world_size()

    torch.manual_seed(0)
    exchange = {"chunks": options.chunks, "capacity": options.capacity, "send_fp8": options.send_fp8}
    whole = Block(fusewire.nn.Experts(EXPERTS, HIDDEN, INNER, device=device, dtype=torch.float32)).to(device)
    shared = Block(ExpertParallel(EXPERTS, HIDDEN, INNER, TOP_K, device=device, dtype=torch.float32, **exchange)).to(
        device
    )
    shared.load_state_dict(whole.state_dict())
    exclude_from_data_parallel(shared)
    step_alone, step_together = trainer(whole), trainer(DistributedDataParallel(shared))

    worst, batch = 0.0, torch.randn(ranks, TOKENS, HIDDEN).to(device)
    for step in range(options.steps):
        alone, together = step_alone(batch), step_together(batch[rank]) / ranks
        dist.all_reduce(together)
        worst = max(float((together / alone - 1).abs().nan_to_num(1.0)), worst)
        if rank == 0:
            print(f"step {step}: loss {together:.4f} on {ranks} ranks, {alone:.4f} on one", flush=True)
    shared.experts.check_overflow()
    dist.destroy_process_group()
    if worst > TOLERANCE:
        sys.exit(f"the losses differ by {worst:.1%}")


if __name__ == "__main__":
    main()
