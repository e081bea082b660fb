"""Conditionals. One whose predicate is known, such as a training flag, leaves only its branch."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from cudnn_convert.frameworks.tensorflow.dataflow.ops import Edge, Op, origin
from cudnn_convert.frameworks.tensorflow.model.arithmetic import where
from cudnn_convert.frameworks.tensorflow.model.op_call import Item, is_known
from cudnn_convert.graph.nodes import BOOL, Unsupported

if TYPE_CHECKING:
    from cudnn_convert.frameworks.tensorflow.model.translator import Translator


class Conditional(NamedTuple):
    predicate: Edge
    if_false: Edge
    if_true: Edge


def is_conditional(op: Op) -> bool:
    """Whether it is the result of one."""
    return op.kind == "Merge" and all(edge.op.kind != "NextIteration" for edge in op.inputs)


def inputs_needed(translator: Translator, merge: Op) -> list[Edge]:
    found = translator.once(merge, lambda: _conditional(merge))
    if found is None:
        return []
    if found.predicate not in translator.items:
        return [found.predicate]
    predicate = translator.items[found.predicate]
    if not is_known(predicate):
        return [found.if_false, found.if_true]
    translator.taken[merge] = [found.if_true if predicate else found.if_false]
    return translator.taken[merge]


def result(translator: Translator, edge: Edge) -> Item:
    """If the predicate is known only at run time, both branches are computed."""
    found = translator.once(edge.op, lambda: _conditional(edge.op))
    if found is None or edge.port:
        raise Unsupported("it is no conditional of two branches")
    if edge.op in translator.taken:
        return translator.item(translator.taken[edge.op][0])
    predicate, other, chosen = map(translator.value, found)
    if other.dims != chosen.dims or predicate.rank:
        flag = origin(found.predicate).op
        advice = f"; fix it with --constant {flag.name}=false" if flag.kind == "Placeholder" else ""
        raise Unsupported(
            f"its branches may differ in shape, and its predicate is not known{advice}"
        )
    return other if other is chosen else where(predicate.cast(BOOL), chosen, other)


def _conditional(merge: Op) -> Conditional | None:
    if caller := merge.caller:
        if not caller.kind.endswith("If"):
            return None
        names = (caller.attribute(f"{name}_branch", "func").name for name in ("else", "then"))
        return Conditional(
            caller.inputs[0], *(caller.calls[name].returned[merge.position] for name in names)
        )
    switches = [_switch_of(edge) for edge in merge.inputs]
    by_port = {
        switch.port: edge for switch, edge in zip(switches, merge.inputs, strict=True) if switch
    }
    predicates = [switch.op.inputs[1] for switch in switches if switch]
    if len(switches) != 2 or len(by_port) != 2 or origin(predicates[0]) != origin(predicates[1]):
        return None
    return Conditional(predicates[0], by_port[0], by_port[1])


def _switch_of(edge: Edge) -> Edge | None:
    """The output of the nearest Switch that decides whether this edge is computed."""
    depth, seen = 0, set()
    while edge not in seen:
        seen.add(edge)
        op = edge.op
        if op.kind in ("Switch", "RefSwitch") and op.inputs[1].op.kind != "LoopCond":
            if not depth:
                return edge
            depth, edge = depth - 1, op.inputs[1]
        elif is_conditional(op) and not op.caller:
            depth, edge = depth + 1, op.inputs[0]
        elif op.inputs or op.controls:
            # Every input of an op in a branch is in the branch. A constant waits for its pivot.
            edge = op.inputs[0] if op.inputs else Edge(op.controls[0])
        else:
            break
    return None
