"""Expert parallelism over `torch.distributed`. The exchanges are the group's own `all_to_all_single`."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DeviceMesh, DTensor, Shard, distribute_tensor

from fusewire import _agreement, _cast_cache, _native, nn
from fusewire._activation import SWIGLU
from fusewire._exchange import Trip, new_plan
from fusewire._library import check_positive, check_shape, check_tensors
from fusewire._operands import autocast_dtype

__all__ = ["ExpertParallel", "exclude_from_data_parallel"]


class ExpertParallel(nn.Experts):
    """`fusewire.nn.Experts`, shared out evenly among the ranks of a `group`, each of which brings its own tokens.

    A token goes once to each rank that has any of its experts, and comes back as the sum of their outputs. Every rank
    makes the module, calls it and runs its backward pass, even with no tokens. The parameters are `DTensor`s.

    By default no token is dropped, and each call reads the counts once. `capacity` is a fixed number of tokens that one
    rank sends to another in each chunk: then only the first call synchronises, and `check_overflow` reports what did
    not fit. With several `chunks`, one is exchanged while another is multiplied; an `sm_budget` then leaves the other
    SMs to NCCL. `send_fp8` sends the tokens as FP8 codes, with a scale for every 128.
    The other options are those of `Experts`.
    """

    def __init__(
        self,
        num_experts: int,
        hidden_size: int,
        intermediate_size: int,
        top_k: int,
        *,
        group: dist.ProcessGroup | DeviceMesh | None = None,
        capacity: int | None = None,
        chunks: int = 1,
        send_fp8: bool = False,
        sm_budget: int | None = None,
        **options: Any,
    ) -> None:
        self.mesh = group if isinstance(group, DeviceMesh) else _mesh_of(group, options.get("device"))
        sizes = {"num_experts": num_experts, "hidden_size": hidden_size, "intermediate_size": intermediate_size}
        sizes |= {"top_k": top_k, "chunks": chunks}
        limits = {"capacity": capacity, "sm_budget": sm_budget}
        _agreement.check_settings(self.mesh, sizes | limits | {"send_fp8": send_fp8} | _shared_options(options))
        for name, size in (sizes | limits).items():
            if size is not None:
                check_positive(name, size)
        if num_experts % self.mesh.size():
            raise ValueError(f"num_experts is {num_experts}, which {self.mesh.size()} ranks cannot share evenly")
        # It refuses what the kernels cannot take.
        _native.Exchange((self.mesh.size(), num_experts, top_k, hidden_size), torch.bfloat16, send_fp8, capacity)

        super().__init__(num_experts // self.mesh.size(), hidden_size, intermediate_size, **options)
        for name, own in list(self.named_parameters()):
            self.register_parameter(name, torch.nn.Parameter(DTensor.from_local(own.detach(), self.mesh, [Shard(0)])))
        self.num_experts, self.hidden_size, self.top_k = num_experts, hidden_size, top_k
        self.capacity, self.chunks, self.send_fp8, self.sm_budget = capacity, chunks, send_fp8, sm_budget
        self._averages_gradients = self._has_agreed = False
        # Not a buffer, which DDP would overwrite with another rank's.
        self._dropped = torch.zeros((), dtype=torch.int64, device=self.mesh.device_type)

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Ranks that were seeded alike draw different experts, and their generators stay alike."""
        seed = int(torch.randint(1 << 62, (), device="cpu")) + self.mesh.get_local_rank()
        own = [weight.to_local() if isinstance(weight, DTensor) else weight for weight in self._weights()]
        if not own[0].is_meta:
            nn._initialize(*own, generator=torch.Generator(own[0].device).manual_seed(seed))

    @torch.compiler.disable
    def forward(self, x: Tensor, ids: Tensor, gates: Tensor) -> Tensor:
        """Takes this rank's tokens, with ids among the experts of all ranks."""
        must_agree = self.capacity is None or not self._has_agreed
        try:
            batch = self._batch(x, ids, gates)
        except (TypeError, ValueError):
            if must_agree:
                _agreement.share_counts(self.mesh, None, self._dropped.new_zeros(self.chunks, self.mesh.size()))
            raise
        xs, id_chunks, gate_chunks = (_chunks(tensor, self.chunks) for tensor in batch)
        trips = self._trips(id_chunks, batch[0].dtype, batch[0].requires_grad, must_agree)

        weights = [None if weight is None else self._own(weight) for weight in self._weights()]
        arrivals = list(map(Trip.send, trips, xs, gate_chunks))
        multiply = partial(self._run, weights, sm_budget=self.sm_budget)
        returns = [trip.send_back(multiply(*arrive())) for trip, arrive in zip(trips, arrivals, strict=True)]
        outputs = [arrive()[0] for arrive in returns]
        return (torch.cat(outputs) if self.chunks > 1 else outputs[0]).view(x.shape)

    def check_overflow(self) -> None:
        """Raises on every rank if, since the last check, any had more tokens for another than the `capacity`.

        Those tokens lack that rank's experts in their outputs. Every rank calls this, and it synchronises.
        """
        dist.all_reduce(self._dropped, group=self.mesh.get_group())
        if dropped := int(self._dropped):
            self._dropped.zero_()
            raise OverflowError(f"capacity is {self.capacity}, and {dropped} tokens did not reach a rank they chose")

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, ranks={self.mesh.size()}, capacity={self.capacity}, chunks={self.chunks}"

    def _batch(self, x: Tensor, ids: Tensor, gates: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The arguments as matrices, in the types that are sent. Whatever is wrong with them is found here."""
        check_tensors(x=x, ids=ids, gates=gates)
        check_shape("x", x, *x.shape[:-1], self.hidden_size)
        weight, dtype = self.down_proj, autocast_dtype(x)
        for name, tensor in {"x": x, "ids": ids, "gates": gates}.items():
            if tensor.device != weight.device:
                raise ValueError(f"{name} is on {tensor.device}, but the experts are on {weight.device}")
            if tensor is not x:
                check_shape(name, tensor, *x.shape[:-1], self.top_k)
        if ids.dtype not in (torch.int32, torch.int64):
            raise TypeError(f"ids is {ids.dtype}, but must be torch.int32 or torch.int64")
        wanted = torch.bfloat16 if self.precision or self.send_fp8 else dtype or weight.dtype
        if dtype is None and x.dtype != wanted:
            raise TypeError(f"x is {x.dtype}, but must be {wanted}, except under autocast")

        x, ids, gates = (tensor.reshape(-1, tensor.shape[-1]) for tensor in (x.to(wanted), ids, gates.float()))
        if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in (x, gates, *self.parameters())):
            # Every rank then has the same exchanges in its backward pass.
            x, gates = (tensor if tensor.requires_grad else tensor.detach().requires_grad_() for tensor in (x, gates))
            return x, ids, gates
        return x.detach(), ids, gates.detach()

    def _trips(self, chunks: Sequence[Tensor], dtype: torch.dtype, has_gradients: bool, must_agree: bool) -> list[Trip]:
        """Plans the ids of each chunk."""
        rank, ranks = self.mesh.get_local_rank(), self.mesh.size()
        sizes = ranks, self.num_experts, self.top_k, self.hidden_size
        exchange = _native.Exchange(sizes, dtype, self.send_fp8, self.capacity)
        plans = [new_plan(exchange, ids) for ids in chunks]
        counts = torch.stack([plan[:ranks] for plan in plans])
        if must_agree:
            everyones = _agreement.share_counts(self.mesh, (dtype, has_gradients), counts)
            self._has_agreed = True
        if self.capacity is None:
            sent, received = everyones[rank].tolist(), everyones[:, :, rank].T.tolist()
        else:
            self._dropped += (counts - self.capacity).clamp(min=0).sum()
            sent = received = [[self.capacity] * ranks] * self.chunks
        return list(map(partial(Trip, exchange, self.send_fp8, self.mesh.get_group()), chunks, plans, sent, received))

    def _own(self, parameter: Any) -> Tensor:
        own = _cast_cache.for_one_call(parameter.to_local())
        if self._averages_gradients and own.requires_grad:
            own.register_hook(lambda gradient: gradient.div_(self.mesh.size()))
        return own

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *arguments: Any) -> None:
        """Each rank takes its share of a whole tensor, such as `Experts` or transformers saves."""
        for name, parameter in self.named_parameters(prefix.removesuffix(".")):
            whole = state_dict.get(name)
            if isinstance(whole, Tensor) and not isinstance(whole, DTensor) and whole.shape == parameter.shape:
                layout = parameter.device_mesh, parameter.placements
                state_dict[name] = distribute_tensor(whole.detach(), *layout, src_data_rank=None)
        super()._load_from_state_dict(state_dict, prefix, *arguments)


def exclude_from_data_parallel(model: torch.nn.Module) -> set[torch.nn.Parameter]:
    """Readies the `ExpertParallel` layers of a model for DDP or FSDP2 over the same ranks. Returns their parameters.

    DDP then leaves them alone, and `fully_shard` does if they are its `ignored_params`. Their gradients become the mean
    over the ranks' losses, like those of all other parameters, where otherwise they are the sum.
    """
    parameters = {}
    for prefix, module in model.named_modules():
        if isinstance(module, ExpertParallel):
            module._averages_gradients = True
            parameters.update(module.named_parameters(prefix))
    ignored = [*getattr(model, "_ddp_params_and_buffers_to_ignore", ()), *parameters]
    torch.nn.parallel.DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, ignored)
    return set(parameters.values())


def _shared_options(options: dict[str, Any]) -> dict[str, object]:
    """The options of `Experts` that must be the same on all ranks. Functions cannot be compared."""
    activation = options.get("activation", SWIGLU)
    return {
        "activation": "a function" if callable(activation) else activation,
        "bias": options.get("bias", False),
        "precision": options.get("precision"),
    }


def _mesh_of(group: dist.ProcessGroup | None, device: nn.Device) -> DeviceMesh:
    if not dist.is_initialized():
        raise ValueError("group does not exist yet: call torch.distributed.init_process_group first")
    kind = "meta" if device is None else torch.device(device).type
    if kind == "meta":
        kind = "cuda" if torch.cuda.is_available() and dist.get_backend(group) != "gloo" else "cpu"
    return DeviceMesh.from_group(group or dist.group.WORLD, kind)


def _chunks(tensor: Tensor, count: int) -> tuple[Tensor, ...]:
    """Exactly `count`, even of no rows. `tensor_split` would do, but its gradient is a whole tensor for each."""
    return tensor.split([(len(tensor) + index) // count for index in range(count)]) if count > 1 else (tensor,)
