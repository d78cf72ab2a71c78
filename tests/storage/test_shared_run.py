"""A seeded state machine: two savers and a reader share a run, amid kills, copies, clock jumps and rollbacks.

Each actor is a thread that stops before every operation on the disk or the store, so the seed decides the interleaving.
After every move, each checkpoint whose save returned loads unless `keep` may have removed it, and so does `latest`.
"""

import itertools
import math
import os
import random
import threading
import time
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import fsspec
import pytest
import torch

import unshard
from unshard.storage.remote.fsspec_store import PlainStore
from unshard.storage.remote.s3 import S3Store

DISK_OPERATIONS = ("open", "mkdir", "listdir", "pwrite", "replace", "rename", "unlink", "rmdir")


class Killed(BaseException):
    """A killed actor gets this from every further operation, so it cleans nothing up."""


class Actor(threading.Thread):
    def __init__(self, work):
        super().__init__(daemon=True)
        self.work, self.allowed, self.killed, self.ended = work, 0, False, False
        self.result = self.error = None
        self.turn, self.paused = threading.Semaphore(0), threading.Semaphore(0)
        self.start()

    def run(self):
        self.turn.acquire()
        try:
            self.result = self.work()
        except BaseException as error:
            self.error = error
        self.ended = True
        self.paused.release()

    def before_operation(self):
        if self.allowed <= 0 and not self.killed:
            self.paused.release()
            self.turn.acquire()
        if self.killed:
            raise Killed
        self.allowed -= 1

    def advance(self, operations):
        self.allowed = operations
        self.turn.release()
        assert self.paused.acquire(timeout=120), "an actor hangs"

    def kill(self):
        self.killed = True
        self.advance(0)


@pytest.fixture
def stepwise(monkeypatch):
    def stopping(function):
        def call(*arguments, **options):
            if isinstance(actor := threading.current_thread(), Actor):
                actor.before_operation()
            return function(*arguments, **options)

        return call

    def start(thread, start=threading.Thread.start):
        if isinstance(threading.current_thread(), Actor):
            raise RuntimeError("no helpers")  # unshard then does the work on the actor's own thread
        start(thread)

    for name in DISK_OPERATIONS:
        monkeypatch.setattr(os, name, stopping(getattr(os, name)))
    for name in ("send", "_list", "read_into"):
        monkeypatch.setattr(S3Store, name, stopping(getattr(S3Store, name)))
    monkeypatch.setattr(PlainStore, "call", stopping(PlainStore.call))
    monkeypatch.setattr(threading.Thread, "start", start)


def model(value):
    layer = torch.nn.Linear(2, 2)
    for parameter in layer.parameters():
        torch.nn.init.constant_(parameter, value)
    return layer


@dataclass
class Save:
    number: int
    name: str
    began: int
    ended: float = math.inf
    error: BaseException | None = None

    @property
    def returned(self):
        return self.ended < math.inf and self.error is None


class Machine:
    def __init__(self, seed, root, suffix, copy, monkeypatch):
        self.random, self.root, self.suffix, self.copy = random.Random(seed), root, suffix, copy
        self.run, self.keep = f"{root}/run", self.random.choice((1, 2))
        self.overwriting = 0.8  # the share of saves that pass overwrite=True
        self.ticks, self.saves, self.seen = itertools.count(), [], Counter()
        self.steps, self.savers, self.reader, self.skew = [0, 0], {}, None, 0
        monkeypatch.setattr(time, "time", lambda now=time.time: now() + self.skew)

    def play(self, rounds):
        """Each round has every kind of move, in an order of its own."""
        assert unshard.latest(self.run) is None
        kinds = {self.save: 24, self.read: 4, self.kill: 2, self.roll_back: 2, self.jump: 2, self.move_to_copy: 1}
        deck = list(Counter(kinds).elements())
        for move in [move for _ in range(rounds) for move in self.random.sample(deck, len(deck))]:
            move(self.random.randrange(2))
            if move in (self.save, self.kill, self.move_to_copy):
                self.check()
        self.end_all()
        self.steps[0] = 1000
        self.save(0, 10**6)
        assert self.saves[-1].returned, self.saves[-1].error
        self.check()
        assert len(unshard.checkpoints(self.run)) <= self.keep

    def save(self, job, operations=None):
        if job not in self.savers:
            self.steps[job] += 1
            save = Save(len(self.saves), f"step-{self.steps[job]}{self.suffix}", next(self.ticks))
            self.saves.append(save)
            path, layer = f"{self.run}/{save.name}", model(save.number)
            overwrite = self.random.random() < self.overwriting
            options = {"extra": {"number": save.number}, "keep": self.keep, "overwrite": overwrite, "sync": False}
            self.savers[job] = save, Actor(lambda: unshard.save(path, layer, **options))
        self.savers[job][1].advance(operations or self.random.choice((1, 2, 3, 5, 8, 13, 21, 34, 200)))
        self.collect(job)

    def collect(self, job):
        save, actor = self.savers[job]
        if actor.ended:
            del self.savers[job]
            save.ended, save.error = next(self.ticks), actor.error
            if not isinstance(actor.error, Killed | unshard.StorageError | unshard.UsageError | None):
                raise actor.error
            self.seen[type(actor.error).__name__ if actor.error else "returned"] += 1

    def kill(self, job):
        if job in self.savers:
            self.savers[job][1].kill()
            self.collect(job)

    def read(self, _):
        if not self.reader:
            self.reader = any(save.returned for save in self.saves), Actor(lambda: unshard.latest(self.run))
        must_find, actor = self.reader
        actor.advance(self.random.choice((1, 3, 8, 200)))
        if actor.ended:
            self.reader = None
            assert actor.error is None and (actor.result or not must_find)

    def roll_back(self, job):
        self.steps[job] = max(self.steps[self.random.randrange(2)] - self.random.randrange(4), 0)

    def jump(self, _):
        self.skew = self.random.uniform(-86400, 86400)

    def end_all(self):
        for job in list(self.savers):
            self.kill(job)
        if self.reader:
            self.reader[1].kill()
            self.reader = None

    def move_to_copy(self, _):
        self.end_all()
        source, self.run = self.run, f"{self.root}/copy{next(self.ticks)}"
        self.copy(source, self.run, self.random)

    def loaded(self, path):
        layer = model(-1)
        number = unshard.load(path, layer).extra["number"]
        assert all((parameter == number).all() for parameter in layer.parameters())
        return self.saves[number]

    def check(self):
        returned = [save for save in self.saves if save.returned]
        for save in returned:
            later = {other.name for other in self.saves if other.ended > save.began} - {save.name}
            if len(later) < self.keep:
                found = self.loaded(f"{self.run}/{save.name}")
                assert found.name == save.name and found.ended > save.began
        path = unshard.latest(self.run)
        assert path or not returned
        if path:
            found = self.loaded(path)
            assert all(found.ended > save.began for save in returned), "a save that returned later is passed over"


