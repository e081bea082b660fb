"""Plans the rewrite that moves a model to the GPU, with cudnn's classes wherever they are exact."""

from __future__ import annotations

from dataclasses import replace

from cudnn_convert.containers.limits import MAX_DEPTH
from cudnn_convert.core.arrays import FLOAT32, is_float
from cudnn_convert.errors import Refused
from cudnn_convert.frameworks.torch7.file.objects import (
    Element,
    LuaInstance,
    LuaNode,
    Table,
    TensorView,
)
from cudnn_convert.frameworks.torch7.read.classes import (
    BIDIRECTIONAL_WRAPPERS,
    LOOKUP_TABLES,
    gives_tensor,
    has_own_code,
    is_module,
)
from cudnn_convert.frameworks.torch7.read.containers import unchained
from cudnn_convert.frameworks.torch7.read.cpu_cells import remembers
from cudnn_convert.frameworks.torch7.read.layers import root_offset
from cudnn_convert.frameworks.torch7.read.object_map import ObjectMap
from cudnn_convert.frameworks.torch7.read.stack_site import site_of, with_site
from cudnn_convert.frameworks.torch7.read.torch7_file import Torch7File
from cudnn_convert.frameworks.torch7.rewrite.change_class import INDEX_BUFFERS
from cudnn_convert.frameworks.torch7.rewrite.edits import Edits
from cudnn_convert.frameworks.torch7.rewrite.layers_to_cudnn import on_cudnn
from cudnn_convert.frameworks.torch7.write.factory import LONG
from cudnn_convert.frameworks.torch7.write.stack_modules import StackModules
from cudnn_convert.rnn.stack import Stack

_GIVING_TABLES = (
    "nn.SplitTable",
    "nn.ReverseTable",
    "nn.ZipTable",
    "nn.MapTable",
    "nn.NarrowTable",
    "nn.FlattenTable",
    "nn.ConcatTable",
    "nn.ParallelTable",
)


def plan(document: Torch7File) -> Edits:
    if document.recurrent.refusals:
        raise Refused("; ".join(document.recurrent.refusals.values()))
    data = _outside_modules(document.object_map)

    def retype(element: Element, node: LuaNode) -> Element:
        return Element(FLOAT32, True) if is_float(element.dtype) and node not in data else element

    planner = _Planner(document, Edits(retype))
    for module in document.modules():
        planner.visit(module)
    for module in document.modules():
        if module.name == "nn.LanguageModel":  # it calls resetStates() on each of these
            layers = (planner.edits.resolve(layer) for layer in module.entries("rnns"))
            bare = (next(iter(layer.children()), layer) for layer in layers)
            planner.edits.fields[module.fields]["rnns"] = Table.of(bare)
    return planner.edits


def _outside_modules(object_map: ObjectMap) -> set[LuaNode]:
    """What no module holds is the user's data, and stays on the host."""
    data: set[LuaNode] = set()
    for node, place in object_map.places.items():
        if not is_module(node) and (place.holder is None or place.holder in data):
            data.add(node)
    held = (node for node in object_map.places if isinstance(node, TensorView) and node not in data)
    return data - {view.storage for view in held}


