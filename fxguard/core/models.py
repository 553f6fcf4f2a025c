"""Several models that one step uses, such as a GAN's two, held as one module so that the engine can run them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from torch import nn

from ..errors import UsageError, UsageTypeError

#: One model, or several by their names or in order.
Models = nn.Module | Mapping[str, nn.Module] | Sequence[nn.Module]


class ModelGroup(nn.Module):
    """Has no forward. A step is given it in place of the caller's dict or list, and uses it in the same way."""

    def train(self, mode: bool = True) -> ModelGroup:
        """Set each model's mode. One with no weight to train, such as a frozen teacher, never goes into training."""
        self.training = mode
        for model in self.children():
            if not mode or any(weight.requires_grad for weight in model.parameters()):
                model.train(mode)
        return self


class ModelDict(ModelGroup, nn.ModuleDict):
    pass


class ModelList(ModelGroup, nn.ModuleList):
    pass


def as_one_module(models: Any) -> nn.Module:
    """Return a model itself, or a group that holds several. Raises UsageError for anything else."""
    if isinstance(models, nn.Module):
        return models
    if not isinstance(models, (Mapping, list, tuple)):
        raise _not_a_model("model", models)
    members = dict(models.items() if isinstance(models, Mapping) else enumerate(models))
    if not members:
        raise UsageError(f"model is an empty {type(models).__name__}: pass a torch.nn.Module, or several")
    for key, member in members.items():
        if not isinstance(member, nn.Module):
            raise _not_a_model(f"model[{key!r}]", member)
    try:
        group = ModelDict(models) if isinstance(models, Mapping) else ModelList(models)
    except (KeyError, TypeError) as error:
        raise UsageError(f"each model's name must be one that a module can have: {error.args[0]}") from None
    # As with one model, a job that is in the mode under study is left as it stands, so a teacher stays in eval mode.
    group.training = any(member.training for member in members.values())
    return group


def _not_a_model(name: str, value: Any) -> UsageTypeError:
    hint = "make an instance of it" if isinstance(value, type) else "wrap it in an nn.Module"
    return UsageTypeError(f"{name} must be a torch.nn.Module, got {type(value).__name__}: {hint}")


def like(given: Any, module: nn.Module) -> Any:
    """Return the result of `as_one_module`, or its patched copy, in the form in which the models were given."""
    if isinstance(given, nn.Module):
        return module
    if isinstance(given, Mapping):
        return {name: module.get_submodule(name) for name in given}
    members = [module.get_submodule(str(position)) for position in range(len(given))]
    return members if isinstance(given, list) else getattr(given, "_make", tuple)(members)


def roots_of(module: nn.Module) -> list[str]:
    """Return the paths of the modules that are models to their user: a group's members, or else the module itself."""
    return [name for name, _ in module.named_children()] if isinstance(module, ModelGroup) else [""]


def name_of(module: nn.Module) -> str:
    """Return what a report calls a model: its class, or those of a group's members."""
    return " and ".join(type(module.get_submodule(path) if path else module).__name__ for path in roots_of(module))
