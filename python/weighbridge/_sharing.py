"""Which of torch's tensors share memory, and which name of each group a file should keep."""

from collections.abc import Collection, Mapping

import torch

from ._errors import MismatchError, fault

StateDict = Mapping[str, torch.Tensor]


def storage_ptr(tensor: torch.Tensor) -> int:
    """Where the storage starts, or 0 if it has no memory."""
    return int(tensor.untyped_storage().data_ptr())


def storage_size(tensor: torch.Tensor) -> int:
    """The storage's length in bytes."""
    return int(tensor.untyped_storage().nbytes())


def _reach(tensor: torch.Tensor) -> int:
    """How many elements lie from the first to the last, whatever the strides."""
    axes = zip(tensor.shape, tensor.stride(), strict=True)
    return int(1 + sum((length - 1) * stride for length, stride in axes)) if tensor.numel() else 0


def _end_ptr(tensor: torch.Tensor) -> int:
    """The address just past the last element."""
    return int(tensor.data_ptr() + _reach(tensor) * tensor.element_size())


def fits_storage(tensor: torch.Tensor) -> bool:
    """Whether the storage is long enough for every element."""
    end = (tensor.storage_offset() + _reach(tensor)) * tensor.element_size()
    return bool(tensor.numel() == 0 or end <= storage_size(tensor))


def _is_complete(tensor: torch.Tensor) -> bool:
    """Whether the tensor is all of its storage."""
    span = _end_ptr(tensor) - tensor.data_ptr()
    return bool(tensor.storage_offset() == 0 and tensor.nbytes == span == storage_size(tensor))


def shared_groups(state_dict: StateDict) -> list[set[str]]:
    """Each group of two or more names whose tensors overlap in one storage."""
    storages: dict[tuple[torch.device, int, int], list[str]] = {}
    for name, tensor in state_dict.items():
        if tensor.layout == torch.strided and not tensor.is_meta and storage_size(tensor) > 0:
            storage = tensor.device, storage_ptr(tensor), storage_size(tensor)
            storages.setdefault(storage, []).append(name)
    groups: list[set[str]] = []
    for names in storages.values():
        covered = 0
        for name in sorted(names, key=lambda name: state_dict[name].data_ptr()):
            if covered == 0 or state_dict[name].data_ptr() >= covered:
                groups.append(set())
            groups[-1].add(name)
            covered = max(covered, _end_ptr(state_dict[name]))
    return [group for group in groups if len(group) > 1]


def duplicates_of(state_dict: StateDict, preferred: Collection[str] = ()) -> dict[str, str]:
    """For each name that a file need not store, the one that shares its memory and is kept."""
    duplicates: dict[str, str] = {}
    for group in shared_groups(state_dict):
        whole = [name for name in group if _is_complete(state_dict[name])]
        if not whole:
            message = f"none of {sorted(group)} is all of its storage; clone them first"
            raise fault("python.shared", message, family=MismatchError)
        kept = min(whole, key=lambda name: (name not in preferred, name))
        duplicates |= dict.fromkeys(sorted(group - {kept}), kept)
    return duplicates
