"""The torch.nn modules for layers that are not recurrent. Tensors come in torch.nn's shapes."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping

from cudnn_convert.checkpoint.checkpoint import Layer
from cudnn_convert.core.tensor import Tensor


class Unknown:
    """A setting that the source does not state. torch.nn cannot compute with its `...`.

    Not for a yes-or-no setting, where torch.nn would take the dots for yes.
    """

    def __repr__(self) -> str:
        return "..."


UNKNOWN = Unknown()


def unknown_settings(layer: Layer) -> list[str]:
    """The keywords of the constructor that were given as `UNKNOWN`."""
    return re.findall(r"(\w+)=\.\.\.[,)]", layer.constructor)


def torch_layer(
    name: str,
    sources: Iterable[str],
    module: str,
    state: Mapping[str, Tensor | None],
    *arguments: object,
    **keywords: object,
) -> Layer:
    """Any module. Keywords that are None are left out; `repr` keeps a file's text mere text."""
    texts = [*map(repr, arguments), *(f"{k}={v!r}" for k, v in keywords.items() if v is not None)]
    present = {role: tensor for role, tensor in state.items() if tensor}
    return Layer(name, f"nn.{module}({', '.join(texts)})", present, tuple(sources))


def linear(name: str, sources: Iterable[str], weight: Tensor, bias: Tensor | None) -> Layer:
    """`weight` is (outputs, inputs)."""
    outputs, inputs = weight.shape
    state = {"weight": weight, "bias": bias}
    return torch_layer(
        name, sources, "Linear", state, inputs, outputs, bias=None if bias else False
    )


def embedding(name: str, sources: Iterable[str], weight: Tensor) -> Layer:
    """`weight` is (ids, features)."""
    return torch_layer(name, sources, "Embedding", {"weight": weight}, *weight.shape)


def convolution(
    name: str,
    sources: Iterable[str],
    weight: Tensor,
    bias: Tensor | None,
    *,
    groups: int | Unknown = 1,
    transposed: bool = False,
    **settings: object,
) -> Layer:
    """`weight` is (outputs, inputs / groups, *kernel); transposed, (inputs, outputs / groups, ...).

    `settings` are torch.nn's: stride, padding, dilation.
    """
    first, second, *kernel = weight.shape
    grouped = second * groups if isinstance(groups, int) else UNKNOWN
    channels = (first, grouped) if transposed else (grouped, first)
    return torch_layer(
        name,
        sources,
        f"Conv{'Transpose' * transposed}{len(kernel)}d",
        {"weight": weight, "bias": bias},
        *channels,
        kernel[0] if len(kernel) == 1 else tuple(kernel),
        **settings,
        groups=None if groups == 1 else groups,
        bias=None if bias else False,
    )


def batch_norm(
    name: str,
    sources: Iterable[str],
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Tensor,
    variance: Tensor,
    *,
    eps: float | Unknown | None,
    dimensions: int = 1,
) -> Layer:
    """A missing scale or offset becomes ones or zeros: torch.nn has both or neither."""
    state = {
        "weight": weight or Tensor.full(mean.shape, 1.0, mean.dtype),
        "bias": bias or Tensor.full(mean.shape, 0.0, mean.dtype),
        "running_mean": mean,
        "running_var": variance,
    }
    return torch_layer(name, sources, f"BatchNorm{dimensions}d", state, mean.size, eps=eps)
