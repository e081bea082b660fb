"""Keras 3's sharded weights: NAME.weights.json, and NAME_00000.weights.h5 and so on."""

from __future__ import annotations

import re
from pathlib import Path

from cudnn_convert.containers.binary import inside, map_file
from cudnn_convert.containers.hdf5 import Dataset, Group, Hdf5
from cudnn_convert.core.tensor import Tensor
from cudnn_convert.errors import Refused, UnreadableSource
from cudnn_convert.frameworks.keras.file.parse import load_json


class Shards:
    """All shards as one tree. A layer's weights may lie in several."""

    def __init__(self, index: Path) -> None:
        self.what, self.root = str(index), Group()
        places = _places(index)
        names = sorted({name for names in places.values() for name in names})
        self.files = [Hdf5(map_file(inside(index.parent, n)), str(index.parent / n)) for n in names]
        self._owners: dict[int, Hdf5] = {}
        for name, file in zip(names, self.files, strict=True):
            self._merge(file, file.root, self.root)
            for place in (place for place in places if name in places[place]):
                if not (file.root.group(place) or Group()).datasets:
                    raise UnreadableSource(f"{file.what} lacks {place}, which {index.name} lists")

    def tensor(self, dataset: Dataset) -> Tensor:
        return self._owners[id(dataset)].tensor(dataset)

    def _merge(self, file: Hdf5, part: Group, whole: Group) -> None:
        if twice := part.datasets.keys() & whole.datasets.keys():
            path = part.datasets[min(twice)].path.decode(errors="replace")
            raise UnreadableSource(f"{self.what}: two shards hold {path}")
        whole.attributes |= part.attributes
        whole.datasets |= part.datasets
        self._owners |= {id(dataset): file for dataset in part.datasets.values()}
        for name, group in part.groups.items():
            self._merge(file, group, whole.groups.setdefault(name, Group()))


def _places(index: Path) -> dict[str, list[str]]:
    """The shards of each group."""
    places = load_json(index.read_bytes(), str(index)).get("weight_map")
    if not isinstance(places, dict):
        raise UnreadableSource(f"{index} is neither HDF5 nor an index of sharded weights")
    return {place: [names] if isinstance(names, str) else names for place, names in places.items()}


def refuse_single_shard(path: Path, root: Group) -> None:
    """Only the first shard has the model's own `vars`, and only its name gives that one away."""
    numbered = re.fullmatch(r"(.*)_([0-9]{5})\.weights\.h5", path.name, re.DOTALL)
    if numbered and (index := path.with_name(f"{numbered[1]}.weights.json")).is_file():
        names = {name for names in _places(index).values() for name in names}
        if names == {path.name}:
            return
        if path.name in names:
            raise Refused(f"{path} is one shard of {len(names)}, not the model: convert {index}")
    advice = "convert the .weights.json that lists all shards"
    if "vars" not in root.groups:
        raise Refused(f"{path} is one shard of several, not the model: {advice}")
    if numbered and not int(numbered[2]):
        raise Refused(
            f"{path} is named as Keras names the first of several shards: {advice}. "
            "If it holds the whole model, give it a name without _00000"
        )
