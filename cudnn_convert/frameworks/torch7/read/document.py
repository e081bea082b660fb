"""A parsed file with what was found in it: what a rewrite and a whole model start from."""

from __future__ import annotations

from typing import Any

from cudnn_convert.checkpoint.checkpoint import Checkpoint, ParsedFile
from cudnn_convert.checkpoint.facts import Facts, StackFacts
from cudnn_convert.frameworks.torch7.file.objects import Encoding, LuaInstance
from cudnn_convert.frameworks.torch7.read.flow import ModuleFlow
from cudnn_convert.frameworks.torch7.read.layers import LayerReader
from cudnn_convert.frameworks.torch7.read.paths import ObjectMap, is_module
from cudnn_convert.frameworks.torch7.read.recurrent import find_recurrent
from cudnn_convert.frameworks.torch7.read.sites import Torch7Site
from cudnn_convert.frameworks.torch7.read.weights import sort_tensors
from cudnn_convert.rnn.stack import Stack


class Torch7File(ParsedFile):
    def __init__(self, root: Any, encoding: Encoding, facts: Facts) -> None:
        self.root, self.encoding, self.facts = root, encoding, facts
        self.object_map = ObjectMap(root)
        self.flow = ModuleFlow(self.object_map)
        self.recurrent = find_recurrent(self.flow, facts)
        self.layers = LayerReader(self.object_map)
        self.weights = sort_tensors(self.object_map, self.recurrent.parts)

    def is_visible(self, module: LuaInstance) -> bool:
        return not self.object_map.places[module].hidden

    def about(self, module: LuaInstance) -> StackFacts:
        """The facts of a module that is no stack."""
        return self.facts.about(self.object_map.name(module) or "model")

    def modules(self) -> list[LuaInstance]:
        """Without the copies that are kept for each step or GPU."""
        return [m for m in self.object_map.instances if is_module(m) and self.is_visible(m)]

    def stacks(self) -> list[Stack]:
        return [s for module, s in self.recurrent.stacks.items() if self.is_visible(module)]


def stacks_by_module(checkpoint: Checkpoint) -> dict[LuaInstance, Stack]:
    """The checkpoint's own stacks, which have the type that was asked for."""
    return {s.sites.module: s for s in checkpoint.stacks if isinstance(s.sites, Torch7Site)}
