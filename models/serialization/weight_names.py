"""Renames weights between the native and transformers' names, and fuses or splits the projections."""

import re
from collections.abc import Mapping

from torch import Tensor

from summ_ops.io.weight_files import LazyWeight, concatenate_weights
from summ_ops.models.serialization.checkpoint import WeightsError

_LAYER_INDEX = re.compile(r"(?<=\.)\d+(?=\.)")
_FUSED_PARTS = re.compile(r"\{(.*?)\}")


class WeightNames:
    """A two-way mapping of weight names. A name that it does not know is unchanged, so that loading reports it.

    Args:
        prefixes: Maps the start of a native name to that of transformers' name. `#` stands for a layer index, and
            `{q,k,v}` for several weights, which the native one concatenates.
    """

    def __init__(self, prefixes: Mapping[str, str]) -> None:
        self._hf_prefixes = prefixes
        self._native_prefixes = {part: native for native, hf in prefixes.items() for part in _expand_parts(hf)}

    def get_hf_name(self, native_name: str) -> str:
        """Returns transformers' name, in which `{q,k,v}` lists the parts of a fused weight."""
        return _replace_prefix(native_name, self._hf_prefixes)

    def convert_to_hf(self, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
        hf_weights: dict[str, Tensor] = {}
        for native_name, weight in weights.items():
            names = _expand_parts(self.get_hf_name(native_name))
            hf_weights.update(zip(names, weight.chunk(len(names)), strict=True))
        return hf_weights

    def convert_from_hf(self, hf_weights: Mapping[str, LazyWeight]) -> dict[str, LazyWeight]:
        """Raises WeightsError if the parts of a fused weight are missing or differ in shape."""
        weights = {}
        for name, weight in hf_weights.items():
            if (native_name := _replace_prefix(name, self._native_prefixes)) not in weights:
                fused_name = self.get_hf_name(native_name)
                weights[native_name] = _fuse_parts(fused_name, hf_weights) if "{" in fused_name else weight
        return weights


def _replace_prefix(name: str, prefixes: Mapping[str, str]) -> str:
    index = match[0] if (match := _LAYER_INDEX.search(name)) else ""
    for old, new in prefixes.items():
        if name.startswith(start := old.replace("#", index)):
            return new.replace("#", index) + name.removeprefix(start)
    return name


def _list_part_labels(name: str) -> list[str]:
    return match[1].split(",") if (match := _FUSED_PARTS.search(name)) else [""]


def _expand_parts(name: str) -> list[str]:
    return [_FUSED_PARTS.sub(label, name) for label in _list_part_labels(name)]


def _fuse_parts(fused_name: str, hf_weights: Mapping[str, LazyWeight]) -> LazyWeight:
    names = _expand_parts(fused_name)
    parts = [hf_weights[name] for name in names if name in hf_weights]
    if len(parts) == len(names) and all(part.shape and part.shape == parts[0].shape for part in parts):
        return concatenate_weights(parts)
    *others, last = (
        f"{label} has shape {list(hf_weights[name].shape)}" if name in hf_weights else f"{label} is missing"
        for label, name in zip(_list_part_labels(fused_name), names, strict=True)
    )
    raise WeightsError(f"in {fused_name}, {', '.join(others)} and {last}")
