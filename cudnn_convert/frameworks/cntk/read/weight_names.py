"""The names of the weights outside the stacks."""

from __future__ import annotations

from collections import Counter

from cudnn_convert.core.names import UniqueNames
from cudnn_convert.frameworks.cntk.file.ops import CONSTANT, DELAYS
from cudnn_convert.frameworks.cntk.read.constants import Constants
from cudnn_convert.frameworks.cntk.read.graph import CntkGraph, CntkNode


def name_weights(
    graph: CntkGraph, constants: Constants, in_stacks: set[CntkNode]
) -> dict[str, str]:
    """By uid, the name of each weight that something other than a stack's cells uses."""
    wanted = {}
    for uid in dict.fromkeys([*(v for node in graph.nodes for v in node.inputs), *graph.outputs]):
        tensor, variable = graph.weight(uid), graph.variables.get(uid, {})
        if tensor is None:
            continue
        users = [user for user in graph.users[uid] if user.op in DELAYS or user not in in_stacks]
        own, scope = variable.get("name", ""), users[0].scope if users else ()
        if not users and uid not in graph.outputs:
            continue
        # The 1 of `1 - x` inside a layer, and a state of zeros, are arithmetic and not weights.
        if variable["kind"] == CONSTANT and not own and users:
            if tensor.size == 1 and all(user.scope for user in users):
                continue
            if all(user.op in DELAYS for user in users) and constants.is_zero(uid):
                continue
        path = [block.name for block in scope[:-1] if block.name]
        path += [block.name or block.uid for block in scope[-1:]]
        wanted[uid] = ".".join([*path, own]) if own else uid
    counts = Counter(wanted.values())
    names = UniqueNames()
    return {
        uid: names.claim(name if counts[name] == 1 else _with_uid(name, uid))
        for uid, name in wanted.items()
    }


def _with_uid(name: str, uid: str) -> str:
    path, dot, leaf = name.rpartition(".")
    return f"{path}_{uid}.{leaf}" if dot else f"{leaf}_{uid}"
