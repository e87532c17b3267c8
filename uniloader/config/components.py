"""Building a component from its mapping. The constructor's signature is the schema."""

import inspect
import re
import typing
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Annotated, Any

from uniloader.config.conversion import convert
from uniloader.config.node import CfgNode
from uniloader.config.registry import Registry
from uniloader.utils.errors import ConfigError, UserError, WrongPathError, suggest

_IS_DATA_PATH = object()
_STARTS_WITH_PLACE = re.compile(r"(override |[^\n]*?:\d+: )?[A-Z_]{4,}(\.[^\s:]+)*: ")

DataPath = Annotated[str, _IS_DATA_PATH]
"""Marks a parameter whose option is a path, to be resolved against `DATA_ROOT`."""

DataPaths = Annotated[str | list[str], _IS_DATA_PATH]
"""Like `DataPath`, for one path or a list."""


@dataclass(frozen=True)
class Lazy:
    """A context value that costs something, and so is made only for a component that names it."""

    make: Callable[[], Any]


class Options(CfgNode):
    """What `from_config` receives: the component's own mapping, which notes the keys that are read."""

    @classmethod
    def of(cls, spec: CfgNode, context: Mapping[str, Any]) -> "Options":
        options = cls(spec, [spec._prefix], new_allowed=True)
        options.__dict__.update(context=context, _asked={"NAME"})
        return options

    def __getitem__(self, key: str) -> Any:
        if key not in self:
            near = [k for k in self if k not in self._asked and suggest(k, [key]).startswith("Did")]
            if near:
                raise ConfigError(f"{self.place(near[0])}: unknown option. Did you mean {key}?")
            raise ConfigError(f"{self.place('NAME')}: {self['NAME']} needs the option {key}. Add it.")
        return dict.__getitem__(self, key)

    def __getattr__(self, name: str) -> Any:
        return self[name] if name.isupper() else super().__getattr__(name)

    def __contains__(self, key: object) -> bool:
        self.__dict__.get("_asked", set()).add(key)
        return dict.__contains__(self, key)

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401

    def items(self) -> Any:
        self._asked.update(self)
        return dict.items(self)

    def build(self, registry: Registry, key: str) -> Any:
        """Build the component that the option `key` holds, in this one's context."""
        return build_component(registry, self.component(key), self.context)

    def refuse_unread(self) -> None:
        for key in self:
            if key not in self._asked:
                hint = suggest(key, self._asked - {"NAME"})
                raise ConfigError(f"{self.place(key)}: {self['NAME']} has no option {key}. {hint}")

    def _data_root(self) -> str:
        root_cfg = self.context.get("root_cfg")
        return super()._data_root() if root_cfg is None else root_cfg._data_root()


def build_component(registry: Registry, spec: CfgNode, context: Mapping[str, Any]) -> Any:
    """Build `spec`, as `CfgNode.component` returns it. The component gets whichever `context` it names."""
    with located(spec.place("NAME")):
        factory = registry.get(spec["NAME"])
        options = Options.of(spec, context)
        if hasattr(factory, "from_config"):
            arguments = factory.from_config(options, **_named_context(factory.from_config, context))
        else:
            arguments = plain_arguments(factory, options)
        options.refuse_unread()
        component = factory(**_named_context(factory, context, given=arguments), **arguments)
        if lacking := [member for member in registry.must_have if not hasattr(component, member)]:
            raise ConfigError(
                f"{spec['NAME']} has no {' and no '.join(lacking)}, which all {registry.name} need. "
                "Add that to its class."
            )
        return component


def plain_arguments(factory: Callable[..., Any], cfg: CfgNode, skip: Collection[str] = ()) -> dict[str, Any]:
    """The options in `cfg` as arguments of `factory`, checked against its signature.

    A `from_config` calls this for the options that need no work, and names the others in `skip`.
    """
    context = cfg.__dict__.get("context", {})
    annotations = _annotations(factory)
    parameters = inspect.signature(factory).parameters.values()
    named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD) and p.name not in skip]
    given = [p.name for p in named if p.name not in context and p.name.upper() in cfg]
    given += [p.name for p in named if p.name in context and dict.__contains__(cfg, p.name.upper())]
    if any(p.kind is p.VAR_KEYWORD for p in parameters):
        given = [key.lower() for key in cfg if key != "NAME" and key.isupper() and key.lower() not in skip]
    required = [p.name for p in named if p.default is p.empty and p.name not in context]
    arguments = {}
    for name in dict.fromkeys(given + required):
        annotation = annotations.get(name, Any)
        value = convert(cfg[name.upper()], annotation, cfg.place(name.upper()))
        arguments[name] = cfg.resolve(value) if _is_data_path(annotation) else value
    return arguments


@contextmanager
def located(place: str) -> Iterator[None]:
    """Put `place` before the message of a user's mistake inside the block, unless it has a place already."""
    try:
        yield
    except UserError as error:
        if _STARTS_WITH_PLACE.match(str(error)):
            raise
        raise type(error)(f"{place}: {error}") from error
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError, PermissionError) as error:
        raise WrongPathError(f"{place}: {error}. Check the path, and DATA_ROOT.") from error


def _named_context(
    function: Callable[..., Any], context: Mapping[str, Any], given: Collection[str] = ()
) -> dict[str, Any]:
    names = [name for name in inspect.signature(function).parameters if name in context and name not in given]
    return {name: value.make() if isinstance(value := context[name], Lazy) else value for name in names}


def _annotations(factory: Callable[..., Any]) -> dict[str, Any]:
    function = factory.__init__ if inspect.isclass(factory) else factory
    try:
        return typing.get_type_hints(function, include_extras=True)
    except (NameError, TypeError):  # names that exist only for a type checker leave the options unchecked
        return {}


def _is_data_path(annotation: Any) -> bool:
    return any(part is _IS_DATA_PATH or _is_data_path(part) for part in typing.get_args(annotation))
