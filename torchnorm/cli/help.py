"""How `--help` shows what a flag takes: `STR ...`, and not `{None}|{[STR [STR ...]]}`."""

import types
import typing
from typing import Any, Literal

from tyro.constructors import ConstructorRegistry, PrimitiveConstructorSpec, PrimitiveTypeInfo


def plain_types() -> ConstructorRegistry:
    """Only for printing the help, since its rule reads no value."""
    registry = ConstructorRegistry()

    @registry.primitive_rule
    def described(flag: PrimitiveTypeInfo) -> PrimitiveConstructorSpec[Any] | None:
        if flag.type_origin not in (types.UnionType, typing.Union, tuple):
            return None
        return PrimitiveConstructorSpec(
            nargs="*",
            metavar=_text(flag.type),
            instance_from_str=tuple,
            is_instance=lambda value: True,
            str_from_instance=lambda value: [*map(str, value if type(value) is tuple else [value])],
        )

    return registry


def _text(kind: Any) -> str:
    origin, parts = typing.get_origin(kind), typing.get_args(kind)
    if origin is None:
        return {...: "...", bool: "True|False"}.get(kind) or kind.__name__.upper()
    if origin is Literal:
        return "|".join(parts)
    texts = [_text(part) for part in parts if part is not types.NoneType]
    if origin is dict:
        return " ".join([*texts, "..."])
    return " ".join(texts) if origin is tuple else "|".join(texts)
