"""Turning the settings `extension` and `extension_kwargs` into a run's Extension objects."""

import copy
import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from ppg_mpi.config import Config
from ppg_mpi.config.functions import import_function, listed
from ppg_mpi.envs.credentials import revealed, without_secrets_of
from ppg_mpi.errors import InputError, did_you_mean
from ppg_mpi.models.phasic import PhasicValueModel
from ppg_mpi.training.extension import Extension


class Recipe(NamedTuple):
    """The class or function that makes one extension, and the keyword arguments to call it with."""

    name: str  # `name` is the extension's name as config.json records it.
    function: Callable[..., Any]
    # `options` holds the entries of `extension_kwargs` that are meant for this extension.
    options: dict[str, Any]

    @property
    def short_name(self) -> str:
        """The name of the class or function, without its module and arguments."""
        return self.name.partition("(")[0].rpartition(":")[2].rpartition(".")[2]

    @property
    def parameters(self) -> dict[str, Any]:
        """The default of each keyword parameter, leaving out the first parameter, which takes the model."""
        kinds = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)
        return {one.name: one.default for one in _signature(self.function)[1:] if one.kind in kinds}

    @property
    def takes_any_keyword(self) -> bool:
        return any(one.kind == one.VAR_KEYWORD for one in _signature(self.function))

    def make(self, model: PhasicValueModel) -> Extension:
        """Make the extension, and raise InputError if that fails or gives another kind of object."""
        contract = f"The extension {self.name} must take the model and return a ppg_mpi.Extension"
        try:
            extension = self.function(model, **copy.deepcopy(self.options))
        except InputError:
            raise
        except Exception as error:
            raise InputError(without_secrets_of(self.options, f"{contract}: {error!r}")) from error
        if not isinstance(extension, Extension):
            raise InputError(f"{contract}, not a {type(extension).__name__}.")
        return extension


def recipes_of(config: Config, given: Any = None) -> list[Recipe]:
    """Return a recipe for each of the run's extensions, in order.

    `given` is the `extension` argument from Python. Its items correspond to the last names in
    `config.extensions`, since a preset's own extension may come first.
    """
    names = config.extensions
    if config.extension_kwargs and not names:
        raise InputError(
            "extension_kwargs has arguments for an extension, but the run has none. Set extension too."
        )
    items = listed(given)
    recipes = []
    for name, item in zip(names, [*names[: len(names) - len(items)], *items], strict=True):
        if isinstance(item, Extension):
            raise InputError(f"Pass the class {type(item).__name__} as extension, not an object of it.")
        recipes.append(Recipe(name, item if callable(item) else import_function("extension", name), {}))
    if config.keeps_presets_extension and any(_extends(one, recipes[0]) for one in recipes[1:]):
        del recipes[0]
    _distribute_options(revealed(config.extension_kwargs or {}, "extension_kwargs"), recipes)
    return recipes


def _extends(recipe: Recipe, base: Recipe) -> bool:
    """Return whether `recipe` makes a subclass of `base`'s class. Such a subclass replaces a preset's own."""
    kind = _unwrapped(recipe.function)
    return isinstance(kind, type) and issubclass(kind, _unwrapped(base.function))


def _distribute_options(options: Mapping[str, Any], recipes: Sequence[Recipe]) -> None:
    """Give each option to the one extension that takes it. A dict under a class's name is for that class."""
    for key, value in options.items():
        namesakes = [one for one in recipes if one.short_name == key]
        if namesakes and isinstance(value, dict):
            for inner, inner_value in value.items():
                _recipe_taking(inner, namesakes).options[inner] = inner_value
        else:
            _recipe_taking(key, recipes).options.setdefault(key, value)


def _recipe_taking(key: str, recipes: Sequence[Recipe]) -> Recipe:
    takers = [one for one in recipes if key in one.parameters]
    takers = takers or [one for one in recipes if one.takes_any_keyword]
    if not takers:
        known = [name for one in recipes for name in one.parameters]
        hint = did_you_mean(key, known) or f" The options are: {', '.join(known) or 'none'}."
        names = " or ".join(one.short_name for one in recipes)
        raise InputError(f"extension_kwargs has {key!r:.60}, which is no argument of {names}.{hint}")
    if len(takers) > 1:
        first, second, *_ = (one.short_name for one in takers)
        raise InputError(
            f"extension_kwargs has {key}, which both {first} and {second} take. Say which is meant, as in "
            f"""{{"{first}": {{"{key}": ...}}}}, or --over extension_kwargs.{first}.{key}=..."""
        )
    return takers[0]


def _signature(function: Any) -> list[inspect.Parameter]:
    """Return a function's parameters. For a class, use `__init__`, as `Extension.__new__` takes anything."""
    kind = _unwrapped(function)
    if not isinstance(kind, type):
        return list(inspect.signature(function).parameters.values())
    return list(inspect.signature(kind.__init__).parameters.values())[1:]  # type: ignore[misc]


def _unwrapped(function: Any) -> Any:
    return function.func if isinstance(function, partial) else function