def copy_on_disk(source, target, chance):
    files = sorted(path for path in Path(source).rglob("*") if path.is_file())
    for file in chance.sample(files, len(files)):
        (copy := Path(target) / file.relative_to(source)).parent.mkdir(parents=True, exist_ok=True)
        copy.write_bytes(file.read_bytes())
        os.utime(copy, (chance.randrange(2**30),) * 2)


@pytest.mark.parametrize("suffix", ["", ".pt"])
def test_on_a_disk(tmp_path, stepwise, monkeypatch, suffix):
    seen = Counter()
    for seed in range(int(os.environ.get("UNSHARD_SEEDS", 6))):
        with monkeypatch.context() as patch:
            machine = Machine(seed, tmp_path / str(seed), suffix, copy_on_disk, patch)
            machine.play(2)
        seen += machine.seen
    assert seen["returned"] > 20 and seen["Killed"] and seen["StorageError"], seen


@pytest.mark.slow
@pytest.mark.parametrize("suffix", ["", ".pt"])
def test_in_s3(bucket, stepwise, monkeypatch, suffix):
    def copy(source, target, chance):
        files = sorted(bucket.files(source.removeprefix(f"{bucket.url}/")).items())
        for name, data in chance.sample(files, len(files)):
            bucket.put(f"{target.removeprefix(f'{bucket.url}/')}/{name}", data)

    seen = Counter()
    for seed in range(int(os.environ.get("UNSHARD_SEEDS", 1))):
        with monkeypatch.context() as patch:
            machine = Machine(seed, f"{bucket.url}/{seed}", suffix, copy, patch)
            machine.play(1)
        seen += machine.seen
    assert seen["returned"] > 1 and seen["Killed"], seen


@pytest.fixture
def in_memory():
    """A store that is quick enough for many interleavings, and has the same protocol as S3."""
    yield "memory://shared"
    fsspec.filesystem("memory").rm("/shared", recursive=True)


@pytest.mark.slow
@pytest.mark.parametrize(("suffix", "lead"), [("", 0), ("", 1), (".pt", 0)], ids=["same step", "next step", "one file"])
@pytest.mark.parametrize("root", ["tmp_path", "in_memory"])
def test_a_save_is_overtaken_at_each_of_its_operations(request, stepwise, monkeypatch, root, suffix, lead):
    root, outcomes = request.getfixturevalue(root), set()
    for operations in itertools.count(1):
        with monkeypatch.context() as patch:
            machine = Machine(0, f"{root}/{operations}", suffix, None, patch)
            machine.keep, machine.overwriting = 1, 1
            machine.save(0, 10**6)
            machine.steps[1] = 1 + lead
            machine.save(0, operations)
            if not machine.savers:
                break
            machine.save(1, 10**6)
            machine.check()
            machine.save(0, 10**6)
            machine.check()
            assert machine.saves[-1].returned, "the save that began later must win"
            outcomes.add(machine.saves[1].returned)
    assert operations > 10 and (lead or outcomes == {True, False})
