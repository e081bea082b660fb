"""Plans the rewrite that leaves nothing of cuDNN or CUDA in a file."""

from __future__ import annotations

from dataclasses import replace

from cudnn_convert.checkpoint.checkpoint import Checkpoint
from cudnn_convert.core.arrays import FLOAT16, FLOAT32, DType, is_float
from cudnn_convert.core.notes import Note, listed
from cudnn_convert.errors import ConvertError, Refused, reading
from cudnn_convert.frameworks.torch7.file.objects import (
    TENSOR_CLASSES,
    Element,
    LuaInstance,
    LuaNode,
    TensorView,
)
from cudnn_convert.frameworks.torch7.read.classes import DEVICE_WRAPPERS, LOOKUP_TABLES
from cudnn_convert.frameworks.torch7.read.cudnn_cells import is_cudnn_rnn, refuse_packed
from cudnn_convert.frameworks.torch7.read.cudnn_differences import depends_on_size
from cudnn_convert.frameworks.torch7.read.layers import POOLINGS, kind_of, root_offset
from cudnn_convert.frameworks.torch7.read.stack_site import site_of
from cudnn_convert.frameworks.torch7.read.torch7_file import Torch7File
from cudnn_convert.frameworks.torch7.rewrite.change_class import INDEX_BUFFERS, factory_for, recast
from cudnn_convert.frameworks.torch7.rewrite.edits import Edits
from cudnn_convert.frameworks.torch7.rewrite.layers_to_cpu import on_cpu
from cudnn_convert.frameworks.torch7.write.factory import LONG
from cudnn_convert.frameworks.torch7.write.stack_modules import StackModules


def can_be_planned(checkpoint: Checkpoint) -> bool:
    """Whether `inspect` may suggest this rewrite. If not, the checkpoint gets a note on why."""
    try:
        with reading(checkpoint.path):
            plan(checkpoint.parsed(Torch7File), None)
    except ConvertError as error:
        checkpoint.notes.append(Note("caution", "", f"it cannot be rewritten for a CPU: {error}"))
        return False
    return True


def plan(document: Torch7File, dtype: DType | None) -> Edits:
    def retype(element: Element, _: LuaNode) -> Element:
        if not is_float(element.dtype):
            return Element(element.dtype)
        return Element(dtype or (FLOAT32 if element.dtype == FLOAT16 else element.dtype))

    edits = Edits(retype)
    _replace_stacks(document, edits)
    label = document.object_map.label
    obstacles: list[str] = []
    for module in document.object_map.instances:
        if is_cudnn_rnn(module):
            obstacles += filter(None, [document.recurrent.refusals.get(module)])
        elif module.name in DEVICE_WRAPPERS:
            edits.replaced[module] = module.child()
            edits.notes.append(Note("changed", label(module), "unwrapped"))
        elif module.is_cudnn:
            try:
                edits.replaced[module] = on_cpu(module, document)
            except Refused as cause:
                obstacles.append(f"{label(module)} {cause}")
            if (
                kind_of(module) in POOLINGS
                and depends_on_size(module)
                and document.is_visible(module)
            ):
                message = "ceil mode: it fails at sizes for which cuDNN's last window is undefined"
                edits.notes.append(Note("changed", label(module), message))
        elif module.name == "nn.Sqrt" and (offset := root_offset(module)):
            make = factory_for(module)
            shift = make.module("nn.AddConstant", constant_scalar=offset, inplace=False)
            edits.replaced[module] = make.sequential(shift, recast(module, module.name, eps=0))
        else:
            _reset_indices(module, edits)
    if obstacles:
        raise Refused(f"Torch7 has no exact CPU form of these layers: {listed(obstacles, 20)}")
    return edits


def _replace_stacks(document: Torch7File, edits: Edits) -> None:
    builder = StackModules(on_gpu=False)
    for module, stack in document.recurrent.stacks.items():
        if stack.layout != "cudnn":
            continue
        stack = replace(stack, dtype=edits.retype(Element(stack.dtype), module).dtype)
        site = site_of(stack)
        new = builder.build(stack, site, module.flag("train"))
        if site.remembers:  # from its output, which a later layer may overwrite in place
            make = builder.factory(stack.dtype)
            new = make.sequential(new, make.module("nn.Copy"))
        edits.replaced[module] = new
        if document.is_visible(module):
            edits.notes += builder.notes
            refuse_packed(module, document.facts.about(stack.name))
            if site.has_state:
                message = "its stored initial state is built in; setting hiddenInput has no effect"
                edits.notes.append(Note("changed", stack.name, message))
            if site.last_h:
                message = (
                    "it goes on from the state that its last call left, for a batch of "
                    f"{site.last_h.shape[1]}; after forget(), or a switch between training() and "
                    "evaluate(), it starts from zeros and takes any batch"
                )
                edits.notes.append(Note("changed", stack.name, message))
        builder.notes.clear()


def _reset_indices(module: LuaInstance, edits: Edits) -> None:
    """On a GPU, indices were often kept as floats, which the CPU's operations reject."""

    for key in INDEX_BUFFERS.get(module.name, ()):
        if module.is_on_gpu(key) and is_float(module.get(key).element.dtype):
            edits.fields[module.fields][key] = None
    if module.name in LOOKUP_TABLES and module.is_on_gpu("weight"):
        count = TensorView(TENSOR_CLASSES["torch.IntTensor"])
        edits.fields[module.fields].update(
            _input=TensorView(LONG), _count=count, _sorted=None, _indices=None
        )
