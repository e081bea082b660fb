"""A TorchScript archive as data: its pickles are inert, and its code is only searched as text."""

from __future__ import annotations

import ast
import functools
import re
from dataclasses import dataclass
from typing import Any

from cudnn_convert.containers.archive import Archive
from cudnn_convert.containers.unpickle import load_pickle
from cudnn_convert.frameworks.pytorch.file.storage import (
    TorchStorage,
    require_little_endian,
    storage_type,
    zip_root,
)

_CLASS_START = re.compile(r"^(?=class |def )", re.MULTILINE)
_CLASS_NAME = re.compile(r"class (\w+)")
_MANGLING = re.compile(r"^__torch__\.?|\.?___torch_mangle_\d+")
_SETTING = re.compile(r"^  (\w+)(?: : Final\[\w+\])? = (.*)$", re.MULTILINE)


@dataclass(frozen=True)
class ScriptClass:
    module: str
    """Of the Python class that it was compiled from."""
    name: str
    code: str

    @functools.cached_property
    def settings(self) -> dict[str, Any]:
        """Its constants, and lists such as `__parameters__`."""
        return {name: _literal(text) for name, text in _SETTING.findall(self.code)}

    @property
    def is_module(self) -> bool:
        return self.code.startswith(f"class {self.name}(Module)")

    @property
    def has_methods(self) -> bool:
        """A traced module has none if the example never called it."""
        return "\n  def " in self.code


class ScriptArchive:
    def __init__(self, archive: Archive) -> None:
        require_little_endian(archive)
        self._archive, self._folder = archive, zip_root(archive)
        self._storages: dict[tuple[str, str], TorchStorage] = {}
        self.classes = self._classes()
        """By the module and the name that the pickle gives."""
        self.root = self._load("data")
        self.constants = self._load("constants")
        """The code calls them CONSTANTS.c0, CONSTANTS.c1, and so on."""

    def _load(self, name: str) -> Any:
        member = f"{self._folder}/{name}.pkl"
        self._archive.check(member)
        storage = functools.partial(self._storage, name)
        return load_pickle(self._archive.view(member), member, storage)

    def _storage(self, folder: str, saved: tuple[Any, ...]) -> TorchStorage:
        _, kind, key, *_ = saved
        place = f"{self._folder}/{folder}/{key}", storage_type(kind.name)
        if place not in self._storages:
            self._storages[place] = TorchStorage.in_archive(self._archive, *place)
        return self._storages[place]

    def _classes(self) -> dict[tuple[str, str], ScriptClass]:
        classes, start = {}, f"{self._folder}/code/"
        for member in self._archive.members:
            if member.startswith(start) and member.endswith(".py"):
                module = member.removeprefix(start).removesuffix(".py").replace("/", ".")
                original = _MANGLING.sub("", module) or "__main__"
                for code in _CLASS_START.split(self._archive.read(member).decode()):
                    if named := _CLASS_NAME.match(code):
                        classes[module, named[1]] = ScriptClass(original, named[1], code)
        return classes


def _literal(text: str) -> Any:
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError):
        return None  # such as inf, which no setting that we read can be
