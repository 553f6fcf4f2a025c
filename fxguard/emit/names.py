"""The attributes that fxguard adds to a patched module. Saved models hold some of them, so none may be renamed."""

from __future__ import annotations

from torch import nn

SELF = "_fxguard_self"  # a graph has no other way to name its own module
FORWARD = "_fxguard_forward"  # where a module with a graph keeps its own Python forward, if it has one
ARGUMENTS = "_fxguard_arguments"  # the `Arguments` that its graph is traced for
LAYERS = "_fxguard_layers"  # only in older saved models: by path, the repairs for whichever layer stands there
DELIVERED = "_fxguard_delivered"  # a digest of the graph that `transform` gave it; no other has been verified
STAYS_PYTHON = "_fxguard_stays_python"  # why it must not be traced, also in a copy
ADDED = "_fxguard_graph_state"  # the attributes that came with its graph, as they were then

# On its class.
CLASS = "_fxguard_class"  # the class that it had before
SOURCE = "_fxguard_source"  # the code of a class that was made from a graph
TRACED = "_fxguard_traced"  # the `Traced` that its graph came from; None if it is one call of the Python forward
CODE = "_fxguard_code"  # its code as emitted, which tells an edit; None if the graph is the only forward that it has


def original_class(module: nn.Module) -> type[nn.Module]:
    """The module's class before it was given a graph."""
    return getattr(type(module), CLASS, type(module))
