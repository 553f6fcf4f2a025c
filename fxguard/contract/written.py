"""An expression as the user wrote it. Its methods change one part, and keep every other character."""

from __future__ import annotations

import ast
import contextlib
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

_OPERATIONS = frozenset({"arith_expr", "term", "comparison", "and_expr", "xor_expr", "expr", "shift_expr", "power"})
_LISTS = frozenset({"arglist", "testlist_comp", "dictorsetmaker"})
_NEED_NO_BRACKETS = frozenset({"name", "keyword", "atom", "atom_expr"})


class _Part(NamedTuple):
    """An operand or an item."""

    start: int
    end: int
    key: Any = None  # its keyword, or its key in a dict


class Origin(NamedTuple):
    """An expression that a value may come from."""

    text: str
    lines: range


def arms(node: ast.expr) -> list[ast.expr]:
    """Return what a conditional expression chooses among. Any other is its own one arm."""
    return [*arms(node.body), *arms(node.orelse)] if isinstance(node, ast.IfExp) else [node]


@dataclass(frozen=True)
class Written:
    """A method raises LookupError if the part that it needs is not written out, as behind `*args`.

    Operands are counted as a `Call`'s arguments are, so `x` is operand 0 in `x.sum(1)`, `torch.sum(x, 1)`, `x + y` and
    `x[y]` alike.
    """

    text: str
    imports: frozenset[str] = frozenset()  # the names that its file imports
    parameters: tuple[str, ...] = ()  # of the function around it, without `self`
    #: For `Edit.RESULTS`: what each variable of that function is set to, and how many `return`s it has.
    assignments: tuple[tuple[str, Origin], ...] = ()
    returns: int = 1
    lines: range = range(0)  # of the whole expression that this is, or is a part of

    def __str__(self) -> str:
        return self.text

    def operand(self, position: int, keyword: str = "") -> Written:
        part = self._operands()[self._index(position, keyword)]
        return self._like(self.text[part.start : part.end])

    def with_operand(self, position: int, keyword: str, text: object) -> Written:
        """Return the call with new text for one operand.

        If the call has no such argument, it is added under the keyword.
        """
        parts = self._operands()
        with contextlib.suppress(LookupError):
            part = parts[self._index(position, keyword)]
            return self._spliced(part.start, part.end, text)
        if not keyword:
            raise LookupError(f"it has no argument {position}")
        arguments = self._arguments()
        end = arguments[-1].end if arguments else len(self.text) - 1
        return self._spliced(end, end, f"{', ' if arguments else ''}{keyword}={text}")

    def with_arguments(self, keyword: str, text: object) -> Written:
        """Return the call on the same tensor, with this argument in place of its others, by keyword only if need be."""
        arguments = self._arguments()
        if not self._receiver() and arguments[0].key:
            return self.with_operand(-1, keyword, text)
        others = arguments if self._receiver() else arguments[1:]
        if others:
            start = self._offset(_items(self._brackets("("))[-len(others)].start_pos)
            return self._spliced(start, others[-1].end, text)
        if self._receiver():
            opening = self._offset(self._brackets("(").children[0].end_pos)
            return self._spliced(opening, opening, text)
        return self._spliced(arguments[0].end, arguments[0].end, f", {text}")

    def with_callee(self, text: str) -> Written:
        return self._spliced(0, self._offset(self._brackets("(").start_pos), text)

    def item(self, key: Any) -> Written:
        """Return an item of a tuple, a list, a dict or a call that builds a record.

        Raises KeyError if it has no such item.
        """
        part = self._item_at(key)
        return self._like(self.text[part.start : part.end])

    def with_item(self, path: Sequence[Any], change: Callable[[Written], object]) -> Written:
        """Change what lies at a path of such keys."""
        if not path:
            return self._like(str(change(self)))
        part = self._item_at(path[0])
        return self._spliced(part.start, part.end, self.item(path[0]).with_item(path[1:], change))

    def origins(self) -> list[Origin]:
        """Return what the expression may come from, through conditions and assignments that do not just update it."""
        found = []
        for arm in map(ast.unparse, arms(ast.parse(f"({self.text})", mode="eval").body)):
            assigned = [origin for name, origin in self.assignments if name == arm]
            fresh = [each for each in assigned if arm not in re.findall(r"[\w.]+", each.text)]
            found += fresh or [Origin(arm, self.lines)]
        return found

    def then(self, text: str) -> Written:
        """Return the expression with an attribute, a method call or an index after it."""
        return self._like(f"{self.text}{text}" if self._tree.type in _NEED_NO_BRACKETS else f"({self.text}){text}")

    @cached_property
    def _tree(self) -> Any:
        import parso  # only a finding needs it

        module: Any = parso.parse(f"({self.text})", error_recovery=False)  # in brackets, it may span lines
        return module.children[0].children[1]

    def _like(self, text: str) -> Written:
        return replace(self, text=text)

    def _spliced(self, start: int, end: int, text: object) -> Written:
        return self._like(f"{self.text[:start]}{text}{self.text[end:]}")

    def _offset(self, position: tuple[int, int]) -> int:
        line, column = position
        earlier = f"({self.text}".split("\n")[: line - 1]
        return sum(len(text) + 1 for text in earlier) + column - 1

    def _part(self, first: Any, last: Any = None, key: Any = None) -> _Part:
        return _Part(self._offset(first.start_pos), self._offset((last or first).end_pos), key)

    def _index(self, position: int, keyword: str) -> int:
        for index, part in enumerate(self._operands()):
            if part.key == keyword or (part.key is None and index == position):
                return index
        raise LookupError(f"it has no argument {keyword or position}")

    def _item_at(self, key: Any) -> _Part:
        parts = {position if part.key is None else part.key: part for position, part in enumerate(self._items())}
        return parts[key]

    def _operands(self) -> list[_Part]:
        children: Any = getattr(self._tree, "children", ())
        if self._tree.type in _OPERATIONS:
            return [self._part(children[0], children[-3]), self._part(children[-1])]
        with contextlib.suppress(LookupError):
            index = self._brackets("[").children[1]
            return [self._part(children[0], children[-2]), self._part(index)]
        return [*self._receiver(), *self._arguments()]

    def _brackets(self, opening: str) -> Any:
        """Return the brackets that the expression ends in."""
        if self._tree.type != "atom_expr" or self._tree.children[-1].children[0].value != opening:
            raise LookupError("it is not written as a call")
        return self._tree.children[-1]

    def _receiver(self) -> list[_Part]:
        """Return the `x` of `x.sum()`. Nothing for a function, as in `torch.linalg.cross(a, b)`."""
        *before, name, _ = self._tree.children
        if not before or not _is_attribute(name) or name.children[1].value == "apply":  # of an autograd Function
            return []
        is_module = getattr(before[0], "value", None) in self.imports and all(map(_is_attribute, before[1:]))
        return [] if is_module else [self._part(before[0], before[-1])]

    def _arguments(self) -> list[_Part]:
        return list(map(self._item, _items(self._brackets("("))))

    def _item(self, node: Any) -> _Part:
        if node.type == "argument" and node.children[1] == "=":
            return self._part(node.children[2], key=node.children[0].value)
        if node.type in ("argument", "star_expr", "sync_comp_for"):
            raise LookupError("its items are not written one by one")
        return self._part(node)

    def _items(self) -> list[_Part]:
        node = self._tree
        if node.type == "atom_expr":
            return self._arguments()
        if node.type == "testlist_comp":  # a tuple with no brackets of its own
            return [self._item(child) for child in node.children if child != ","]
        if node.type != "atom":
            raise LookupError(f"`{self.text}` does not list its items")
        items = _items(node)
        if node.children[0] != "{":
            return list(map(self._item, items))
        entries = zip(items, items[1:], items[2:], strict=False)
        return [self._part(value, key=_literal(key)) for key, colon, value in entries if colon == ":"]


def _items(brackets: Any) -> list[Any]:
    inside = brackets.children[1:-1]
    if inside and inside[0].type in _LISTS:
        inside = inside[0].children
    return [node for node in inside if node != ","]


def _is_attribute(trailer: Any) -> bool:
    return trailer.type == "trailer" and trailer.children[0] == "."


def _literal(node: Any) -> Any:
    try:
        return ast.literal_eval(node.get_code(include_prefix=False))
    except ValueError:
        raise LookupError("a key of its dict is no literal") from None
