"""The file that is being written: its classes, their attributes, and the weights behind those."""

from __future__ import annotations

import ast
import functools
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from cudnn_convert.core.arrays import DType
from cudnn_convert.core.names import UniqueNames
from cudnn_convert.core.tensor import Tensor
from cudnn_convert.frameworks.pytorch.write.syntax import (
    INDENT,
    RESERVED,
    Code,
    call,
    identifier,
    statement_lines,
)

_MODULE_ATTRIBUTE = re.compile(
    r"forward(_\d+)?|training|train|eval|apply|compile|children|modules|parameters|buffers|to|type"
    r"|cpu|cuda|[ix]pu|mtia|half|float|double|bfloat16|zero_grad|to_empty|share_memory|extra_repr"
    r"|(load_)?state_dict|dump_patches|call_super_init|T_destination|requires_grad"
    r"|(add|get|set|named|register)_(\w*(module|parameter|buffer|children|state|hook)s?)"
)
"""The names that nn.Module uses itself."""
_CASTS = {"float64": "double", "float16": "half"}


def attribute_name(name: str) -> str:
    return f"{name}_layer" if _MODULE_ATTRIBUTE.fullmatch(name) else name


def class_name(name: str) -> str:
    return "".join(word[:1].upper() + word[1:] for word in name.split("_"))


@functools.cache
def templates() -> dict[str, str]:
    """The source of each helper function and class, by its name."""
    text = (Path(__file__).parent / "templates" / "helpers.py").read_text("utf-8")
    nodes = [n for n in ast.parse(text).body if isinstance(n, ast.FunctionDef | ast.ClassDef)]
    return {node.name: ast.get_source_segment(text, node) or "" for node in nodes}


@dataclass(frozen=True)
class ModuleSpec:
    """How to make one attribute of a class."""

    constructor: Code
    weights: Mapping[str, Tensor] = field(default_factory=dict)
    """By their names inside the module. The empty name is the attribute itself."""
    frozen: Sequence[str] = ()
    """The weights that must not train; the empty name stands for all."""
    zeroed: Sequence[str] = ()
    """The prefixes of a recurrent module's biases that the source lacks."""
    stays_in_eval: bool = False
    filled_in: Sequence[str] = ()
    """The weights that the source lacks, and that stand for no change."""


class SourceFile:
    def __init__(self, dtype: DType, readable_names: Mapping[str, str]) -> None:
        self.dtype, self.readable_names = dtype, readable_names
        self.state: dict[str, Tensor] = {}
        """The state dict. A shared weight stands under each of its names."""
        self.constructors: dict[str, str] = {}
        """Of the modules, by their paths."""
        self.stacks: dict[str, tuple[str, bool]] = {}
        """The path of each stack's module, and whether that is one of torch.nn's."""
        self.placeholders: dict[str, str] = {}
        """Their classes, by their paths."""
        self.names = UniqueNames({*RESERVED, *templates(), "Model", "load"})
        """Of the file's top level."""
        self.root = ModelClass(self, "Model", "")
        self._definitions: dict[str, str] = {}
        self._helpers: set[str] = set()
        self._owners: dict[Tensor, str] = {}
        self._ties: list[tuple[str, str]] = []

    def helper(self, name: str, *arguments: object, **keywords: object) -> Code:
        """A call of one of the templates, which the file then includes."""
        self._helpers.add(name)
        return call(name, *arguments, **keywords)

    def define(self, wanted: str, text: str) -> str:
        """Adds a class whose text has `{name}` for its name, unless it is there; gives the name."""
        if text not in self._definitions:
            self._definitions[text] = self.names.claim(wanted)
        return self._definitions[text]

    def store(self, path: str, tensor: Tensor, is_parameter: bool = True) -> None:
        self.state[path] = tensor
        if is_parameter and (owner := self._owners.setdefault(tensor, path)) != path:
            self._ties.append((path, owner))

    def holds(self, tensor: Tensor) -> bool:
        return tensor in self._owners

    def text(self) -> str:
        self.root.setup += [line for path, owner in self._ties for line in _tie(path, owner)]
        if cast := _CASTS.get(self.dtype.name):
            self.root.setup.append(f"{INDENT * 2}self.{cast}()")
        blocks = [
            *(text for name, text in templates().items() if name in self._helpers),
            *(text.replace("{name}", name, 1) for text, name in self._definitions.items()),
            *self.root.texts(),
            _LOAD,
        ]
        body = "\n\n\n".join(blocks)
        names = {node.id for node in ast.walk(ast.parse(body)) if isinstance(node, ast.Name)}
        imports = [
            "import torch" if "torch" in names else "",
            "from safetensors.torch import load_file",
            "from torch import Tensor, nn",
            "from torch.nn import functional as F" if "F" in names else "",
        ]
        return _HEAD + "\n".join(filter(None, imports)) + f"\n\n\n{body}\n"


_HEAD = '''"""A model converted by cudnn-convert. `load()` gives it with its weights."""

from __future__ import annotations

from pathlib import Path

'''
_LOAD = '''def load() -> Model:
    """The model with its converted weights, in evaluation mode."""
    model = Model()
    model.load_state_dict(load_file(Path(__file__).with_suffix(".safetensors")))
    return model.eval()'''


