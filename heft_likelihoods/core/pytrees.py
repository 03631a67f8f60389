"""Dataclasses as JAX pytrees whose large arrays are leaves and whose structure is static."""

from collections.abc import Callable, Iterable
from dataclasses import fields
from typing import Any, TypeVar

import jax

T = TypeVar("T")


class _StaticFields(tuple):
    """Field values that compare by identity, since they hold arrays and mappings."""

    def __hash__(self) -> int:
        return hash(tuple(map(id, self)))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _StaticFields) and list(map(id, self)) == list(map(id, other))

    def __ne__(self, other: object) -> bool:
        return not self == other


def register_pytree(*child_names: str) -> Callable[[type[T]], type[T]]:
    """Return a decorator that registers a dataclass as a pytree whose children are the fields `child_names`.

    Methods that JAX traces must treat those fields as JAX arrays, and may apply NumPy to the others.
    """

    def register_class(cls: Any) -> Any:
        static_names = [field.name for field in fields(cls) if field.name not in child_names]

        def flatten_instance(instance: Any) -> tuple[list[Any], _StaticFields]:
            children = [getattr(instance, name) for name in child_names]
            return children, _StaticFields(getattr(instance, name) for name in static_names)

        def unflatten_instance(static_values: _StaticFields, children: Iterable[Any]) -> Any:
            instance = object.__new__(cls)  # `__post_init__` can't run on traced children
            vars(instance).update(zip([*static_names, *child_names], [*static_values, *children], strict=True))
            return instance

        jax.tree_util.register_pytree_node(cls, flatten_instance, unflatten_instance)
        return cls

    return register_class
