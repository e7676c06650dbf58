"""Encodes an application's values so that equal values are equal bytes on every node."""

import copy
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import msgspec
from msgspec import inspect as types

from gauss.base.codec import encode

Encode = Callable[[Any], bytes]

_in_order = msgspec.msgpack.Encoder(order="deterministic").encode

_SCALARS = frozenset((str, bytes, int, float, bool, type(None)))
_UNKNOWN = (types.AnyType, types.RawType, types.CustomType)
_LENIENT = (*_UNKNOWN, types.DataclassType, types.TypedDictType)
_MUTABLE = (*_UNKNOWN, types.ListType, types.SetType, types.DictType, types.TypedDictType, types.ByteArrayType)


def encode_any(value: Any) -> bytes:
    return encode(_sorted(value))


def encoder(kind: Any) -> Encode:
    """The quickest encoder that is deterministic for values of this type."""
    return _in_order if all(map(_is_plain, _parts(types.type_info(kind)))) else encode_any


def _is_plain(part: types.Type) -> bool:
    """Whether the library's own deterministic order is enough."""
    if isinstance(part, types.DictType):
        return isinstance(part.key_type, types.StrType)
    # It leaves out a field that was decoded to its default.
    if isinstance(part, types.DataclassType):
        return all(field.required for field in part.fields)
    # It sorts sets by comparing their members, which need not have a total order.
    return not isinstance(part, (*_UNKNOWN, types.SetType, types.FrozenSetType))


def is_mutable(kind: Any) -> bool:
    """Whether a value of this type can be changed in place."""
    return any(
        isinstance(part, _MUTABLE)
        or (isinstance(part, types.StructType) and not part.cls.__struct_config__.frozen)
        or (isinstance(part, types.DataclassType) and not _is_frozen(part.cls))
        for part in _parts(types.type_info(kind))
    )


def may_nest(kind: Any) -> bool:
    """Whether decoding this type accepts data of any depth."""
    return any(
        isinstance(part, _LENIENT)
        or (isinstance(part, types.StructType) and not part.forbid_unknown_fields)
        or any(inner is part for child in _children(part) for inner in _parts(child))
        for part in _parts(types.type_info(kind))
    )


def _is_frozen(cls: Any) -> bool:
    return hasattr(cls, "__dataclass_params__") and cls.__dataclass_params__.frozen


def _parts(root: types.Type) -> Iterator[types.Type]:
    seen, waiting = {id(root)}, [root]
    while waiting:
        yield (part := waiting.pop())
        for child in _children(part):
            if id(child) not in seen:
                seen.add(id(child))
                waiting.append(child)


def _children(part: types.Type) -> Iterator[types.Type]:
    for value in msgspec.structs.astuple(part):
        for item in value if isinstance(value, tuple) else (value,):
            if isinstance(item, types.Field):
                yield item.type
            elif isinstance(item, types.Type):
                yield item


def _sorted(value: Any) -> Any:
    """An equivalent of `value` in which every set and dict has a fixed order."""
    if type(value) in _SCALARS:
        return value
    if isinstance(value, set | frozenset):
        return [msgspec.Raw(data) for data in sorted(map(encode_any, value))]
    if isinstance(value, dict):
        natural = set(map(type, value)) in ({str}, {int}, {bytes})
        return {key: _sorted(value[key]) for key in sorted(value, key=None if natural else encode_any)}
    if isinstance(value, list | tuple):
        return [_sorted(item) for item in value]
    if isinstance(value, msgspec.Struct):
        value = copy.copy(value)
        for name in value.__struct_fields__:
            msgspec.structs.force_setattr(value, name, _sorted(getattr(value, name)))
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: _sorted(getattr(value, field.name)) for field in dataclasses.fields(value)}
    return value
