"""Groups of classes that behave alike, and what a module does to the memory of its input."""

from __future__ import annotations

from cudnn_convert.frameworks.torch7.file.objects import STOCK_PACKAGES, LuaInstance, TensorView

BIDIRECTIONAL_WRAPPERS = ("nn.SeqBRNN", "nn.BiSequencer", "nn.SeqBLSTM", "nn.SeqBGRU")
DEVICE_WRAPPERS = ("nn.DataParallelTable", "nn.GPU")
DECORATORS = (
    *BIDIRECTIONAL_WRAPPERS,
    *("nn.Recursor", "nn.ReverseUnreverse", "nn.Decorator", "nn.Serial", "nn.NaN", "nn.Profile"),
)
"""These compute what their one child does."""
CHAINS = ("nn.Sequential", *DECORATORS, *DEVICE_WRAPPERS)
"""These call their children in a row."""
STEP_CELLS = (
    *("nn.Recurrence", "nn.LinearRNN", "nn.LookupRNN", "nn.Recurrent"),
    *("nn.LSTM", "nn.FastLSTM", "nn.GRU", "nn.MuFuRu"),
)
"""Cells whose step is made of ordinary modules, so that a whole model takes any equations."""
MASKING = ("nn.MaskZero", "nn.TrimZero")
BATCH_BRNNS = ("cudnn.BatchBRNN", "cudnn.BatchBRNNReLU")
"""From deepspeech.torch."""
LOOKUP_TABLES = ("nn.LookupTable", "nn.LookupTableMaskZero")
GRAPH_CLASSES = ("nngraph.Node", "graph.")
_SHARING = (
    *("nn.View", "nn.Reshape", "nn.Collapse", "nn.Squeeze", "nn.Unsqueeze", "nn.Replicate"),
    *("nn.Identity", "nn.Contiguous", "nn.Convert", "nn.GradientReversal", "nn.L1Penalty"),
    *("nn.ZeroGrad", "nn.CopyGrad", "nn.NormStabilizer"),
)
_PASSING_TABLES = ("nn.Identity", "nn.ZeroGrad", "nn.CopyGrad", "nn.ReverseSequence")
_TENSOR_FROM_PARTS = (
    *("nn.Concat", "nn.DepthConcat", "nn.Parallel", "nn.LookupTable", "nn.JoinTable"),
    *(f"nn.C{merge}Table" for merge in ("Add", "Sub", "Mul", "Div", "Max", "Min")),
)
_FORWARD_METHODS = (
    *("updateOutput", "forward", "_updateOutput"),
    *("getHiddenState", "getStepModule", "createIODescriptors"),
)


def is_module(node: object) -> bool:
    if not isinstance(node, LuaInstance) or node.name.startswith(GRAPH_CLASSES):
        return False
    return node.name.startswith(STOCK_PACKAGES) or "output" in node.fields


def has_own_code(module: LuaInstance) -> bool:
    """Whether a function stored in the module overrides a method that decides its output."""
    keeps_training = "evaluate" in module.fields and module.flag("train")
    return keeps_training or any(key in module.fields for key in _FORWARD_METHODS)


def is_inert_dropout(module: LuaInstance) -> bool:
    """Whether it changes nothing at inference. The first version of dropout scales there."""
    if module.name != "nn.Dropout" or module.flag("stochastic_inference"):
        return False
    return module.flag("v2") or module.get("p") == 0


def _works_in_place(module: LuaInstance) -> bool:
    # cudnn.convert leaves the field in two classes that ignore it.
    return module.flag("inplace") and module.name not in ("nn.Tanh", "nn.Sigmoid")


def overwrites_its_input(module: LuaInstance) -> bool:
    return _works_in_place(module) and not is_inert_dropout(module)


def shares_its_input(module: LuaInstance) -> bool:
    """Whether its output lies in the memory of its input."""
    # nn.Copy replaces its own code where there is no type to change.
    skips_copying = module.name == "nn.Copy" and has_own_code(module)
    return module.name in _SHARING or _works_in_place(module) or skips_copying


def gives_tensor(module: LuaInstance) -> bool:
    """Whether its output is known to be one tensor, and not a table."""
    name = module.name
    if not name.startswith(("nn.", "cudnn.")) or has_own_code(module) or name in _PASSING_TABLES:
        return False
    if name in _TENSOR_FROM_PARTS:
        return True
    is_leaf = "modules" not in module.fields and "module" not in module.fields
    return is_leaf and isinstance(module.get("output"), TensorView) and not name.endswith("Table")
