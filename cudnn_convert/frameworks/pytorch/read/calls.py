"""Calls of torch's recurrent operators in a compiled program."""

from __future__ import annotations

import re
from dataclasses import dataclass

from cudnn_convert.checkpoint.checkpoint import Checkpoint
from cudnn_convert.core.names import unique_name
from cudnn_convert.core.notes import Note, counted, listed
from cudnn_convert.core.tensor import Tensor
from cudnn_convert.frameworks.pytorch.file.metadata import Described
from cudnn_convert.frameworks.pytorch.read.evidence import ROOT_NAME, Evidence
from cudnn_convert.frameworks.pytorch.read.state_dict import PARTS, member_name
from cudnn_convert.rnn.stack import GATES

OPERATORS = frozenset({*GATES, *(f"{cell}_cell" for cell in GATES)})
MODEL_ROUTE = "For the whole model, load it in PyTorch and use torch.onnx.export"
_STACK_WEIGHT = re.compile("weight_(ih|hh)")


@dataclass(frozen=True)
class RecurrentCall:
    operator: str
    weights: tuple[str, ...]
    """The names of the tensors in the operator's order; empty for one that is computed."""
    has_biases: bool
    num_layers: int = 1
    bidirectional: bool = False
    batch_first: bool | None = None
    module: str = ""
    """The path of the module that it came from, where that is known."""

    @property
    def described(self) -> Described:
        return Described(self.operator.removesuffix("_cell"), batch_first=self.batch_first)

    def roles(self) -> list[str]:
        """torch.nn's name for each weight."""
        parts = [PARTS["w"], PARTS["r"]]
        if self.has_biases:
            parts += [PARTS["bw"], PARTS["br"]]
        if self.operator.endswith("_cell"):
            return parts
        directions = (0, 1) if self.bidirectional else (0,)
        if len(self.weights) > len(parts) * len(directions) * self.num_layers:
            parts.append(PARTS["projection"])
        layers = range(min(self.num_layers, len(self.weights)))
        return [member_name(part, n, way) for n in layers for way in directions for part in parts]


def add_constants(
    checkpoint: Checkpoint,
    tensors: dict[str, Tensor],
    constants: dict[str, Tensor],
    calls: list[RecurrentCall],
    evidence: Evidence,
) -> None:
    """Adds a program's constants to `tensors` if they are its weights, as after freezing.

    Otherwise they are literals of its code, which `load_state_dict` would reject.
    """
    frozen = {call.weights: call for call in calls if constants.keys() & set(call.weights)}
    if calls and not frozen and not any(_STACK_WEIGHT.search(name) for name in tensors):
        checkpoint.refusals.append(
            f"the program calls {calls[0].operator} with weights that lack torch.nn's names. "
            "Convert the state dict of the model that it was made from"
        )
    if tensors and not frozen:
        if loose := [name for name, t in constants.items() if t not in tensors.values()]:
            message = f"{counted(len(loose), 'constant')} that no state dict would hold"
            checkpoint.notes.append(Note("dropped", "", f"{message}: {listed(loose)}"))
        return
    known = tensors | constants
    taken = {name.rpartition(".")[0] for name in tensors}
    for weights, call in frozen.items():
        prefix = unique_name(call.module or ROOT_NAME, taken)
        taken.add(prefix)
        roles = call.roles()
        if len(roles) != len(weights) or not known.keys() >= set(weights):
            checkpoint.refusals.append(
                f"{prefix}: the program computes some weights of this {call.operator} call. "
                "Convert the model's state dict instead"
            )
            continue
        tensors |= {f"{prefix}.{r}": known[name] for r, name in zip(roles, weights, strict=True)}
        evidence.described[prefix] = call.described
        message = f"named after torch.nn's layer; the program has {listed(weights, 2)}"
        checkpoint.export_notes.append(Note("changed", prefix, message))
    in_stacks = {name for weights in frozen for name in weights}
    for name, tensor in constants.items():
        if name not in in_stacks:
            tensors[unique_name(name, tensors)] = tensor
