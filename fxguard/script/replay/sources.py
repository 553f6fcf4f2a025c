"""Keep what is known of one loader's data: which samples have been read, and the batches that stand in for the rest."""

from __future__ import annotations

import operator
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils.data import DataLoader, Subset, TensorDataset

from ...core.policy import KIB, MIB
from ..account import Lane
from ..orders import Budgets
from .extremes import ExtremeValues
from .flags import Flags
from .kept import SMALL, KeptTensor, KeptTree, Lender, bytes_of
from .signature import Signature
from .snapshots import Camera

#: Reading a sample costs at least as much as so many bytes. One that is in memory already costs less.
_SAMPLE_BYTES, _SAMPLE_IN_MEMORY_BYTES = 8 * KIB, 2 * KIB
WORKERS_BYTES = 16 * MIB  # and so does starting the workers
_MOST_FLAGS = 2**27  # in a longer data set, several samples share the flag that says they were read
_MOST_FRESH_STARTS = 4
_MOST_FORMS = 4096
_KEPT_BYTES = 128 * MIB  # of whole batches, besides the first few
_ALWAYS_KEPT = 3
_REAL_VALUES = 2**12  # a field of a kept pass that has no more elements keeps its own values


class DataSource:
    """It outlasts a loader, since many scripts make theirs anew in each epoch."""

    def __init__(self, lane: Lane, budgets: Budgets, lender: Lender, make_flags: Callable[[int], Flags]) -> None:
        self.lane, self.budgets, self.lender, self.make_flags = lane, budgets, lender, make_flags
        self.by_rows: dict[int | None, KeptTree] = {}
        self.by_indices: dict[tuple[Any, ...], KeptTree] = {}  # for a pass that feeds a metric
        self.rows_of_stream: list[tuple[int | None, int]] | None = None  # each size with its count, once it has ended
        self.bytes_read = self.bytes_revisited = self.bytes_of_a_batch = 0.0
        self.has_changed = False  # since its last pass
        self.can_be_replayed = True
        self._flags: Flags = bytearray()
        self._counts_of_other_data = 0, 0  # the samples of the data sets before this one, and those that were read
        self._fresh_starts, self._may_be_read_whole = 0, True
        self._holders: list[Any] = []
        self._picture: Any = None
        self._sample_bytes = _SAMPLE_BYTES  # the least that one counts for
        self._bytes_of_a_sample = 0.0  # by the first batch
        self._forms: dict[int | None, set[Any]] = {}  # of the batches that the script was given, by their rows
        self._lengths: dict[tuple[int, int], tuple[int, int]] = {}  # the range of each axis of each field
        self._extremes = ExtremeValues()
        self._large_fields: dict[Any, KeptTensor] = {}
        self._kept_bytes = self._kept_pass_bytes = 0

    def begin_pass(self, loader: DataLoader[Any], samples: int | None) -> bool:
        """Returns False if the script has changed its data set, and that is not going to be read again."""
        holders = _holders_of(loader.dataset)
        known = [holder() if isinstance(holder, weakref.ref) else holder for holder in self._holders]
        is_other_data = len(known) != len(holders) or not all(map(operator.is_, known, holders))
        is_in_memory = all(isinstance(holder, (torch.Tensor, list, tuple)) for holder in holders)
        self._sample_bytes = _SAMPLE_IN_MEMORY_BYTES if is_in_memory else _SAMPLE_BYTES
        picture = None if is_in_memory else Camera().of((loader.dataset, loader.collate_fn), depth=5)
        had_changed, self.has_changed = self.has_changed, bool(known) and picture != self._picture
        self._picture, self._holders = picture, list(map(_weakly, holders))
        # A rare change, as to harder samples in epoch 8, gets a budget of its own. One in every pass cannot.
        starts_afresh = not known or (self.has_changed and not had_changed and self._fresh_starts < _MOST_FRESH_STARTS)
        self._may_be_read_whole = starts_afresh or (self._may_be_read_whole and not is_other_data)
        if starts_afresh:
            self.bytes_read, self._fresh_starts = 0.0, self._fresh_starts + 1
        if is_other_data:
            self._counts_of_other_data = self.lane.samples or 0, self.lane.samples_read
        if starts_afresh or is_other_data:
            self._flags = self.make_flags(min(samples or 0, _MOST_FLAGS))
            self.by_indices, self.rows_of_stream, self._kept_pass_bytes = {}, None, 0
            earlier, self.lane.samples_read = self._counts_of_other_data
            self.lane.samples = None if samples is None else earlier + samples
        return starts_afresh or is_other_data or not self.has_changed

    def has_unread(self, indices: Sequence[Any]) -> bool:
        if self.lane.samples_read == self.lane.samples:
            return False
        flags, count = self._flags, len(self._flags)
        try:
            return not all(flags[index % count] for index in indices)
        except (TypeError, ZeroDivisionError):  # its keys are no numbers
            return self.lane.samples_read < (self.lane.samples or 0)

    def may_read(self, indices: Sequence[Any]) -> bool:
        """Whether the budget covers a batch that replay could do without."""
        if self.bytes_read < self.budgets.read_bytes:
            return not self.lane.trains or self.has_unread(indices)
        in_all = max(self._bytes_of_a_sample * len(self._flags), self.bytes_read)
        return self._may_be_read_whole and in_all <= self.budgets.read_whole_bytes and self.has_unread(indices)

    def note_read(self, batch: Any, indices: Sequence[Any]) -> float:
        """Count a real batch, and return what it has cost in bytes."""
        flags, count = self._flags, len(self._flags)
        try:
            fresh = {index % count for index in map(operator.index, indices) if not flags[index % count]}
        except (TypeError, ZeroDivisionError):
            self.lane.samples_read += len(indices)
        else:
            self.lane.samples_read += len(fresh)
            for index in fresh:
                flags[index] = 1
        if self.lane.samples is not None:
            self.lane.samples_read = min(self.lane.samples_read, self.lane.samples)
        self.bytes_of_a_batch = max(bytes_of(batch), self._sample_bytes * len(indices))
        self._bytes_of_a_sample = self._bytes_of_a_sample or self.bytes_of_a_batch / max(len(indices), 1)
        return self.bytes_of_a_batch

    def is_worth_running(self, batch: Any, rows: int | None, is_first: bool, is_thrifty: bool) -> bool:
        """Keep a real batch if replay needs it, and return whether the script should get it.

        Once `is_thrifty`, a batch of a new shape is worth its step only if a length or a value in it is an extreme.
        """
        signature, forms = Signature((batch,), {}), self._forms.setdefault(rows, set())
        is_new = signature.form not in forms
        is_extreme = (is_new or len(forms) > 1) and self._is_extreme(signature.tensors)
        if is_new and is_thrifty and not is_extreme and rows in self.by_rows:
            return False
        if is_new and is_first and len(forms) == 1:  # the script has changed its data, as for larger images
            self.by_rows, self.by_indices, self._kept_bytes = {}, {}, 0
            self._forms = {rows: set()}
        if len(self._forms[rows]) < _MOST_FORMS:
            self._forms[rows].add(signature.form)
        has_room = len(self.by_rows) < _ALWAYS_KEPT or self._kept_bytes < _KEPT_BYTES
        if rows not in self.by_rows and has_room and (kept := self._kept(batch, self._whole)):
            self.by_rows[rows] = kept
            self._kept_bytes += bytes_of(batch)
        return True

    def _is_extreme(self, tensors: list[torch.Tensor]) -> bool:
        is_extreme = False
        for position, tensor in enumerate(tensors):
            for axis, length in enumerate(tensor.shape):
                low, high = self._lengths.get((position, axis), (length, length))
                self._lengths[position, axis] = min(low, length), max(high, length)
                is_extreme |= not low <= length <= high
            is_extreme |= bool(self._extremes.news(position, tensor))
        return is_extreme

    def keep_for_later_passes(self, batch: Any, indices: Sequence[Any]) -> None:
        """Keep the batch's small fields, such as ids and labels. Its large ones share an earlier batch's values."""
        key = key_of(indices)
        if key is None or key in self.by_indices or self._kept_pass_bytes > self.budgets.kept_pass_bytes:
            return
        if kept := self._kept(batch, self._small_or_shared):
            self.by_indices[key] = kept
            self._kept_pass_bytes += kept.bytes + 8 * len(key)

    def _kept(self, batch: Any, keep: Any) -> KeptTree | None:
        try:
            return KeptTree(batch, keep)
        except Exception:  # an object of the user's may refuse to be copied, in any way
            self.can_be_replayed = False
            return None

    def _whole(self, tensor: torch.Tensor) -> KeptTensor:
        return KeptTensor(tensor, tensor.numel(), self.lender)

    def _small_or_shared(self, tensor: torch.Tensor) -> KeptTensor:
        if tensor.numel() <= (_REAL_VALUES if tensor.is_floating_point() else 4 * SMALL):
            self._kept_pass_bytes += tensor.nbytes
            return self._whole(tensor)
        key = tensor.shape, tensor.dtype, tensor.device
        if key not in self._large_fields:
            self._large_fields[key] = KeptTensor(tensor, SMALL, self.lender)
            self._kept_pass_bytes += SMALL * tensor.element_size()
        return self._large_fields[key]


def key_of(indices: Sequence[Any]) -> tuple[Any, ...] | None:
    """Return the indices as a key, or None if they are of a kind that cannot be one."""
    return tuple(indices) if all(type(index) in (int, str) for index in indices[:1]) else None


def _holders_of(dataset: Any) -> list[Any]:
    """Return the objects that hold the samples, which a new wrapper around the same data shares with the old one."""
    if type(dataset) is TensorDataset:
        return list(dataset.tensors)
    if type(dataset) is Subset:
        return [*_holders_of(dataset.dataset), dataset.indices]
    return [dataset]


def _weakly(value: Any) -> Any:
    try:
        return weakref.ref(value)
    except TypeError:
        return value