class _Planner:
    def __init__(self, document: Torch7File, edits: Edits) -> None:
        self.document, self.edits, self.object_map = document, edits, document.object_map
        self.stacks = document.recurrent.stacks
        self.builder = StackModules(on_gpu=True)
        self.make = self.builder.factory(FLOAT32)

    def visit(self, module: LuaInstance) -> None:
        stack, replaced = self.stacks.get(module), self.edits.replaced
        if stack and stack.layout == "gemm" and not site_of(stack).stepwise:
            replaced[module] = self._sequence_form(stack)
        elif module in self.document.recurrent.parts or has_own_code(module):
            return
        elif module.name in BIDIRECTIONAL_WRAPPERS:  # their other fields repeat the old cells
            replaced[module] = module.child()
        elif module.name == "nn.Sequencer":
            self._split_loop(module)
        elif new := on_cudnn(module, self.document.flow):
            replaced[module] = new
        else:
            self._reset_scratch(module)

    def _rnn(self, stack: Stack) -> LuaInstance:
        site = site_of(stack)
        from_table = self.document.flow.gets_table(site.module)
        if not site.has_state and (from_table or site.module.flag("_return_grad_h0")):
            raise Refused(f"{stack.name} takes its initial state as an input; cudnn.RNN cannot")
        return self.builder.build(replace(stack, dtype=FLOAT32), site, site.module.flag("train"))

    def _sequence_form(self, stack: Stack) -> LuaInstance:
        site, make = site_of(stack), self.make
        takes_table = site.takes_table or bool(site.sequencer and self._takes_table(site.sequencer))
        modules = [*(make.join_steps() if takes_table else ()), self._rnn(stack)]
        if site.halves:
            size = stack.shape.state_size
            halves = [make.narrow(3, start, size) for start in (0, size)]
            if takes_table:
                halves = [make.sequential(half, make.split_steps()) for half in halves]
            modules.append(make.concat_table(*halves))
        elif takes_table:
            modules.append(make.split_steps())
        elif site.batch_first and site.module is not self.document.root:
            modules.append(make.module("nn.Contiguous"))  # it gives a transposed view
        return make.chain(*modules)

    def _split_loop(self, sequencer: LuaInstance) -> None:
        """Takes the cells out of a loop over several layers; the others get loops of their own."""
        layers = unchained(sequencer.child(), self.stacks)
        cells = [self.stacks[layer] for layer in layers if layer in self.stacks]
        if not cells or not all(site_of(stack).stepwise for stack in cells):
            return
        if len(cells) > len({site_of(stack).module for stack in cells}):
            return  # a cell that is called twice in a step has one state for both
        make, remembering, modules = self.make, remembers(sequencer), list[LuaInstance]()
        takes_table = self._takes_table(sequencer)
        for layer in layers:
            if stack := self.stacks.get(layer):
                rnn = self._rnn(with_site(stack, remembers=remembering))
                modules += [*make.join_steps(), rnn, make.split_steps()] if takes_table else [rnn]
            else:
                modules.append(make.sequencer(make.stepper("nn.Recursor", layer), remembering))
        self.edits.replaced[sequencer] = make.sequential(*modules)

    def _takes_table(self, sequencer: LuaInstance) -> bool:
        """nn.Sequencer takes a tensor or a table of steps, and gives the same."""
        step = next(iter(sequencer.entries("tableoutput")), None)
        if isinstance(step, TensorView) and len(step.size) == 1:
            name = self.object_map.label(sequencer)
            raise Refused(f"{name} runs without a batch axis, which cudnn.RNN needs")
        module = sequencer
        for _ in range(MAX_DEPTH):
            if isinstance(module.get("output"), TensorView) or module.entries("output"):
                return isinstance(module.get("output"), Table)
            if self._is_zipped(module):
                return True
            feeder = self.document.flow.feeder(module)
            if feeder is None:
                break
            if feeder.name in _GIVING_TABLES or gives_tensor(feeder):
                return feeder.name in _GIVING_TABLES
            if feeder.name != "nn.Sequencer":
                break
            module = feeder
        found_in = "what the model's forward gives it: a table of steps, or one tensor"
        about = self.document.about(sequencer)
        return about.ask("takes_table", (False, True), found_in, has_default=False)

    def _is_zipped(self, module: LuaInstance) -> bool:
        """Whether it lies in a branch of the nn.BiSequencer that merges tables of steps."""
        outer = (place.node for place in self.object_map.places[module].ancestors())
        return any(
            isinstance(node, LuaInstance)
            and node.name == "nn.BiSequencer"
            and "fwdSeq" in node.fields
            for node in outer
        )

    def _reset_scratch(self, module: LuaInstance) -> None:
        fields = self.edits.fields[module.fields]
        for key in INDEX_BUFFERS.get(module.name, ()):
            if isinstance(module.get(key), TensorView) and not module.is_on_gpu(key):
                fields[key] = None
        if module.name == "nn.Sqrt":  # only a GPU adds its eps
            fields["eps"] = root_offset(module)
        if module.name in LOOKUP_TABLES:
            for key in ("_input", "_count", "_sorted", "_indices"):
                fields[key] = TensorView(replace(LONG, on_gpu=True))
        if module.name == "nn.Recursor":  # its copies of the step would keep the old classes
            fields.update(sharedClones=Table.of(module.children()[:1]), nSharedClone=None)
