"""Find the rules: ours, those of other packages, and those passed in."""

from __future__ import annotations

import dataclasses
import functools
import importlib
import inspect
import pkgutil
import sys
from collections.abc import Iterable, Mapping
from importlib.metadata import EntryPoint, entry_points
from typing import Any

from ..contract.faults import Rule, UnknownFailure
from ..errors import UsageError, UsageTypeError, describe

Names = str | Iterable[str] | None


def bundled(name: str) -> Any:
    """Return a module of `fxguard.passes` or `fxguard.models_zoo`.

    The engine knows them by name alone, and only here.
    """
    return importlib.import_module(f"fxguard.{name}")


def installed() -> list[Rule]:
    """Return a new instance of each built-in rule, and of each that another package declares."""
    found: list[Rule] = [UnknownFailure(), *(rule() for rule in _built_in_classes())]
    for entry in _entry_points(tuple(sys.path)):
        try:
            found.append(_instance(entry.load()))
        except Exception as error:
            raise UsageError(
                f"the rule {entry.value} from another package failed to load: {describe(error)}"
            ) from error
    return _unique(found)


@functools.cache
def _built_in_classes() -> list[type[Rule]]:
    package, classes = bundled("passes"), []
    for info in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
        module = importlib.import_module(info.name)
        classes += [value for value in vars(module).values() if _is_rule_class(value) and value.__module__ == info.name]
    return classes


@functools.lru_cache(maxsize=1)
def _entry_points(path: tuple[str, ...]) -> list[EntryPoint]:
    """Return the entry points of installed rules.

    Reading every package's metadata takes longer than checking a small model, so it is done once for each path.
    """
    return list(entry_points(group="fxguard.rules"))


def choose(
    select: Names = None, ignore: Names = None, extra: Any = (), settings: Mapping[str, Any] | None = None
) -> list[Rule]:
    """Return the rules to apply, in order of code."""
    given = [_instance(rule) for rule in (extra if isinstance(extra, Iterable) else [extra])]
    rules = _unique([rule for rule in installed() if type(rule) not in map(type, given)] + given)
    for key, value in (settings or {}).items():
        name, _, setting = key.rpartition(".")
        if not name:
            raise UsageError(f"the setting {key!r} names no rule: write it as rule.setting, like 'batch-norm.gradient'")
        rule = lookup(name, rules)
        if setting not in settings_of(rule):
            raise UsageError(f"{rule.name} has no setting {setting!r}; it has {', '.join(settings_of(rule)) or 'none'}")
        rules[rules.index(rule)] = dataclasses.replace(rule, **{setting: value})  # type: ignore[type-var]
    wanted = rules if select is None else [lookup(name, rules) for name in _names(select)]
    unwanted = [lookup(name, rules) for name in _names(ignore)]
    return [rule for rule in rules if rule in wanted and rule not in unwanted and type(rule) is not UnknownFailure]


def settings_of(rule: Rule) -> dict[str, Any]:
    return dataclasses.asdict(rule) if dataclasses.is_dataclass(rule) else {}


def lookup(name: Any, rules: Iterable[Rule]) -> Rule:
    rules = list(rules)
    for rule in rules:
        if str(name).strip().lower().replace("_", "-") in (rule.code.lower(), rule.name.lower().replace("_", "-")):
            return rule
    raise UsageError(f"unknown rule {name!r}: pass one of {', '.join(f'{r.code} ({r.name})' for r in rules)}")


def _names(names: Names) -> list[str]:
    return [] if names is None else names.split(",") if isinstance(names, str) else list(names)


def _is_rule_class(value: Any) -> bool:
    return inspect.isclass(value) and issubclass(value, Rule) and hasattr(value, "code")


def _instance(value: Any) -> Rule:
    rule = value() if _is_rule_class(value) else value
    if not isinstance(rule, Rule) or not hasattr(rule, "code") or not hasattr(rule, "name"):
        raise UsageTypeError(f"{value!r} is not a rule: subclass fxguard.rules.Rule and give it a code and a name")
    return rule


def _unique(rules: list[Rule]) -> list[Rule]:
    seen: dict[str, Rule] = {}
    for rule in rules:
        for key in (rule.code, rule.name):
            if type(seen.setdefault(key, rule)) is not type(rule):
                raise UsageError(
                    f"{type(seen[key]).__name__} and {type(rule).__name__} are both called {key}: rename one"
                )
    return sorted({rule.code: rule for rule in rules}.values(), key=lambda rule: rule.code)
