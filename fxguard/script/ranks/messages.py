"""What a rank and the referee say to each other."""

from __future__ import annotations

from typing import NamedTuple

SEND, RECEIVE = "send", "receive"


class Join(NamedTuple):
    """A process calls `init_process_group`. Once all have, the answer is the number of their world."""

    address: str  # at which the real ranks would meet
    rank: int
    size: int


class Collective(NamedTuple):
    """A rank makes a call that every member of a group must make too. The answer is a `Go`."""

    group: str
    members: tuple[int, ...]
    operation: str
    terms: object = None  # what must be equal on all ranks, such as the lengths of the tensors
    parts: tuple[tuple[int, ...], tuple[int, ...]] | None = None  # the bytes to each member, and those from each
    blocks: bool = True
    is_real: bool = True  # False if this rank could do without the exchange, since its values are made up


class Transfer(NamedTuple):
    """A rank begins to send to one other, or to receive. The answer is a `Go`."""

    group: str
    operation: str  # SEND or RECEIVE
    peer: int | None  # None receives from any rank
    tag: int
    bytes: int


class Await(NamedTuple):
    """A rank waits for the end of a call that did not block. The answer is a `Go`."""

    ticket: int


class Leave(NamedTuple):
    """A rank will make no more calls. There is no answer."""

    has_failed: bool


class Go(NamedTuple):
    ticket: int = 0  # for an `Await`, if the others have yet to come
    is_real_anywhere: bool = True
    is_real_everywhere: bool = True


class Halt(NamedTuple):
    """In place of an answer that can never come. The rank writes where it is into its account, and sends this back."""

    is_unequal: bool = False  # it makes the same call as another rank, on other terms
