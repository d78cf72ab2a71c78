"""One round of messages: up the tree to rank 0, and down again.

A rank that raises says so in place of its result, and the neighbours of one that is lost say so for it. Either way
every rank that lives gets a verdict. Equal values of consecutive ranks travel once, so where all say the same, no
message grows with the world and a round takes time in its logarithm.
"""

from collections.abc import Iterable
from concurrent.futures import wait
from itertools import groupby
from typing import NamedTuple

from unshard.errors import UnshardError
from unshard.live.ranks.link import EXCHANGE, LostLink
from unshard.live.ranks.network import Network
from unshard.live.ranks.tree import Node

Runs = list[tuple[bytes, int]]  # pickled values, each with the number of consecutive ranks that it is for


class Message(NamedTuple):
    """The values of the ranks in one subtree, or an error in their place."""

    runs: Runs
    error: UnshardError | None = None
    is_loss: bool = False  # the error says that the tree is broken, which may be the cause of any other


def runs_of(values: Iterable[bytes]) -> Runs:
    """Returns the values in run-length encoding."""
    return [(value, sum(1 for _ in run)) for value, run in groupby(values)]


def collect(network: Network, node: Node, contribution: Message) -> Message:
    """Joins this rank's message with those of its children."""
    links = [network.link(subtree[0]) for subtree in node.subtrees]
    messages = [contribution]
    for arriving in [link.start(link.receive_value, EXCHANGE) for link in links]:
        try:
            messages.append(arriving.result())
        except LostLink as error:
            messages.append(Message([], error, is_loss=True))
    if losses := [message.error for message in messages if message.is_loss and isinstance(message.error, LostLink)]:
        return Message([], LostLink.to([rank for loss in losses for rank in loss.ranks], losses[0].reason), True)
    if failed := [message for message in messages if message.error]:
        return failed[0]
    runs = (run for message in messages for run in message.runs)
    return Message([(value, sum(count for _, count in same)) for value, same in groupby(runs, lambda run: run[0])])


def ask_parent(network: Network, parent: int, message: Message) -> Message:
    """Sends this subtree's message up, and returns the verdict that comes back or the loss of the link."""
    link = network.link(parent)

    def talk() -> Message:
        link.send_value(message, EXCHANGE)
        return link.receive_value(EXCHANGE)

    try:
        return link.run(talk)
    except LostLink as error:
        return Message([], error, is_loss=True)


def distribute(network: Network, node: Node, rank: int, verdict: Message) -> None:
    """Sends each child the verdict for its subtree. A child that is lost by now is found by the next round."""
    values, sending = [value for value, count in verdict.runs for _ in range(count)], []
    for subtree in node.subtrees:
        link, runs = network.link(subtree[0]), runs_of(values[subtree.start - rank : subtree.stop - rank])
        sending.append(link.start(link.send_value, verdict._replace(runs=runs), EXCHANGE))
    wait(sending)