def _tie(path: str, owner: str) -> list[str]:
    """Through names as text: a path may hold the index of a cell."""
    line = f"{INDENT * 2}self.{path} = self.{owner}"
    if not re.search(r"\.\d", line) and len(line) <= 88:
        return [line]
    holder, _, leaf = path.rpartition(".")
    shared = call("self.get_parameter", owner)
    return [
        *statement_lines("holder = ", call("self.get_submodule", holder).text, 2),
        *statement_lines("", call("holder.register_parameter", leaf, shared).text, 2),
    ]


class ModelClass:
    """One nn.Module: the whole model, or a model inside it."""

    def __init__(self, file: SourceFile, name: str, prefix: str, source_path: str = "") -> None:
        self.file, self.name = file, name
        self.setup: list[str] = []
        """The lines of `__init__`."""
        self._prefix, self._source_path = prefix, source_path
        self._names = UniqueNames()
        self._attributes: dict[object, Code] = {}
        self._nested: dict[str, tuple[Code, ModelClass]] = {}
        self._methods: dict[str, str] = {}
        self._in_eval: list[Code] = []

    def short_name(self, path: str, fallback: str, longest: int = 32) -> str:
        """A layer's name within this model, as an identifier."""
        path = self.file.readable_names.get(path, path)
        return identifier(path.removeprefix(f"{self._source_path}/"), fallback, longest)

    def path_of(self, attribute: Code) -> str:
        """From the whole model."""
        return self._prefix + attribute.text.removeprefix("self.")

    def attribute(self, path: str, kind: str, module: ModuleSpec) -> Code:
        """`self.NAME` for the module. The same module of the same layer is made once."""
        own_weights = (t for leaf, t in module.weights.items() if leaf not in module.filled_in)
        key = path, module.constructor, *own_weights
        if key not in self._attributes:
            name = self._claim(path, kind)
            own = self._attributes[key] = Code(f"self.{name}")
            self._add_line(f"{own} = ", module.constructor)
            self.file.constructors[self._prefix + name] = module.constructor.text
            for leaf, tensor in module.weights.items():
                full = f"{self._prefix}{name}.{leaf}".rstrip(".")
                self.file.store(full, tensor, is_parameter=not leaf.startswith("running_"))
            for leaf in module.frozen:
                self._add_line("", call(f"{own}.{leaf}".rstrip(".") + ".requires_grad_", False))
            for prefix in module.zeroed:
                self._add_line("", self.file.helper("freeze_at_zero", own, prefix))
            if module.stays_in_eval:
                self._in_eval.append(own)
                self._add_line("", own.method("eval"))
        return self._attributes[key]

    def buffer(self, key: object, path: str, value: Code, stored: Tensor | None) -> Code:
        """A constant that moves with the model. Unless it is `stored`, `value` is all of it."""
        if key not in self._attributes:
            name = self._claim(path, "constant")
            self._attributes[key] = Code(f"self.{name}")
            persistent = None if stored else False
            self._add_line("", call("self.register_buffer", name, value, persistent=persistent))
            if stored:
                self.file.store(self._prefix + name, stored, is_parameter=False)
        return self._attributes[key]

    def nested(self, path: str) -> tuple[Code, ModelClass]:
        """The attribute and the class of a model inside this one."""
        if path not in self._nested:
            name = self._claim(path, "model")
            prefix = f"{self._prefix}{name}."
            inner = ModelClass(self.file, self.file.names.claim(class_name(name)), prefix, path)
            self._nested[path] = Code(f"self.{name}"), inner
            self._add_line(f"self.{name} = ", call(inner.name))
        return self._nested[path]

    def method(self, text: str) -> str:
        """Adds a forward method whose text has `forward` for its name; gives its real name.

        A model that is called in ways that need different code gets further methods.
        """
        count = len(self._methods)
        return self._methods.setdefault(text, f"forward_{count + 1}" if count else "forward")

    def texts(self) -> Iterator[str]:
        """The classes inside this one, and then itself."""
        for _, inner in self._nested.values():
            yield from inner.texts()
        start = [f"{INDENT}def __init__(self) -> None:", f"{INDENT * 2}super().__init__()"]
        methods = ["\n".join([*start, *self.setup])] if self.setup else []
        methods += [t.replace("def forward", f"def {n}", 1) for t, n in self._methods.items()]
        if self._in_eval:
            lines = [
                "def train(self, mode: bool = True) -> nn.Module:",
                '    """Frozen batch normalisation keeps its statistics."""',
                "    super().train(mode)",
                *(f"    {module}.eval()" for module in self._in_eval),
                "    return self",
            ]
            methods.append("\n".join(INDENT + line for line in lines))
        yield f"class {self.name}(nn.Module):\n" + "\n\n".join(methods)

    def _claim(self, path: str, kind: str) -> str:
        return self._names.claim(attribute_name(self.short_name(path, kind)))

    def _add_line(self, prefix: str, code: Code) -> None:
        self.setup += statement_lines(prefix, code.text, 2)
