"""A seeded state machine: two savers and a reader share a run, amid kills, failures, copies, exports and clock jumps.

The jobs roll back, start afresh, and save with and without their optimizers, under a `Keep` that the seed picks.
Each actor is a thread that stops before every operation on the disk or the store, so the seed decides the interleaving.
After every move, each checkpoint whose save returned loads unless it was provably replaced, and so does `latest`.
"""

import errno
import gc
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
from unshard.storage import Storage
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
        self.fails_next = False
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

    def before_operation(self, can_fail):
        if self.allowed <= 0 and not self.killed:
            self.paused.release()
            self.turn.acquire()
        if self.killed:
            raise Killed
        self.allowed -= 1
        if self.fails_next and can_fail:
            self.fails_next = False
            raise OSError(errno.EIO, os.strerror(errno.EIO))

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
                actor.before_operation(function.__name__ in (*DISK_OPERATIONS, "send"))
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
    gc.disable()
    yield
    gc.enable()


def model(value, layer=None):
    layer = layer or torch.nn.Linear(2, 2)
    for parameter in layer.parameters():
        torch.nn.init.constant_(parameter, value)
    return layer


class Job:
    def __init__(self):
        self.model, self.step = model(-1), 0
        self.optimizer = torch.optim.SGD(self.model.parameters())
        self.origin = self  # the job that its line of saves began with


@dataclass
class Save:
    number: int
    name: str
    step: int
    origin: Job
    is_full: bool
    loss: float
    began: int
    ended: float = math.inf
    error: BaseException | None = None

    @property
    def returned(self):
        return self.ended < math.inf and self.error is None

    def may_replace(self, other):
        return self.ended > other.began and (self.step > other.step or self.origin is other.origin)


