"""Hear the ranks of one attempt, let each go on when the others have come too, and end a job that cannot go on."""

from __future__ import annotations

import contextlib
import os
import selectors
import socket
import threading
from collections.abc import Iterator
from dataclasses import dataclass, field
from multiprocessing.connection import Connection

from .board import Board
from .messages import Halt, Join, Leave

SOCKET = "referee"  # its name in scratch space


@dataclass(eq=False)
class World:
    """The ranks that meet at one address."""

    number: int
    board: Board
    links: dict[int, Connection] = field(default_factory=dict)


class Referee:
    """Its thread changes it. Other threads only read its public attributes."""

    def __init__(self) -> None:
        self.has_ranks = False
        self.forming: tuple[int, int] | None = None  # how many ranks wait for the others to join, and of how many
        self.conflict = ""  # why some processes can never form a world
        self.lost: list[int] = []  # the ranks that have ended without a word
        self.has_ended_the_job = False  # and each rank has written where it is
        self._forming: dict[str, World] = {}  # by address
        self._worlds = 0
        self._seats: dict[Connection, tuple[World, int]] = {}
        self._halting: set[Connection] | None = None  # the ranks that have yet to write where they are

    @contextlib.contextmanager
    def listening(self, folder: str) -> Iterator[None]:
        """Serve in a thread. Only this user can reach the socket, since it lies in scratch space."""
        waker, woken = socket.socketpair()
        with socket.socket(socket.AF_UNIX) as listener, waker, woken:
            with short_path(folder, SOCKET) as path:
                listener.bind(path)
            listener.listen(socket.SOMAXCONN)
            thread = threading.Thread(target=self._serve, args=(listener, woken), daemon=True)
            thread.start()
            try:
                yield
            finally:
                waker.send(b"end")
                thread.join()

    def _serve(self, listener: socket.socket, woken: socket.socket) -> None:
        with selectors.DefaultSelector() as selector, contextlib.ExitStack() as links:
            selector.register(listener, selectors.EVENT_READ)
            selector.register(woken, selectors.EVENT_READ)
            while True:
                for key, _ in selector.select():
                    if key.fileobj is woken:
                        return
                    if key.fileobj is listener:
                        link = links.enter_context(Connection(listener.accept()[0].detach()))
                        selector.register(link, selectors.EVENT_READ, link)
                    elif not self._hear(key.data):
                        selector.unregister(key.data)

    def _hear(self, link: Connection) -> bool:
        """Deal with one message. Returns False if the link has ended."""
        try:
            message = link.recv()
        except (EOFError, OSError):
            message = None
        if isinstance(message, Join):
            self._join(link, message)
        elif self._halting is not None:
            self._halting.discard(link)
        elif link in self._seats:
            self._hear_a_rank(link, message)
        self.has_ended_the_job = self._halting is not None and not self._halting
        return message is not None

    def _hear_a_rank(self, link: Connection, message: object) -> None:
        world, rank = self._seats[link]
        if world in self._forming.values():  # its launcher has ended it, for the failure of one that has not joined
            return
        if message is None:
            self.lost.append(rank)
        if message is None or isinstance(message, Leave):
            del self._seats[link]
            world.board.leave(rank, has_failed=message is not None and message.has_failed)
        else:
            for listener, answer in world.board.hear(rank, message).items():  # type: ignore[arg-type]
                _tell(world.links[listener], answer)
        if world.board.is_at_a_stand:
            self._halt(world, world.board.halts())

    def _halt(self, world: World, halts: dict[int, Halt]) -> None:
        self._halting = {world.links[rank] for rank in halts}
        for rank, halt in halts.items():
            _tell(world.links[rank], halt)

    def _join(self, link: Connection, join: Join) -> None:
        self.has_ranks = True
        if join.address not in self._forming:
            self._worlds += 1
            self._forming[join.address] = World(self._worlds, Board(join.size))
        world = self._forming[join.address]
        if join.rank in world.links:
            self.conflict = f"two processes both take rank {join.rank}"
        elif join.size != world.board.size:
            self.conflict = f"one process counts {world.board.size} ranks, and another {join.size}"
        world.links[join.rank] = link
        self._seats[link] = world, join.rank
        if len(world.links) == world.board.size and not self.conflict:
            del self._forming[join.address]
            for each in world.links.values():
                _tell(each, world.number)
        self.forming = next(((len(each.links), each.board.size) for each in self._forming.values()), None)


def _tell(link: Connection, answer: object) -> None:
    with contextlib.suppress(OSError):  # the rank has been killed, and the end of its link will show that
        link.send(answer)


@contextlib.contextmanager
def short_path(folder: str, name: str) -> Iterator[str]:
    """Yield a path for a socket, which may have about 100 bytes. A cluster's temporary folders are often longer."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        way = f"/proc/self/fd/{descriptor}"
        yield os.path.join(way if os.path.isdir(way) else folder, name)
    finally:
        os.close(descriptor)
