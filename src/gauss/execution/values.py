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

_UNKNOWN = (types.AnyType, types.RawType, types.CustomType)
_LENIENT = (*_UNKNOWN, types.DataclassType, types.TypedDictType)
_MUTABLE = (*_UNKNOWN, types.ListType, types.SetType, types.DictType, types.TypedDictType, types.ByteArrayType)


def encode_any(value: Any) -> bytes:
    try:
        return _in_order(value)
    except TypeError:
        # The library orders only dicts with text keys, and sets whose members compare.
        return _encode_sorted(value)


def encoder(kind: Any) -> Encode:
    """The quickest encoder that is deterministic for values of this type."""
    parts = list(_parts(types.type_info(kind)))
    # Sets of sets do compare, but not in a total order.
    if any(isinstance(part, types.SetType | types.FrozenSetType) for part in parts):
        return _encode_sorted
    return encode_any if any(isinstance(part, (*_UNKNOWN, types.DictType)) for part in parts) else _in_order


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


def _encode_sorted(value: Any) -> bytes:
    return encode(_sorted(value))


def _sorted(value: Any) -> Any:
    """An equivalent of `value` in which every set and dict has a fixed order."""
    if isinstance(value, set | frozenset):
        return [msgspec.Raw(data) for data in sorted(map(_encode_sorted, value))]
    if isinstance(value, dict):
        natural = set(map(type, value)) in ({str}, {int}, {bytes})
        return {key: _sorted(value[key]) for key in sorted(value, key=None if natural else _encode_sorted)}
    if isinstance(value, list | tuple):
        return [_sorted(item) for item in value]
    if isinstance(value, msgspec.Struct):
        value = copy.copy(value)
        for name in value.__struct_fields__:
            msgspec.structs.force_setattr(value, name, _sorted(getattr(value, name)))
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: _sorted(getattr(value, field.name)) for field in dataclasses.fields(value)}
    return value
