"""Experts across ranks, against the same layer on one. Every test here runs on each of four ranks."""

import copy
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformers
from torch import Tensor
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import fusewire
from common import BF16_ERROR, FP8_ERROR, assert_near, choices, normal
from fusewire.distributed import ExpertParallel, exclude_from_data_parallel
from ranks import RANKS, grid

pytestmark = pytest.mark.ranks

COUNT, HIDDEN, INNER, TOP_K = 8, 128, 128, 2
# The tokens of each rank, and how many of the first experts they choose from.
BATCHES = {
    "equal": ([12, 12, 12, 12], COUNT),
    "unequal": ([1, 30, 7, 2], COUNT),
    "an empty rank": ([9, 0, 0, 14], COUNT),
    "all to one rank": ([12, 5, 9, 12], 2),
    "no tokens at all": ([0, 0, 0, 0], COUNT),
}


def layers(device: str, size: int, exchange: dict[str, object], **options: object) -> list[fusewire.nn.Experts]:
    """A layer on this rank alone, and the same on a group of `size`."""
    whole = fusewire.nn.Experts(COUNT, HIDDEN, INNER, device=device, **options)
    group = grid(device, size)["experts"].get_group()
    shared = ExpertParallel(COUNT, HIDDEN, INNER, TOP_K, group=group, device=device, **exchange, **options)
    shared.load_state_dict(whole.state_dict())
    return [whole, shared]


def batch(device: str, tokens: int, chosen: int = COUNT) -> list[Tensor]:
    return [normal(device, tokens, HIDDEN), *choices(device, tokens, TOP_K, chosen)]


def gathered(tensor: Tensor) -> Tensor:
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def assert_same_layer(device: str, whole: torch.nn.Module, shared: ExpertParallel, error: float, call: object) -> None:
    """Compares the output and all gradients, on every kind of batch."""
    for name, (sizes, chosen) in BATCHES.items():
        sizes, rank = sizes[: shared.mesh.size()], shared.mesh.get_local_rank()
        (x, ids, gates), dy = batch(device, sum(sizes), chosen), normal(device, sum(sizes), HIDDEN).detach()
        ids[1::5, 0], ids[2::7, 1] = -1, COUNT
        own = slice(sum(sizes[:rank]), sum(sizes[: rank + 1]))
        y, own_y = whole(x, ids, gates), call(x[own], ids[own], gates[own])
        wanted = y, *torch.autograd.grad(y, [x, gates, *whole.parameters()], dy)
        got = torch.autograd.grad(own_y, [x, gates, *shared.parameters()], dy[own])
        with torch.no_grad():
            served = shared(x[own], ids[own], gates[own])
        pairs = [(own_y, y[own]), (served, y[own]), (got[0][own], wanted[1][own]), (got[1][own], wanted[2][own])]
        for index, pair in enumerate([*pairs, *zip(map(gathered, got[2:]), wanted[3:], strict=True)]):
            assert_near(*pair, error, f"{name}: result {index}")


@pytest.mark.parametrize("exchange", [{}, {"chunks": 3, "sm_budget": 116}, {"capacity": 15, "chunks": 2}], ids=str)
@pytest.mark.parametrize("size", [2, 4])
def test_output_and_gradients_are_those_of_one_rank(device: str, size: int, exchange: dict[str, object]) -> None:
    whole, shared = layers(device, size, exchange)
    assert_same_layer(device, whole, shared, BF16_ERROR, shared)
    shared.check_overflow()


@pytest.mark.parametrize("precision", [None, "fp8"])
def test_tokens_sent_in_fp8(device: str, precision: str | None) -> None:
    whole, shared = layers(device, 4, {"send_fp8": True}, precision=precision)
    assert_same_layer(device, whole, shared, 2 * FP8_ERROR, shared)


def test_biases_and_activation_checkpointing(device: str) -> None:
    whole, shared = layers(device, 2, {"chunks": 2}, bias=True)
    assert_same_layer(device, whole, shared, BF16_ERROR, partial(checkpoint, shared, use_reentrant=False))


def test_a_rank_whose_tokens_need_no_gradient_takes_part(device: str) -> None:
    _, shared = layers(device, 4, {})
    x, ids, gates = batch(device, 6)
    inputs = (x, ids, gates) if dist.get_rank() else (x[:0].detach(), ids[:0], gates[:0].detach())
    shared(*inputs).sum().backward()
    assert (x.grad is None) == (dist.get_rank() == 0) and shared.down_proj.grad.full_tensor().any()


def test_one_chunk_is_exchanged_while_another_is_multiplied(device: str) -> None:
    (_, shared), order, exchange = layers(device, 2, {"chunks": 2}), [], dist.all_to_all_single

    def logged(out: Tensor, *arguments: object, **options: object) -> object:
        work = exchange(out, *arguments, **options)
        # Gates and ids travel beside the tokens.
        log = order.append if out.shape[1] >= HIDDEN else len
        log("start")
        return mock.Mock(wait=lambda: (log("wait"), work.wait()))

    with mock.patch.object(dist, "all_to_all_single", logged):
        shared(*batch(device, 8)).sum().backward()
    # The products of a chunk lie between a wait and the next start.
    assert order == 2 * ["start", "start", "wait", "start", "wait", "start", "wait", "wait"]


