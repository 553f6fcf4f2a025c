"""Match the calls of one world's ranks, and tell when none of them can go on."""

from __future__ import annotations

import itertools
from collections import Counter
from dataclasses import dataclass, field

from .messages import RECEIVE, SEND, Await, Collective, Go, Halt, Transfer

#: The answers that are due, by rank.
Answers = dict[int, Go]


@dataclass
class _Meeting:
    """One collective, or one transfer. A spoilt one never ends, since gloo might abort a process over it."""

    ticket: int
    calls: dict[int, Collective] = field(default_factory=dict)
    is_spoilt: bool = False
    is_unequal: bool = False  # it is spoilt by the terms, and not by the operation


class Board:
    def __init__(self, size: int) -> None:
        self.size = size
        self.waiting: dict[int, _Meeting] = {}
        self.gone: set[int] = set()
        self.failed: set[int] = set()  # some of those that are gone
        self._tickets = itertools.count(1)
        self._open: dict[int, _Meeting] = {}  # by ticket
        self._by_turn: dict[tuple[str, int], _Meeting] = {}  # by a group, and the count of its earlier collectives
        self._turns: Counter[tuple[str, int]] = Counter()  # by a group and a rank
        self._transfers: list[tuple[int, Transfer, _Meeting]] = []  # that lack their other end, each with its rank

    @property
    def is_at_a_stand(self) -> bool:
        """Whether the job has failed or hangs, and no rank is still at work."""
        return len(self.waiting.keys() | self.gone) == self.size and bool(self.waiting or self.failed)

    def halts(self) -> dict[int, Halt]:
        return {rank: Halt(meeting.is_unequal) for rank, meeting in self.waiting.items()}

    def hear(self, rank: int, message: Collective | Transfer | Await) -> Answers:
        if isinstance(message, Collective):
            return self._collective(rank, message)
        if isinstance(message, Transfer):
            return self._transfer(rank, message)
        if message.ticket not in self._open:
            return {rank: Go()}
        self.waiting[rank] = self._open[message.ticket]
        return {}

    def leave(self, rank: int, has_failed: bool) -> None:
        self.gone.add(rank)
        self.waiting.pop(rank, None)
        if has_failed:
            self.failed.add(rank)

    def _collective(self, rank: int, call: Collective) -> Answers:
        turn = call.group, self._turns[call.group, rank]
        self._turns[call.group, rank] += 1
        if turn not in self._by_turn:
            self._by_turn[turn] = self._new_meeting()
        meeting = self._by_turn[turn]
        for other_rank, other in meeting.calls.items():
            if other.operation != call.operation:
                meeting.is_spoilt = True
            elif other.terms != call.terms or not _parts_fit(rank, call, other_rank, other):
                meeting.is_spoilt = meeting.is_unequal = True
        meeting.calls[rank] = call
        if meeting.is_spoilt or len(meeting.calls) < len(call.members):
            return self._hold_or_pass(rank, meeting, call.blocks)
        del self._by_turn[turn]
        are_real = [each.is_real for each in meeting.calls.values()]
        return self._end(rank, meeting, Go(0, any(are_real), all(are_real)))

    def _transfer(self, rank: int, call: Transfer) -> Answers:
        for index, (other_rank, other, meeting) in enumerate(self._transfers):
            (sender, sent), (receiver, received) = sorted([(rank, call), (other_rank, other)], key=_receives)
            if _are_a_pair(sender, sent, receiver, received):
                del self._transfers[index]
                if sent.bytes <= received.bytes:
                    return self._end(rank, meeting, Go())
                meeting.is_spoilt = meeting.is_unequal = True
                return self._hold_or_pass(rank, meeting, blocks=True)
        meeting = self._new_meeting()
        self._transfers.append((rank, call, meeting))
        return self._hold_or_pass(rank, meeting, blocks=False)

    def _new_meeting(self) -> _Meeting:
        meeting = _Meeting(next(self._tickets))
        self._open[meeting.ticket] = meeting
        return meeting

    def _hold_or_pass(self, rank: int, meeting: _Meeting, blocks: bool) -> Answers:
        if not blocks and not meeting.is_spoilt:
            return {rank: Go(meeting.ticket)}
        self.waiting[rank] = meeting
        return {}

    def _end(self, last: int, meeting: _Meeting, answer: Go) -> Answers:
        del self._open[meeting.ticket]
        released = [rank for rank, awaited in self.waiting.items() if awaited is meeting]
        for rank in released:
            del self.waiting[rank]
        return dict.fromkeys([*released, last], answer)


def _receives(end: tuple[int, Transfer]) -> bool:
    return end[1].operation == RECEIVE


def _are_a_pair(sender: int, sent: Transfer, receiver: int, received: Transfer) -> bool:
    """Whether two calls are the two ends of one transfer."""
    if (sent.operation, received.operation) != (SEND, RECEIVE):
        return False
    name_each_other = sent.peer == receiver and received.peer in (sender, None)
    return name_each_other and (sent.group, sent.tag) == (received.group, received.tag)


def _parts_fit(rank: int, call: Collective, other_rank: int, other: Collective) -> bool:
    """Whether each of two ranks expects from the other as much as that one sends."""
    if call.parts is None or other.parts is None:
        return True
    (sent, expected), (other_sent, other_expected) = call.parts, other.parts
    place, other_place = call.members.index(rank), call.members.index(other_rank)
    return sent[other_place] == other_expected[place] and other_sent[place] == expected[other_place]
