"""The ranks that take part in one verb, and exchanges among them that cannot hang on a failure.

unshard talks over gloo connections of its own, so it never interleaves with the job's collectives, and works beside
NCCL. Rank 0 decides. If a rank raises, dies or falls silent, every other raises an error that names it.
"""

import pickle
import re
import weakref
from collections.abc import Callable, Sequence
from typing import Any, TypeGuard, TypeVar

import torch
import torch.distributed as dist

from unshard.errors import LostRank, RankError, UnshardError, UsageError, reworded
from unshard.live.ranks import c10d
from unshard.live.ranks.exchange import Message, ask_parent, collect, distribute, runs_of
from unshard.live.ranks.link import EXCHANGE
from unshard.live.ranks.meeting import Meeting
from unshard.live.ranks.network import Network
from unshard.live.ranks.tree import Node
from unshard.options import Options

T = TypeVar("T")
U = TypeVar("U")

# Background work has a network of its own, so that it can go on beside other verbs.
_networks_of: weakref.WeakKeyDictionary[Any, dict[bool, Network]] = weakref.WeakKeyDictionary()


def is_distributed() -> bool:
    return bool(dist.is_available() and dist.is_initialized())


class Team:
    """The ranks in one call. `rank` counts within the team, and `ranks` has the global ranks that messages name."""

    def __init__(
        self, ranks: Sequence[int], rank: int, network: Network | None, *, alone: bool = False, group: Any = None
    ) -> None:
        self.ranks, self.rank, self.size = ranks, rank, len(ranks)
        self.group = group  # the job's own, where the team has several ranks
        self.alone = alone  # other ranks exist, and take no part
        self.node = Node.of(rank, self.size)
        self._network = network
        self._loss: UnshardError | None = None

    @property
    def network(self) -> Network:
        assert self._network is not None
        return self._network

    @staticmethod
    def solo() -> "Team":
        return Team([0], 0, None)

    @staticmethod
    def assemble(verb: str, options: Options | None = None, *, about: str = "", background: bool = False) -> "Team":
        """Waits for all ranks to make this call, and returns their team. They must agree on `verb` and `about`."""
        options = options or Options()
        group, timeout = options.group, options.timeout
        if not is_distributed():
            return Team.solo()
        if options.alone:
            return Team([dist.get_rank()], 0, None, alone=dist.get_world_size() > 1)
        group = dist.group.WORLD if group is None else group
        if not isinstance(group, dist.ProcessGroup) or (rank := dist.get_rank(group)) < 0:
            raise UsageError(f"group= takes a process group that rank {dist.get_rank()} is in, and got {group!r}.")
        ranks = dist.get_process_group_ranks(group)
        if len(ranks) == 1:
            return Team(ranks, 0, None)
        store, networks = c10d.store_of(group), _networks_of.setdefault(group, {})
        call = f"unshard.{verb}({about}{', background=True' if background else ''})"
        if old := networks.get(background):
            old.end_open_call()
        arrival = Meeting(store, ranks, rank, verb, call, timeout).attend(connected=bool(old and not old.is_broken))
        if arrival.reconnect:
            if old:
                old.close()
            networks[background] = Network(store, ranks, rank, arrival, timeout)
            weakref.finalize(group, networks[background].close, idle_links=False)  # which also runs at exit
        network = networks[background]
        network.timeout = timeout
        team = Team(ranks, rank, network, group=group)
        for neighbour in team.node.neighbours if arrival.reconnect else ():
            network.link(neighbour).start(lambda: None)  # now, since only a connected rank can show that it lives
        return team

    def end_before_next_call(self, end: Callable[[], None]) -> None:
        """Registers `end` to run before the next call takes the links, for a call that goes on after it returns."""
        if self._network:
            self._network.end_open_call = end

    def exchange(self, work: Callable[[], T], answer: Callable[[list[T]], Sequence[U]]) -> U:
        """Runs `work` on every rank and `answer` on rank 0, and returns this rank's item of the answer.

        `answer` gets all ranks' results, of which equal ones may share one object. If any of this raises, or a rank is
        lost, every rank raises.
        """
        if self._network is None:
            return answer([work()])[0]
        if self._loss:
            raise self._loss
        network, node = self._network, self.node
        failure: BaseException | None = None
        with network.watched():
            try:
                result = work()
                own_message = Message([(pickle.dumps(result) if self.rank else b"", 1)])
            except BaseException as error:
                failure, own_message = error, Message([], self._report(error))
            try:
                verdict = collect(network, node, own_message)
                if node.parent is not None:
                    verdict = ask_parent(network, node.parent, verdict)
                elif not verdict.error:
                    try:
                        replies = answer([result, *_unpickled(verdict)])
                        verdict = _pickled(replies)
                    except BaseException as error:
                        failure, verdict = error, Message([], self._report(error, own_fault=False))
                distribute(network, node, self.rank, verdict)
            except BaseException:  # such as Ctrl-C: the others must not wait for the rest of this round
                network.close()
                raise
        if verdict.is_loss:
            self._loss = verdict.error
            network.close()
        if verdict.error:
            raise verdict.error if verdict.is_loss else _to_raise(failure, verdict.error)
        return pickle.loads(verdict.runs[0][0]) if self.rank else replies[0]

    def portable(self, error: BaseException) -> UnshardError:
        """Returns what another rank raises for this one's exception: one of unshard's keeps its kind and fields."""
        if _is_ours(error):
            return error
        return RankError(f"{type(error).__name__}: {error}", ranks=[self.ranks[self.rank]])

    def _report(self, error: BaseException, *, own_fault: bool = True) -> UnshardError:
        """Returns the error to send to the other ranks, which names this rank unless it is not to blame."""
        report = self.portable(error)
        if isinstance(error, LostRank) or (report is error and not own_fault):
            return report
        return reworded(report, f"On rank {self.ranks[self.rank]}: {report.message}")

    def run(self, work: Callable[[], T]) -> T:
        """Runs `work` on every rank, and returns this rank's result once all have succeeded."""
        kept: list[T] = []
        self.exchange(lambda: kept.append(work()), lambda _: [None] * self.size)
        return kept[0]

    def run_and_reduce(
        self, work: Callable[[], T], tell: Callable[[T], Any], combine: Callable[[list[Any]], U]
    ) -> tuple[T, U]:
        """Runs `work` on every rank, and returns its result and a value that all ranks share.

        That value is what `combine` makes, on rank 0, of what `tell` says about each rank's result. It takes one round.
        """
        kept: list[T] = []

        def work_and_tell() -> Any:
            kept.append(work())
            return tell(kept[0])

        combined = self.reduce(work_and_tell, combine)
        return kept[0], combined

    def gather(self, work: Callable[[], T]) -> list[T]:
        """Returns every rank's result on rank 0, and an empty list on the others."""
        return self.exchange(work, lambda results: [results, *([[]] * (self.size - 1))])

    def scatter(self, work: Callable[[], Sequence[T]]) -> T:
        """Runs `work` on rank 0, where it makes an item for each rank, and returns this rank's."""
        return self.exchange(lambda: None, lambda _: work())

    def broadcast(self, work: Callable[[], T]) -> T:
        """Runs `work` on rank 0, and returns its result on every rank."""
        return self.scatter(lambda: [work()] * self.size)

    def reduce(self, work: Callable[[], T], combine: Callable[[list[T]], U]) -> U:
        """Runs `work` on every rank, and returns on all of them what `combine` makes of the results on rank 0."""
        return self.exchange(work, lambda results: [combine(results)] * self.size)

    def send(self, rank: int, data: torch.Tensor) -> None:
        """Sends contiguous CPU bytes to a rank. Call it inside `run`, which reports a `LostRank` to all ranks."""
        link = self.network.link(rank)
        link.run(link.send, data, EXCHANGE)

    def receive(self, rank: int, data: torch.Tensor) -> None:
        link = self.network.link(rank)
        link.run(link.receive, data, EXCHANGE)


