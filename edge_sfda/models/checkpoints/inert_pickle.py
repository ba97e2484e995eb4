"""Reading a pickle as plain data. Nothing that it names is imported or called."""

import pickle
from collections.abc import Callable
from typing import IO, Any


class Pickled:
    """Stands for a class or function that a pickle names, and for the result of calling one."""

    __slots__ = ("arguments", "items", "name", "state")

    def __new__(cls, *arguments: Any, **_keywords: Any) -> "Pickled":
        # The unpickler makes an instance as `kind.__new__(kind, ...)`, where `kind` is one of these too.
        return cls(*arguments) if isinstance(cls, Pickled) else super().__new__(cls)

    def __init__(self, name: str, arguments: tuple[Any, ...] = ()) -> None:
        self.name, self.arguments = name, arguments
        self.items: dict[Any, Any] = {}  # if it is a mapping
        self.state: Any = None

    def __call__(self, *arguments: Any) -> "Pickled":
        if self.name.endswith("._reconstructor"):  # how protocol 1 makes an instance
            return arguments[0](*arguments[2:])
        made = Pickled(self.name, arguments)
        if arguments and (isinstance(arguments[0], dict) or self.name == "collections.OrderedDict"):
            made.items.update(arguments[0])
        return made

    def __setitem__(self, key: Any, value: Any) -> None:
        self.items[key] = value

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __repr__(self) -> str:
        return self.name

    def append(self, _member: Any) -> None:
        """The members of lists and sets are of no interest."""

    add = append


class _Unpickler(pickle._Unpickler):  # the one in C insists on real classes
    def find_class(self, module: str, name: str) -> Pickled:
        return Pickled(f"{module}.{name}")


def unpickle(file: IO[bytes], persistent_load: Callable[[Any], Any] | None = None) -> Any:
    """Numbers, strings and built-in containers are themselves. Every other object is a `Pickled`."""
    reader = _Unpickler(file, encoding="latin1")  # Python 2 wrote NumPy's bytes as text
    if persistent_load:
        reader.persistent_load = persistent_load  # type: ignore[method-assign,assignment]
    return reader.load()