@pytest.mark.parametrize("send_fp8, each", [(False, 57504), (True, 50592)])
@pytest.mark.parametrize("device", ["cpu"])
def test_the_bytes_that_the_manual_gives_for_deepseeks_tokens(device: str, send_fp8: bool, each: int) -> None:
    shared, rank, sent = ExpertParallel(256, 7168, 1, 8, send_fp8=send_fp8, device=device), dist.get_rank(), []
    x, (ids, gates), exchange = normal(device, 64, 7168), choices(device, 64, 8, 256), dist.all_to_all_single

    def counted(
        out: Tensor, rows: Tensor, received: list[int], own: list[int], *rest: object, **options: object
    ) -> object:
        sent.append((len(rows) - own[rank]) * rows.shape[1] * rows.itemsize)
        return exchange(out, rows, received, own, *rest, **options)

    with mock.patch.object(dist, "all_to_all_single", counted):
        shared(x, ids, gates).sum().backward()
    everyone = torch.tensor(sum(sent))
    dist.all_reduce(everyone)
    packets = sum(len(set(owners) - {other}) for owners in (ids // 64).tolist() for other in range(RANKS))
    print(f"{packets / 256:.2f} packets and {everyone / 256:.0f} bytes for each token")
    assert everyone == packets * each


def test_an_overflow_is_reported_on_every_rank(device: str) -> None:
    whole, shared = layers(device, 4, {"capacity": 5})
    x, ids, gates = batch(device, 8 if dist.get_rank() == 1 else 5, chosen=2)
    y = shared(x, ids, gates)
    assert_near(y[:5], whole(x, ids, gates)[:5])
    assert not y[5:].any()
    with pytest.raises(OverflowError, match="^capacity is 5, and 3 tokens"):
        shared.check_overflow()
    shared.check_overflow()


@pytest.mark.parametrize("device", [pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_fixed_capacity_never_synchronises(device: str) -> None:
    (_, shared), inputs = layers(device, 2, {"capacity": 8, "chunks": 2}), batch(device, 16)
    shared(*inputs).sum().backward()
    torch.cuda.set_sync_debug_mode("error")
    try:
        shared(*inputs).sum().backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_every_rank_is_told_what_they_disagree_on(device: str) -> None:
    make, is_odd = partial(ExpertParallel, device=device), dist.get_rank() == 2
    with pytest.raises(ValueError, match="^num_experts is 6, which 4 ranks cannot share evenly"):
        make(6, HIDDEN, INNER, TOP_K)
    with pytest.raises(ValueError, match="^hidden_size is 128 on rank 0, but 64 on rank 2"):
        make(COUNT, 64 if is_odd else HIDDEN, INNER, TOP_K)
    with pytest.raises(ValueError, match="^activation is .*'halves'.* on rank 0, but .*'none'.* on rank 2"):
        make(COUNT, HIDDEN, INNER, TOP_K, activation=fusewire.Activation(gate="none" if is_odd else "halves"))
    with pytest.raises(ValueError, match="^precision is None on rank 0, but fp6 on rank 2"):
        make(COUNT, HIDDEN, INNER, TOP_K, precision="fp6" if is_odd else None)

    x, ids, gates = batch(device, 5)
    for capacity in (None, 8):
        shared = make(COUNT, HIDDEN, INNER, TOP_K, capacity=capacity)
        with pytest.raises(ValueError, match=r"^x has the shape \[5, 64\]" if is_odd else "on rank 2"):
            shared(x[:, :64] if is_odd else x, ids, gates)
        with pytest.raises(TypeError if is_odd else ValueError, match="^ids is" if is_odd else "on rank 2"):
            shared(x, ids.float() if is_odd else ids, gates)
        with torch.set_grad_enabled(not is_odd), pytest.raises(ValueError, match="without gradients on rank 2"):
            shared(x, ids, gates)
        assert shared(x, ids, gates).isfinite().all()


def test_ranks_that_are_seeded_alike_draw_different_experts(device: str) -> None:
    shared = ExpertParallel(COUNT, HIDDEN, INNER, TOP_K, device="meta").to_empty(device=device)
    shared.reset_parameters()
    weights = shared.down_proj.full_tensor().flatten(1).float()
    assert len(weights.unique(dim=0)) == COUNT and weights.abs().max() <= 1.01 * INNER**-0.5


@pytest.mark.parametrize("sharding", ["experts", "fsdp"])
def test_sharded_weights_are_cast_once_in_each_call(device: str, sharding: str) -> None:
    whole, shared = layers(device, 2, {"chunks": 2}, precision="fp8")
    layer = shared if sharding == "experts" else fully_shard(whole, mesh=grid(device, RANKS)["experts"])
    inputs = batch(device, 8)
    with mock.patch.object(fusewire._native, "cast_fp8", wraps=fusewire._native.cast_fp8) as cast:
        (before := layer(*inputs)).sum().backward()
        assert cast.call_count == 2
    # A checkpoint is loaded in this way, which raises no version of the parameter.
    layer.state_dict()["down_proj"].to_local().neg_()
    assert torch.equal(layer(*inputs), -before)


class Block(torch.nn.Module):
    def __init__(self, experts: torch.nn.Module, device: str) -> None:
        super().__init__()
        self.router, self.experts = torch.nn.Linear(HIDDEN, COUNT, device=device), experts

    def forward(self, x: Tensor) -> Tensor:
        gates, ids = fusewire.route(self.router(x.float()), TOP_K)
        return self.experts(x, ids, gates)


@pytest.mark.parametrize("way", ["ddp", "fsdp", "fsdp over replicas", "fsdp alone"])
def test_data_parallelism_gives_the_gradients_of_the_mean_loss(device: str, way: str) -> None:
    mesh = grid(device, 2 if way == "fsdp over replicas" else RANKS)
    whole = Block(fusewire.nn.Experts(COUNT, HIDDEN, INNER, device=device), device)
    model = Block(ExpertParallel(COUNT, HIDDEN, INNER, TOP_K, group=mesh["experts"], device=device), device)
    model = copy.deepcopy(whole) if way == "fsdp alone" else model
    model.load_state_dict(whole.state_dict())
    experts, everyone = exclude_from_data_parallel(model), grid(device, RANKS)["experts"]
    if way == "ddp":
        model = DistributedDataParallel(model)
    elif way == "fsdp":
        fully_shard(model, mesh=everyone, ignored_params=experts)
    else:
        fully_shard(model.experts, mesh=everyone if way == "fsdp alone" else mesh["replicas"])
        fully_shard(model, mesh=everyone)

    x = normal(device, RANKS, 10, HIDDEN).detach()
    whole(x).float().square().mean().backward()
    model(x[dist.get_rank()]).float().square().mean().backward()
    for (name, got), wanted in zip(model.named_parameters(), whole.parameters(), strict=True):
        assert_near(gathered(got.grad), wanted.grad, BF16_ERROR, name)


@pytest.mark.parametrize("size", [1, 2])
def test_a_checkpoint_of_four_ranks_loads_on_fewer(device: str, size: int, tmp_path: Path) -> None:
    def stepped(layer: torch.nn.Module) -> tuple[torch.optim.Optimizer, dict[str, object]]:
        optimizer = torch.optim.SGD(layer.parameters(), lr=0.1, momentum=0.9)
        layer(*batch(device, 8)).sum().backward()
        optimizer.step()
        return optimizer, dict(zip(("model", "optimizer"), get_state_dict(layer, optimizer), strict=True))

    saved, loaded = layers(device, RANKS, {})[1], layers(device, 2, {})[size - 1]
    (saved_optimizer, state), (optimizer, new_state) = stepped(saved), stepped(loaded)
    dcp.save(state, checkpoint_id=tmp_path)
    dcp.load(new_state, checkpoint_id=tmp_path)
    set_state_dict(loaded, optimizer, model_state_dict=new_state["model"], optim_state_dict=new_state["optimizer"])
    for got, wanted in zip(loaded.parameters(), saved.parameters(), strict=True):
        momenta = optimizer.state[got]["momentum_buffer"], saved_optimizer.state[wanted]["momentum_buffer"]
        assert torch.equal(gathered(got), gathered(wanted)) and torch.equal(*map(gathered, momenta))


def test_transformers_own_expert_parallelism(device: str, tmp_path: Path) -> None:
    sizes = {"hidden_size": HIDDEN, "moe_intermediate_size": INNER, "num_experts": COUNT, "num_experts_per_tok": TOP_K}
    config = transformers.Qwen3MoeConfig(vocab_size=96, num_hidden_layers=1, num_attention_heads=4, **sizes)
    config.initializer_range = 0.1
    transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(tmp_path)
    dist.barrier()
    spread = transformers.distributed.DistributedConfig(tp_size=RANKS, enable_expert_parallel=True)
    load, mesh = partial(transformers.AutoModelForCausalLM.from_pretrained, tmp_path), grid(device, RANKS)["experts"]
    ours = load(experts_implementation="fusewire", distributed_config=spread, device_mesh=mesh)
    eager = load(experts_implementation="eager").to(device)
    experts, wanted = (model.model.layers[0].mlp.experts for model in (ours, eager))
    assert len(experts.down_proj.to_local()) == COUNT // RANKS

    torch.manual_seed(0)
    tokens = torch.randint(96, (2, 12)).to(device)
    outputs = [model(tokens, labels=tokens) for model in (ours, eager)]
    sum(output.loss for output in outputs).backward()
    assert_near(*(output.logits for output in outputs), 2 * BF16_ERROR)
    assert_near(experts.gate_up_proj.grad.full_tensor(), wanted.gate_up_proj.grad, 4 * BF16_ERROR)