def _unpickled(message: Message) -> list[Any]:
    """Returns the values of all ranks but rank 0, whose own never travels."""
    return [value for pickled, count in message.runs[1:] for value in [pickle.loads(pickled)] * count]


def _pickled(replies: Sequence[Any]) -> Message:
    """Packs rank 0's replies to the other ranks, and pickles each distinct object once."""
    distinct = {id(reply): reply for reply in replies[1:]}
    pickles = {key: pickle.dumps(reply) for key, reply in distinct.items()}
    return Message(runs_of([b"", *(pickles[id(reply)] for reply in replies[1:])]))


def _to_raise(local_error: BaseException | None, report: UnshardError) -> BaseException:
    """Chooses between this rank's own exception and the error that all ranks were told of.

    The user's own exception passes through. Where ranks fail in different ways, all raise the first one's kind.
    """
    return (
        report
        if local_error is None or (_is_ours(local_error) and type(local_error) is not type(report))
        else local_error
    )


def _is_ours(error: BaseException) -> TypeGuard[UnshardError]:
    """Says whether an error's class is one of unshard's. A user's subclass may not survive pickling."""
    return isinstance(error, UnshardError) and type(error).__module__.startswith("unshard.")


def last_name(path: Any) -> str:
    """Returns what all ranks must agree on in a path. The folders above it, and a node's number, may differ."""
    if isinstance(path, list | tuple):
        return ", ".join(map(last_name, path))
    name = str(path).partition("?")[0].rstrip("/").rpartition("/")[2]
    return repr(re.sub(r"(?i)(node|host|machine|disk)([-_]?)[0-9]+", r"\1\2N", name))
