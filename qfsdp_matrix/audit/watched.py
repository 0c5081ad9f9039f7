"""What the watched steps have shown of one model on this rank."""

from typing import Any

from torch import Tensor, nn

from . import inventory, tensors, torch_private
from .inventory import Inventory
from .record import Model, Some
from .reference import Reference
from .torch_private import storage_id

_MOST_BATCHES = 8
# A quantized layer that takes more than this times its bytes from before sharding is one no longer.
_MOST_GROWTH = 1.5
# Only to find the matching finding. Other packages' names might be private.
_LIBRARIES = {"bitsandbytes", "modelopt", "optimum", "peft", "torchao"}


class Reads(torch_private.TorchDispatchMode):
    """Notes the memory that each op is given, and changes nothing."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self.storages: set[int] = set()

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # or what a library compiles would run eagerly, to other numbers

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for value in (*args, *kwargs.values()) if kwargs else args:
            for item in value if isinstance(value, list | tuple) else (value,):
                if isinstance(item, Tensor):
                    self._note(item)
        return func(*args, **(kwargs or {}))

    def start(self) -> "Reads":
        """A Triton kernel is given addresses, and passes no dispatcher."""
        data_ptr = Tensor.data_ptr

        def noted_data_ptr(tensor: Tensor) -> int:
            self._note(tensor)
            return data_ptr(tensor)

        Tensor.data_ptr = noted_data_ptr  # type: ignore[assignment,method-assign]
        self.__enter__()
        return self

    def stop(self) -> None:
        self.__exit__(None, None, None)
        del Tensor.data_ptr  # its base class has the real one

    def _note(self, tensor: Tensor) -> None:
        try:
            parts = tensors.leaves(tensor) if torch_private.is_wrapper(tensor) else [tensor]
            self.storages.update(map(storage_id, parts))
        except RuntimeError:  # a sparse tensor has no storage
            pass


class Watched:
    def __init__(self, model: nn.Module, reference: Reference) -> None:
        self.model, self._reference = model, reference
        self.is_parallel = inventory.is_parallel(model)
        self.is_compiled = any(map(torch_private.is_compiled, model.modules()))
        self.forwards = 0
        self.is_traced = False
        self._read: set[str] = set()
        # The whole tensors that a forward has made, and those that have changed since.
        self._caches: set[str] = set()
        self._changed: set[str] = set()
        self._digests: dict[str, str] = {}
        self._unsaved: tuple[list[str], list[str]] | None = None
        self._rewritten: set[str] = set()
        self._compared: set[str] = set()
        self._starts: dict[str, str] = {}
        self._with_gradient: set[str] = set()
        self._moved: set[str] = set()
        self._not_finite: set[str] = set()
        self._batches: list[str] = []
        self.look()
        reference.before_first_forward(self.held)

    def look(self) -> None:
        """Between forwards. The model may have been changed since the last time."""
        self.held = held = Inventory(self.model)
        self._packed = held.packed_in_floats()
        self._names = {id(held.parameters[key][0]): key for key in self._packed}
        self._note_digests()
        if (unsaved := held.unsaved()) is not None:
            self._unsaved = unsaved

    def _note_digests(self) -> None:
        digests = {key: tensors.digest(whole.tensor) for key, whole in self.held.wholes.items()}
        self._changed |= {
            k for k, digest in digests.items() if self._digests.get(k, digest) != digest
        }
        self._digests = digests

    def after_unit(self, unit: nn.Module) -> None:
        """While an FSDP2 unit is still gathered: has this rank's shard arrived as it was sent?"""
        for parameter, part in torch_private.gathered_parts(unit):
            key = self._names.get(id(parameter))
            if key is not None and key not in self._compared:
                self._compared.add(key)
                shard = self.held.shards[key].local
                if part.dtype == shard.dtype and not tensors.same_bytes(shard, part):
                    self._rewritten.add(key)

    def after_forward(self, reads: Reads | None) -> None:
        before, after = self.held, Inventory(self.model)
        known = {storage_id(whole.tensor) for whole in before.wholes.values()}
        self._caches |= {k for k, w in after.wholes.items() if storage_id(w.tensor) not in known}
        if reads is not None:
            self.is_traced = True
            for wholes in before.wholes, after.wholes:
                self._read |= {
                    k for k, w in wholes.items() if storage_id(w.tensor) in reads.storages
                }
        self.held = after

    def note_batch(self, inputs: Any) -> None:
        if len(self._batches) < _MOST_BATCHES and tensors.leaves(inputs):
            self._batches.append(tensors.digest(inputs, blocks=4))

    def before_step(self) -> None:
        for key, (parameter, _) in self.held.parameters.items():
            if parameter.requires_grad:
                if key not in self._starts:
                    self._starts[key] = tensors.digest(self.held.data(key), blocks=4)
                gradient = None if key in self._with_gradient else parameter.grad
                if gradient is not None and not tensors.is_zero(gradient):
                    self._with_gradient.add(key)

    def after_step(self) -> None:
        for key in self._starts.keys() & self.held.parameters.keys():
            data = self.held.data(key)
            if key not in self._moved and tensors.digest(data, blocks=4) != self._starts[key]:
                self._moved.add(key)
            if not tensors.is_finite(data):
                self._not_finite.add(key)

    def lost(self) -> list[str]:
        """What the forward reads, and the state dict lacks."""
        used = self._used()
        return [key for key in self._unsaved[0] if key in used] if self._unsaved else []

    def _used(self) -> set[str]:
        return (self._read if self.is_traced else self.held.wholes.keys()) - self._caches

    def parameter_ids(self) -> set[int]:
        return {id(parameter) for parameter, _ in self.held.parameters.values()}

    def summary(self, optimized: set[int]) -> Model:
        held = self.held
        self._note_digests()
        loose = [key for key, whole in held.wholes.items() if whole.kind == "attribute"]
        doubtful, used = self._unsaved[1] if self._unsaved else loose, self._used()
        should_agree = {
            key: digest
            for key, digest in self._digests.items()
            if key not in self._caches and not self._may_differ(key)
        }
        left_out = [key for key in self._with_gradient - self._moved if key in held.parameters]
        left_out = [key for key in left_out if id(held.parameters[key][0]) not in optimized]
        is_16_bit = [
            key for key in self._packed if key in held.shards and held.data(key).itemsize == 2
        ]
        fsdp2 = any(map(torch_private.is_fsdp2, held.units))
        things = [*held.paths, *map(held.data, held.parameters)]
        packages = {type(thing).__module__.partition(".")[0] for thing in things}
        before = {m: each for m, each in self._reference.layers.items() if m in held.paths}
        sizes = held.sizes(self._packed, self._caches, trained=bool(optimized))
        now = held.bytes_by_module()
        grown = [m for m, each in before.items() if now[m] > _MOST_GROWTH * each.size]
        sizes["bytes"]["growth"] = sum(now[module] - before[module].size for module in grown)
        trains_quantized = any(each.is_trained for each in before.values()) or any(
            torch_private.is_wrapper(torch_private.local(held.parameters[key][0]))
            for key in held.trained()
        )
        return Model(
            **sizes,
            parallel=self.is_parallel,
            fsdp=2 if fsdp2 else 1 if any(map(torch_private.is_fsdp1, held.units)) else None,
            packages=sorted(packages & _LIBRARIES),
            first_peer=held.first_peer(),
            traced=self.is_traced,
            digests={key: digest for key, digest in should_agree.items() if key in used},
            unread_digests={key: digest for key, digest in should_agree.items() if key not in used},
            lost=self.lost(),
            maybe_lost=[key for key in doubtful if key in used],
            cast=held.cast_codes(self._packed),
            float8_cast=held.casts_float8(),
            rewritten=sorted(self._rewritten),
            not_compared=[key for key in is_16_bit if fsdp2 and key not in self._compared],
            trainable=len(self._starts),
            moved=len(self._moved),
            left_out=sorted(left_out),
            not_finite=sorted(self._not_finite),
            batches=self._batches,
            comparisons=self._reference.comparisons(held),
            grown=Some.of([held.paths[module] for module in grown]),
            from_quantized_files=any(m in held.paths for m in self._reference.from_quantized_files),
            blocks_in_one_unit=held.blocks_in_one_unit(),
            can_be_prepared=not trains_quantized
            and not all(e.is_prepared for e in before.values()),
            trains_quantized=trains_quantized,
        )

    def _may_differ(self, key: str) -> bool:
        """Running statistics and delayed scales follow each rank's own data."""
        whole = self.held.wholes[key]
        is_statistic = key in self._changed or hasattr(whole.module, "track_running_stats")
        return is_statistic and whole.kind != "parameter"
