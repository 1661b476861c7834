"""Records: the `NamedTuple`s that hold an operator's arguments or outputs.

A record's fields are its operator's parameters, in the order of the C++ function. A field may be
another record, whose fields then take its place in the schema. A tensor field's annotation gives
its `Role`, from which DTensor calls, `vmap` and the fused head's chunks derive what to do with it.
"""

from collections.abc import Sequence
from enum import Enum, auto
from types import NoneType
from typing import Annotated, Any, NamedTuple, TypeVar, get_args, get_origin, get_type_hints

import torch
from torch import Tensor

from torchext._torch_compat import trace_as


class Role(Enum):
    """How a tensor's dimensions relate to those of the logits."""

    LOGIT_SHAPED = auto()  # It has all the rows, and also the classes if it is floating.
    ROW_SHAPED = auto()  # It has all the rows, and any other dimensions are not the classes.
    PER_ROW = auto()  # It has one element, or broadcasts to the row shape.
    BROADCAST = auto()  # It broadcasts to the logits from the right, or is a vector of classes.
    CLASS_FIRST = auto()  # Its first dimension is the classes, and it has no rows.
    KEY = auto()  # It is a sampler's random key.
    REPLICATED = auto()  # Every row and every shard needs all of it. A plain `Tensor` has this.


type LogitShaped = Annotated[Tensor, Role.LOGIT_SHAPED]
type RowShaped = Annotated[Tensor, Role.ROW_SHAPED]
type PerRowTensor = Annotated[Tensor, Role.PER_ROW]
type Broadcast = Annotated[Tensor, Role.BROADCAST]
type ClassFirst = Annotated[Tensor, Role.CLASS_FIRST]
type Key = Annotated[Tensor, Role.KEY]

type SymInt = int  # An integer that can change between the calls of one compiled graph.
type OutputMask = Sequence[bool]  # Whether each of an operator's gradients is needed.
type Values = tuple[Any, ...]  # A flattened record.

_SCALAR_SCHEMA_TYPES: dict[Any, str] = {
    bool: "bool",
    int: "int",
    str: "str",
    float: "float",
    SymInt: "SymInt",
    OutputMask: "bool[]",
    torch.dtype: "ScalarType",
    torch.device: "Device",
}


@trace_as(lambda record_type, values: record_type(*values))
def make_record[Record](record_type: type[Record], values: Sequence[Any]) -> Record:
    """Return `record_type(*values)` in half the time. It neither checks nor has defaults."""
    return tuple.__new__(record_type, values)  # type: ignore[type-var]


class Field(NamedTuple):
    name: str
    schema_type: str
    role: Role | None  # None for a field that is not a tensor.

    def get_public_name(self) -> str:
        """`temperature_tensor` holds a tensor that was passed as `temperature`."""
        return self.name.removesuffix("_tensor")


def parse_field(name: str, annotation: Any) -> Field:
    suffix = "?" if NoneType in get_args(annotation) else ""
    if suffix:
        annotation, _ = get_args(annotation)
    if annotation in _SCALAR_SCHEMA_TYPES:
        return Field(name, _SCALAR_SCHEMA_TYPES[annotation] + suffix, None)
    role = Role.REPLICATED if annotation is Tensor else get_args(annotation.__value__)[1]
    return Field(name, "Tensor" + suffix, role)


def is_record_type(annotation: Any) -> bool:
    return hasattr(get_origin(annotation) or annotation, "_fields")


class RecordLayout[Record]:
    """Converts between a record, which may be generic in one other, and its flat values."""

    def __init__(self, record_type: type[Record]) -> None:
        self._type: Any = get_origin(record_type) or record_type
        self._nested: list[tuple[int, RecordLayout[Any]]] = []
        self.fields: list[Field] = []
        annotations = get_type_hints(self._type)
        for index, (name, annotation) in enumerate(annotations.items()):
            if isinstance(annotation, TypeVar):
                (annotation,) = get_args(record_type)
            elif is_record_type(annotation) and get_args(annotation):
                annotation = annotation[get_args(record_type)]
            if is_record_type(annotation):
                self._nested.append((index, nested := RecordLayout(annotation)))
                self.fields += nested.fields
            else:
                self.fields.append(parse_field(name, annotation))
        # This usual case has a shortcut in `flatten`, whose time shows in a small call.
        last_index = len(annotations) - 1
        self._nests_only_last = [(i, x._nested) for i, x in self._nested] == [(last_index, [])]  # noqa: SLF001
        self.indices = {field.name: index for index, field in enumerate(self.fields)}
        self.tensor_indices = [index for index, field in enumerate(self.fields) if field.role]
        self.scalar_indices = [index for index, field in enumerate(self.fields) if not field.role]

    def flatten(self, record: Record) -> Values:
        values: Any = record
        if self._nests_only_last:
            return values[:-1] + values[-1][:]  # Dynamo cannot add a record to a tuple.
        for index, nested in self._nested[::-1]:
            values = *values[:index], *nested.flatten(values[index]), *values[index + 1 :]
        return values

    def unflatten(self, values: Sequence[Any]) -> Record:
        for index, nested in self._nested:
            end = index + len(nested.fields)
            values = *values[:index], nested.unflatten(values[index:end]), *values[end:]
        return make_record(self._type, values)

    def to_dict(self, record: Record) -> dict[str, Any]:
        return {field.name: x for field, x in zip(self.fields, self.flatten(record), strict=True)}

    def from_dict(self, values: dict[str, Any]) -> Record:
        return self.unflatten([values[field.name] for field in self.fields])

    def replace(self, values: Values, **changes: Any) -> Values:
        replaced = list(values)
        for name, value in changes.items():
            replaced[self.indices[name]] = value
        return tuple(replaced)
