"""A parsed file with what was found in it: what a rewrite and a whole model start from."""

from __future__ import annotations

from typing import Any

from cudnn_convert.checkpoint.checkpoint import ParsedFile
from cudnn_convert.checkpoint.facts import Facts, StackFacts
from cudnn_convert.frameworks.torch7.file.objects import Encoding, LuaInstance
from cudnn_convert.frameworks.torch7.read.classes import is_module
from cudnn_convert.frameworks.torch7.read.data_flow import ModuleFlow
from cudnn_convert.frameworks.torch7.read.find_stacks import find_recurrent
from cudnn_convert.frameworks.torch7.read.layers import LayerReader
from cudnn_convert.frameworks.torch7.read.object_map import ObjectMap
from cudnn_convert.frameworks.torch7.read.tensor_roles import sort_tensors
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

    def name(self, module: LuaInstance) -> str:
        return self.object_map.name(module) or "model"

    def about(self, module: LuaInstance) -> StackFacts:
        """The facts of a module that is no stack."""
        return self.facts.about(self.name(module))

    def modules(self) -> list[LuaInstance]:
        """Without the copies that are kept for each step or GPU."""
        return [m for m in self.object_map.instances if is_module(m) and self.is_visible(m)]

    def model_modules(self) -> list[LuaInstance]:
        """Without the losses that a checkpoint may hold beside its model."""
        return [module for module in self.modules() if "Criterion" not in module.name]

    def stacks(self) -> list[Stack]:
        return [s for module, s in self.recurrent.stacks.items() if self.is_visible(module)]
