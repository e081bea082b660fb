"""Which layer gives a module its input, as far as the containers show without running."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

from cudnn_convert.containers.limits import MAX_DEPTH
from cudnn_convert.frameworks.torch7.file.objects import LuaInstance
from cudnn_convert.frameworks.torch7.read.classes import CHAINS, gives_tensor, shares_its_input
from cudnn_convert.frameworks.torch7.read.containers import graph_nodes
from cudnn_convert.frameworks.torch7.read.cpu_cells import is_cpu_cell
from cudnn_convert.frameworks.torch7.read.object_map import ObjectMap

_BRANCHING = ("nn.ConcatTable", "nn.Concat", "nn.DepthConcat")
_GIVING_TABLES = ("nn.ConcatTable", "nn.ParallelTable")


class ModuleFlow:
    def __init__(self, object_map: ObjectMap) -> None:
        self.object_map = object_map
        self._before: dict[LuaInstance, LuaInstance | None] = {}
        """The neighbour that gives each module its input, or the first entry of that."""
        self._joining: set[LuaInstance] = set()
        """Graph nodes with several inputs."""
        self._forked: set[LuaInstance] = set()
        """Modules whose input goes to others too."""
        for module in object_map.instances:
            if module.name == "nn.Sequential":
                layers = module.children()
                self._before.update(zip(layers[1:], layers, strict=False))
            elif module.name in _BRANCHING and len(module.children()) > 1:
                self._forked.update(module.children())
            elif module.name == "nn.gModule":
                self._add_graph(module)

    def _add_graph(self, graph: LuaInstance) -> None:
        nodes = graph_nodes(graph)
        readers = Counter(source for node in nodes for source in node.sources)
        for node in nodes:
            if node.module and node.sources:
                self._before[node.module] = node.sources[0].module
                if len(node.sources) > 1:
                    self._joining.add(node.module)
                if readers[node.sources[0]] > 1:
                    self._forked.add(node.module)

    def feeder(self, module: LuaInstance) -> LuaInstance | None:
        """The layer whose output is this module's input."""
        outer = self._with_same_input(module)[-1]
        return None if outer in self._joining else _last_layer(self._before.get(outer))

    def gets_table(self, module: LuaInstance) -> bool:
        """Whether its input is put together from several values."""
        outer = self._with_same_input(module)[-1]
        feeder = self.feeder(module)
        return outer in self._joining or bool(feeder and feeder.name in _GIVING_TABLES)

    def is_input_reused(self, module: LuaInstance) -> bool | None:
        """Whether another layer reads the memory of this one's input; None if nothing shows it."""
        passers = (module, *filter(shares_its_input, self._upstream(module)))
        if any(m in self._forked for passer in passers for m in self._with_same_input(passer)):
            return True
        if owner := self.memory_owner(module):
            if is_cpu_cell(owner) and owner.children():  # its output is its state
                return True
            return False if gives_tensor(owner) else None
        return False if self._gets_models_input(passers[-1]) else None

    def gets_contiguous(self, module: LuaInstance) -> bool:
        """Whether its input is known to be contiguous, given that the model's input is."""
        chain = [module, *self._upstream(module)]
        for layer in chain[1:]:
            if layer.name in ("nn.View", "nn.Reshape", "nn.Contiguous"):
                return True
            if layer.name == "nn.Replicate" or layer.flag("batchFirst"):  # these give strided views
                return False
        owner = self.memory_owner(module)
        return gives_tensor(owner) if owner else self._gets_models_input(chain[-1])

    def memory_owner(self, module: LuaInstance) -> LuaInstance | None:
        """The layer that owns the memory of this module's first input."""
        return next((m for m in self._upstream(module) if not shares_its_input(m)), None)

    def _gets_models_input(self, module: LuaInstance) -> bool:
        outermost = self._with_same_input(module)[-1]
        return outermost not in self._before and not self.object_map.owner(outermost)

    def _upstream(self, module: LuaInstance) -> Iterator[LuaInstance]:
        """Back along first inputs, as far as they are the same memory."""
        for _ in range(MAX_DEPTH):
            outer = self._with_same_input(module)[-1]
            before = _last_layer(self._before.get(outer))
            if before and before.name in _GIVING_TABLES:
                before = _last_layer(next(iter(before.children()), None))
            if before is None:
                return
            yield (module := before)
            if not shares_its_input(module):
                return

    def _with_same_input(self, module: LuaInstance) -> list[LuaInstance]:
        """The module, and the containers that hand it their own input."""
        found = [module]
        while found[-1] not in self._before and len(found) < MAX_DEPTH:
            outer = self.object_map.owner(found[-1])
            if outer is None or outer.name not in (*CHAINS, *_BRANCHING):
                break
            found.append(outer)
        return found


def _last_layer(module: LuaInstance | None) -> LuaInstance | None:
    for _ in range(MAX_DEPTH):
        if module is None or module.name not in CHAINS or not module.children():
            break
        module = module.children()[-1]
    return module
