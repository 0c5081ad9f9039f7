"""What one rank holds of a model: its shards, and every tensor that is whole."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from . import tensors, torch_private
from .record import Some
from .torch_private import Shard, storage_id

_WRAPPERS = ("_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module")


@dataclass
class Whole:
    tensor: Tensor
    module: nn.Module
    kind: str
    """A "parameter", a "buffer" or an "unsaved buffer", or else an "attribute" of something."""


def is_unit(module: object) -> bool:
    fsdp = torch_private.is_fsdp1(module) or torch_private.is_fsdp2(module)
    return fsdp or isinstance(module, nn.parallel.DistributedDataParallel)


def is_parallel(model: nn.Module) -> bool:
    split = any(torch_private.ways(parameter) > 1 for parameter in model.parameters())
    return split or any(map(is_unit, model.modules()))


def plain(path: str) -> str:
    return ".".join(part for part in path.split(".") if part and part not in _WRAPPERS)


class Inventory:
    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.units = [module for module in model.modules() if is_unit(module)]
        self.shards: dict[str, Shard] = {}
        self.wholes: dict[str, Whole] = {}
        self.parameters: dict[str, tuple[Tensor, nn.Module]] = {}
        """By name, each as an optimizer would hold it."""
        self._places = {
            place: shard
            for unit in self.units
            for places, shard in torch_private.shards(unit)
            for place in places
        }
        buffers = [tensor for unit in self.units for tensor in torch_private.fsdp_buffers(unit)]
        self._of_fsdp = {storage_id(tensor) for tensor in buffers}
        self._extents: set[tuple[int, int]] = set()
        self._seen: set[int] = set()
        modules = [(plain(path), module) for path, module in model.named_modules()]
        modules = [(p, m) for p, m in modules if torch_private.is_fsdp2(m) or not is_unit(m)]
        self.paths = {module: path for path, module in modules}
        self._take_registered(modules)
        self._take_attributes(modules)

    def _take_registered(self, modules: list[tuple[str, nn.Module]]) -> None:
        managed: dict[nn.Module, dict[str, Shard]] = {}
        for (module, name), shard in self._places.items():
            managed.setdefault(module, {})[name] = shard
        taken = set()
        for path, module in modules:
            own: dict[str, Any] = dict(module.named_parameters(recurse=False))
            own.pop("_flat_param", None)
            for name, value in (own | managed.get(module, {})).items():
                key = f"{path}.{name}".lstrip(".")
                if id(value) in taken:  # tied
                    continue
                taken.add(id(value))
                if isinstance(value, Tensor) and torch_private.ways(value) > 1:
                    value = torch_private.shard_of(value, value.dtype)
                if isinstance(value, Shard):
                    self.shards[key] = value
                    self._of_fsdp.update(map(storage_id, tensors.leaves(value.local)))
                else:
                    self._take(key, torch_private.local(value), module, "parameter")
                held = value.parameter if isinstance(value, Shard) else value
                self.parameters[key] = held, module
            for name, value in module.named_buffers(recurse=False):
                unsaved = name in torch_private.unsaved_buffers(module)
                if torch_private.ways(value) == 1:
                    kind = "unsaved buffer" if unsaved else "buffer"
                    self._take(f"{path}.{name}", torch_private.local(value), module, kind)

    def _take_attributes(self, modules: list[tuple[str, nn.Module]]) -> None:
        for key, (parameter, module) in self.parameters.items():
            # Under FSDP1 a library's own parameter lives on, and may keep tensors of its own.
            if key in self.shards and _is_local(parameter):
                self._take(key, dict(vars(parameter)), module, "attribute")
        for path, module in modules:
            for name, value in list(vars(module).items()):
                is_managed = (module, name) in self._places
                if not (is_managed or name in torch_private.MODULE_INTERNALS):
                    self._take(f"{path}.{name}", value, module, "attribute")

    def _take(self, key: str, value: Any, module: nn.Module, kind: str) -> None:
        for path, tensor in tensors.inside(value, key.lstrip("."), self._seen):
            storage, data = storage_id(tensor), tensors.memory(tensor)
            extent = storage, int(data.storage_offset())
            if len(data) and storage not in self._of_fsdp and extent not in self._extents:
                self._extents.add(extent)
                # A state dict has a subclass's inner tensors, but not a parameter's attributes.
                is_own = tensor is value or torch_private.is_wrapper(value)
                self.wholes[path] = Whole(tensor, module, kind if is_own else "attribute")
        self._seen.discard(id(value))  # it may be a temporary, whose id will come again

    def first_peer(self) -> int:
        """Equal on the ranks that should agree on what is whole."""
        found = (torch_private.first_peer(unit) for unit in self.units)
        otherwise = dist.get_rank() if self.shards else 0
        return next((rank for rank in found if rank is not None), otherwise)

    def data(self, key: str) -> Any:
        """This rank's values of a parameter."""
        shard = self.shards.get(key)
        return torch_private.local(self.parameters[key][0]) if shard is None else shard.local

    def trained(self) -> list[str]:
        return [key for key, (value, _) in self.parameters.items() if value.requires_grad]

    def bytes_by_module(self) -> Counter[nn.Module]:
        """What each module's own parameters and buffers take, over all ranks."""
        found: Counter[nn.Module] = Counter()
        for key, (_, module) in self.parameters.items():
            shard, data = self.shards.get(key), self.data(key)
            size = sum(leaf.nbytes for leaf in tensors.leaves(data))
            # Ranks' shards may be uneven, or empty.
            found[module] += size * shard.numel // max(data.numel(), 1) if shard else size
        for whole in self.wholes.values():
            found[whole.module] += whole.tensor.nbytes * whole.kind.endswith("buffer")
        return found

    def blocks_in_one_unit(self) -> int:
        """How many of the model's repeated blocks FSDP gathers at once, if that is most of it."""
        block_of: dict[nn.Module, nn.Module] = {}
        for container in self.paths:
            if isinstance(container, nn.ModuleList | nn.Sequential) and container not in block_of:
                blocks = [block for block in container.children() if list(block.children())]
                block_of |= {module: block for block in blocks for module in block.modules()}
        total = sum(shard.numel * shard.local.itemsize for shard in self.shards.values())
        for unit in self.units:
            inside = [
                (block_of[places[0][0]], shard.numel * shard.local.itemsize)
                for places, shard in torch_private.shards(unit)
                if places[0][0] in block_of and shard.ways > 1
            ]
            count = len({block for block, _ in inside})
            if count > 1 and sum(size for _, size in inside) > total / 2:
                return count
        return 0

    def packed_in_floats(self) -> list[str]:
        frozen = [key for key, (value, _) in self.parameters.items() if not value.requires_grad]
        return [key for key in frozen if tensors.is_packed_in_floats(self.data(key))]

    def cast_codes(self, packed: list[str]) -> list[str]:
        """Packed weights that reach their layer in another dtype than they were stored in."""
        found = []
        for key, (parameter, module) in self.parameters.items():
            dtype = self.shards[key].gathered_dtype if key in self.shards else parameter.dtype
            # The one name of a library here: bitsandbytes records the dtype, for an earlier cast.
            stored = getattr(module, "quant_storage", None) if key.endswith("weight") else None
            if dtype != (stored or (self.data(key).dtype if key in packed else dtype)):
                found.append(key)
        return found

    def casts_float8(self) -> bool:
        shards = self.shards.values()
        return any(s.local.itemsize == 1 and s.gathered_dtype.itemsize > 1 for s in shards)

    def sizes(self, packed: list[str], caches: set[str], trained: bool) -> dict[str, Any]:
        """Fields of a `Model`. `trained` says whether anything is, so that `requires_grad` counts.

        Of the bytes, `held` are this rank's, and `model`, `codes` and the frozen `floats` are over
        all ranks. `whole` and `whole_codes` are those that are not sharded.
        """
        total: Counter[str] = Counter()
        examples: dict[str, list[str]] = {"whole": [], "floats": []}

        def add(key: str, tensor: Tensor, ways: int, is_codes: bool) -> None:
            size = len(tensors.memory(tensor))
            total.update(held=size, model=size * ways, codes=size * ways * is_codes)
            if ways == 1:
                total.update(whole=size, whole_codes=size * is_codes)
                examples["whole"] += [key] * (is_codes or tensor.ndim > 1)

        for key, shard in self.shards.items():
            # FSDP1 cannot reach into a subclass, which goes on with its own whole tensors.
            is_bypassed = torch_private.is_wrapper(shard.parameter) and _is_local(shard.parameter)
            for leaf in () if is_bypassed else tensors.leaves(shard.local):
                add(key, leaf, shard.ways, key in packed or tensors.has_codes_dtype(leaf))
        registered = {storage_id(w.tensor) for w in self.wholes.values() if w.kind != "attribute"}
        for key, whole in self.wholes.items():
            is_a_view = whole.kind == "attribute" and storage_id(whole.tensor) in registered
            if not (is_a_view or key in caches):
                add(key, whole.tensor, 1, key in packed or _is_codes(key, whole))
        for key, (parameter, module) in self.parameters.items():
            data, own = self.data(key), self.shards.get(key)
            is_codes = key in packed or any(map(tensors.has_codes_dtype, tensors.leaves(data)))
            is_matrix = (own.ndim if own else parameter.ndim) > 1
            is_frozen = not (trained and parameter.requires_grad)
            if is_matrix and is_frozen and not (is_codes or _is_embedding_or_head(key, module)):
                total.update(floats=data.nbytes * (own.ways if own else 1))
                examples["floats"].append(key)
        ways = max((shard.ways for shard in self.shards.values()), default=1)
        return {"bytes": dict(total), "ways": ways} | {k: Some.of(v) for k, v in examples.items()}

    def unsaved(self) -> tuple[list[str], list[str]] | None:
        """The whole tensors that the state dict lacks, and those that it may hold in another form.

        None if taking the state dict now would change the job.
        """
        loose = {key: whole for key, whole in self.wholes.items() if whole.kind == "attribute"}
        if not loose:
            return [], []
        if any(map(torch_private.is_fsdp1, self.units)):
            return [], list(loose)  # its state dict is a collective
        if any(map(torch_private.is_gathered, self.units)):
            return None
        with torch.inference_mode(False):  # in which a DTensor cannot be detached
            state = self.model.state_dict()
        saved = tensors.leaves([v for v in state.values() if torch_private.ways(v) == 1])
        storages, digests = set(map(storage_id, saved)), set(map(tensors.digest, saved))
        usual = {name for name, _ in self.model.named_parameters(remove_duplicate=False)}
        usual |= {name for name, _ in self.model.named_buffers(remove_duplicate=False)}
        extra = [key.split(".") for key in state if key not in usual]
        paths = {".".join(parts[:end]) for parts in extra for end in range(len(parts))}
        owners = {".".join(parts[:-1]) for parts in extra}
        saves_more = {
            module
            for path, module in self.model.named_modules()
            if path in owners or any(f"{path}.{n}".lstrip(".") in paths for n in module._parameters)
        }
        lost, doubtful = [], []
        for key, whole in loose.items():
            if storage_id(whole.tensor) in storages or tensors.digest(whole.tensor) in digests:
                continue
            if whole.module not in saves_more:
                lost.append(key)
            elif whole.tensor.numel() > 1:  # a single number may well be saved as text
                doubtful.append(key)
        return lost, doubtful


def _is_local(tensor: Tensor) -> bool:
    return torch_private.local(tensor) is tensor


def _is_codes(key: str, whole: Whole) -> bool:
    if whole.kind == "parameter":
        return tensors.has_codes_dtype(whole.tensor)
    return is_buffer_of_codes(key, whole.tensor)


def is_buffer_of_codes(name: str, tensor: Tensor) -> bool:
    is_mask_or_index = tensor.ndim < 2 or "mask" in name or name.endswith("bias")
    return not is_mask_or_index and tensors.has_codes_dtype(tensor)


def _is_embedding_or_head(key: str, module: nn.Module) -> bool:
    names = key.lower().split(".")[:-1]
    by_name = any("embed" in name or "head" in name or name == "output" for name in names[-2:])
    return by_name or isinstance(module, nn.Embedding | nn.EmbeddingBag)
