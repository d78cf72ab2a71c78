"""Stand-ins for packages that the frameworks import and that these tests never use: kernels, servers and loggers."""

import sys
import typing
from importlib.machinery import ModuleSpec
from types import ModuleType

import typing_extensions


class _Anything(type):
    """Its classes can be subclassed, called and indexed."""

    def __new__(cls, name, bases, namespace, **options):
        return super().__new__(cls, name, bases, namespace)

    def __get_pydantic_core_schema__(cls, *_):
        return {"type": "any"}

    def __getattr__(cls, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return _Anything(name, (), {})

    def __call__(cls, *arguments, **options):
        if cls.__bases__ != (object,):
            return super().__call__(*arguments, **options)
        return cls

    def __getitem__(cls, key):
        return cls


class _Module(ModuleType):
    __version__ = "99.0"

    def __getattr__(self, name):
        return getattr(_Anything("stand_in", (), {}), name)


class _Finder:
    def __init__(self, names):
        self.prefixes = tuple(f"{name}." for name in names)

    def find_spec(self, name, path, target=None):
        return ModuleSpec(name, self, is_package=True) if f"{name}.".startswith(self.prefixes) else None

    def create_module(self, spec):
        return _Module(spec.name)

    def exec_module(self, module):
        pass


def stand_in_for(names):
    """Call it in a process of its own, since it cannot be undone."""
    sys.meta_path.insert(0, _Finder(names.split()))
    typing.override = typing_extensions.override  # of Python 3.12