class Machine:
    def __init__(self, seed, root, suffix, copy, monkeypatch):
        self.random, self.root, self.suffix, self.copy = random.Random(seed), root, suffix, copy
        best = self.random.choice(({}, {"best": 1, "by": "loss"}))
        self.keep = unshard.Keep(last=self.random.choice((1, 2)), every=self.random.choice((None, 4)), **best)
        self.run, self.jobs, self.arriving = f"{root}/run", [Job(), Job()], []
        self.overwriting, self.in_full = 0.8, 0.7  # the shares of saves with overwrite=True, and with an optimizer
        self.ticks, self.saves, self.seen = itertools.count(), [], Counter()
        self.savers, self.reader, self.skew = {}, None, 0
        monkeypatch.setattr(time, "time", lambda now=time.time: now() + self.skew)

    def play(self, rounds):
        """Each round has every kind of move, in an order of its own."""
        assert unshard.latest(self.run) is None
        kinds = {self.save: 30, self.read: 4, self.kill: 2, self.fail: 2, self.roll_back: 2, self.jump: 2}
        kinds |= dict.fromkeys((self.start_afresh, self.export, self.begin_copy, self.move_to_copy), 1)
        deck = list(Counter(kinds).elements())
        for move in [move for _ in range(rounds) for move in self.random.sample(deck, len(deck))]:
            move(self.random.randrange(2))
            if move not in (self.read, self.jump, self.fail):
                self.check()
        self.end_all()
        self.jobs[0].step, self.in_full = 1000, 1
        for _ in range(self.keep.last):
            self.save(0, 10**6)
            assert self.saves[-1].returned, self.saves[-1].error
        self.check()
        steps = [one.step for one in unshard.checkpoints(self.run) if one.path.rpartition("/")[2].startswith("step-")]
        unwanted = [step for step in steps if step < 1000 and not (self.keep.every and step % self.keep.every == 0)]
        assert len(unwanted) <= (self.keep.best or 0)

    def save(self, job, operations=None):
        if job not in self.savers:
            own, is_full, loss = self.jobs[job], self.random.random() < self.in_full, self.random.random()
            own.step += 1
            name = f"step-{own.step}{self.suffix}"
            save = Save(len(self.saves), name, own.step, own.origin, is_full, loss, next(self.ticks))
            self.saves.append(save)
            arguments = f"{self.run}/{name}", model(save.number, own.model), own.optimizer if is_full else None
            options = {"extra": {"number": save.number, "loss": loss}, "keep": self.keep, "sync": False}
            options["overwrite"] = self.random.random() < self.overwriting
            self.savers[job] = save, Actor(lambda: unshard.save(*arguments, **options))
        self.savers[job][1].advance(operations or self.random.choice((1, 2, 3, 5, 8, 13, 21, 34, 200, 200)))
        self.collect(job)

    def fail(self, job):
        if job in self.savers:
            self.savers[job][1].fails_next = True

    @property
    def has_checkpoint(self):
        return any(save.returned for save in self.saves)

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
            self.reader = self.has_checkpoint, Actor(lambda: unshard.latest(self.run))
        must_find, actor = self.reader
        actor.advance(self.random.choice((1, 3, 8, 200)))
        if actor.ended:
            self.reader = None
            assert actor.result or (not must_find and isinstance(actor.error, unshard.DamageError | None))

    def start_afresh(self, job):
        self.kill(job)
        self.jobs[job] = Job()

    def roll_back(self, job):
        if steps := [one.path for one in unshard.checkpoints(self.run) if "/step-" in one.path]:
            self.start_afresh(job)
            own = self.jobs[job]
            parent = self.saves[unshard.load(self.random.choice(steps), own.model).extra["number"]]
            own.step, own.origin = parent.step, parent.origin
            self.seen["rollback"] += 1

    def export(self, kind):
        if self.has_checkpoint:
            unshard.convert(self.run, f"{self.run}/{('final', 'model.safetensors')[kind]}", overwrite=True, sync=False)

    def begin_copy(self, _):
        """A finished step arrives from elsewhere, all but its manifest."""
        if self.has_checkpoint:
            name = f"step-{500 + len(self.arriving)}"
            unshard.save(source := f"{self.root}/elsewhere{next(self.ticks)}/{name}", model(0), sync=False)
            folder = Storage().locate(source)
            shard = next(file for file in folder.children() if file.startswith("shard-"))
            Storage().locate(f"{self.run}/{name}/{shard}").write((folder / shard).open().read_all(), sync=False)
            self.arriving.append(f"{name}/{shard}")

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

    def may_be_gone(self, save):
        later = [other for other in self.saves if other.name != save.name and other.may_replace(save)]
        is_milestone = self.keep.every and save.step % self.keep.every == 0
        is_best = self.keep.best and all(other.loss >= save.loss for other in self.saves)
        has_fuller = not save.is_full or any(other.is_full for other in later)
        is_replaced = len({other.name for other in later}) >= self.keep.last and has_fuller
        return is_replaced and not is_milestone and not is_best

    def check(self):
        returned = [save for save in self.saves if save.returned]
        for save in returned:
            namesakes = [other for other in self.saves if other.name == save.name and other.ended > save.began]
            if not any(map(self.may_be_gone, namesakes)):
                assert self.loaded(f"{self.run}/{save.name}") in namesakes
        assert all(Storage().locate(f"{self.run}/{shard}").is_file() for shard in self.arriving)
        if returned:
            found = self.loaded(unshard.latest(self.run))
            assert found is self.loaded(self.run)
            has_snapshot = any(s.origin is found.origin and s.ended > found.began and not s.is_full for s in self.saves)
            is_last = all(found.ended > save.began for save in returned)
            assert is_last or (found.is_full and has_snapshot), "a save that returned later is passed over"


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
    assert seen["returned"] > 20 and seen["Killed"] and seen["StorageError"] and seen["rollback"], seen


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
            machine.keep, machine.overwriting, machine.in_full = unshard.Keep(), 1, 1
            machine.save(0, 10**6)
            machine.jobs[1].step = 1 + lead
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
