"""The types in the list API's signatures. tools/generate.py makes exact overloads of them."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, ClassVar, Protocol, TypeAlias, TypeVar

import torch
from torch import Tensor


class Dataclass(Protocol):
    """It is a container if it is registered with pytree."""

    __dataclass_fields__: ClassVar[dict[str, Any]]


Number: TypeAlias = bool | int | float | complex

# Only the outer level is spelled out. Checkers infer `object` for the items of a mixed container,
# and would take a string for an iterable of iterables.
Branch: TypeAlias = list[Any] | tuple[Any, ...] | Mapping[Any, Any] | Dataclass
Keyed: TypeAlias = Mapping[Any, Any] | torch.nn.ParameterDict | Dataclass

Tensors: TypeAlias = Iterable[Tensor | Branch | None] | Keyed
Scalars: TypeAlias = Number | Tensor | Iterable[Number | Tensor | Branch | None] | Keyed
Shape: TypeAlias = int | Sequence[int]
Shapes: TypeAlias = Iterable[Shape | Branch | None] | Keyed
Results: TypeAlias = Tensors  # in containers like those of the first argument
Written = TypeVar("Written", bound=Tensors)

Device: TypeAlias = torch.device | str | int | None
