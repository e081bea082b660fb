"""Plans the rewrite that leaves nothing of cuDNN or CUDA in a file."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from cudnn_convert.core.arrays import FLOAT16, FLOAT32, DType, is_float
from cudnn_convert.core.notes import Note, listed
from cudnn_convert.errors import Refused
from cudnn_convert.frameworks.torch7.file.objects import (
    TENSOR_CLASSES,
    Element,
    LuaInstance,
    LuaNode,
    TensorView,
)
from cudnn_convert.frameworks.torch7.read.cudnn_cells import is_cudnn_rnn, refuse_packed
from cudnn_convert.frameworks.torch7.read.document import Torch7File
from cudnn_convert.frameworks.torch7.read.layers import POOLINGS, kind_of, root_offset
from cudnn_convert.frameworks.torch7.read.sites import site_of
from cudnn_convert.frameworks.torch7.read.wiring import DEVICE_WRAPPERS, has_own_code
from cudnn_convert.frameworks.torch7.rewrite import cudnn_layers
from cudnn_convert.frameworks.torch7.rewrite.cudnn_pooling import depends_on_size
from cudnn_convert.frameworks.torch7.rewrite.edits import Edits
from cudnn_convert.frameworks.torch7.rewrite.replacement import (
    INDEX_BUFFERS,
    LOOKUP_TABLES,
    factory_for,
    recast,
)
from cudnn_convert.frameworks.torch7.write.modules import LONG
from cudnn_convert.frameworks.torch7.write.stack_modules import StackModules


def plan(document: Torch7File, dtype: DType | None) -> Edits:
    def retype(element: Element, _: LuaNode | None = None) -> Element:
        if not is_float(element.dtype):
            return Element(element.dtype)
        return Element(dtype or (FLOAT32 if element.dtype == FLOAT16 else element.dtype))

    edits = Edits(retype)
    _replace_stacks(document, edits, lambda old: retype(Element(old)).dtype)
    obstacles: list[str] = []
    for module in document.object_map.instances:
        if is_cudnn_rnn(module):
            obstacles += filter(None, [document.recurrent.refusals.get(module)])
        elif module.name in DEVICE_WRAPPERS:
            edits.replaced[module] = module.child()
            edits.notes.append(Note("changed", document.object_map.label(module), "unwrapped"))
        elif module.name.startswith("cudnn."):
            try:
                edits.replaced[module] = _replacement(module, document, edits)
            except Refused as cause:
                obstacles.append(f"{document.object_map.label(module)} {cause}")
        elif module.name == "nn.Sqrt" and (offset := root_offset(module)):
            make = factory_for(module)
            shift = make.module("nn.AddConstant", constant_scalar=offset, inplace=False)
            edits.replaced[module] = make.sequential(shift, recast(module, module.name, eps=0))
        else:
            _reset_indices(module, edits)
    if obstacles:
        raise Refused(f"no exact CPU form: {listed(obstacles, 20)}")
    return edits


def _replace_stacks(document: Torch7File, edits: Edits, choose: Callable[[DType], DType]) -> None:
    builder = StackModules(on_gpu=False)
    for module, stack in document.recurrent.stacks.items():
        if stack.layout != "cudnn":
            continue
        stack, site = replace(stack, dtype=choose(stack.dtype)), site_of(stack)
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
            if site.left_h:
                message = (
                    "it goes on from the state that its last call left, for a batch of "
                    f"{site.left_h.shape[1]}; after forget(), or a switch between training() and "
                    "evaluate(), it starts from zeros and takes any batch"
                )
                edits.notes.append(Note("changed", stack.name, message))
        builder.notes.clear()


def _replacement(module: LuaInstance, document: Torch7File, edits: Edits) -> LuaInstance:
    convert = cudnn_layers.REPLACEMENTS.get(kind_of(module))
    if convert is None:
        raise Refused("has no counterpart in nn")
    if has_own_code(module):
        raise Refused("carries Lua code of its own")
    cudnn_layers.check_settings(module)
    if kind_of(module) in POOLINGS and depends_on_size(module) and document.is_visible(module):
        message = "it raises an error for a size at which cuDNN's last window is undefined"
        edits.notes.append(
            Note("changed", document.object_map.label(module), f"ceil mode: {message}")
        )
    return convert(module, document)


def _reset_indices(module: LuaInstance, edits: Edits) -> None:
    """On a GPU, indices were often kept as floats, which the CPU's operations reject."""

    def on_gpu(key: str) -> bool:
        view = module.get(key)
        return isinstance(view, TensorView) and view.element.on_gpu

    for key in INDEX_BUFFERS.get(module.name, ()):
        if on_gpu(key) and is_float(module.get(key).element.dtype):
            edits.fields[module.fields][key] = None
    if module.name in LOOKUP_TABLES and on_gpu("weight"):
        count = TensorView(TENSOR_CLASSES["torch.IntTensor"])
        edits.fields[module.fields].update(
            _input=TensorView(LONG), _count=count, _sorted=None, _indices=None
        )
