"""Stored attributes are read as inspect reads them, and with none of the job's code."""

import inspect
import random
import threading
import types

import pytest

from hangwatch.inside import stored


def runs(*_):
    raise AssertionError("the job's code has run")


class OnlyGets:
    __get__ = runs


class Prying(type):
    __getattr__ = runs
    __eq__ = runs
    __hash__ = type.__hash__
    of_metaclass = "found"


MEMBERS = [1, None, runs, property(runs), OnlyGets(), staticmethod(runs)]
NAMES = ["a", "b", "c", "of_metaclass"]


def random_object(chance):
    kind = object
    for _ in range(chance.randint(1, 3)):
        members = {name: chance.choice(MEMBERS) for name in chance.sample(NAMES, 1)}
        kind = Prying("Random", (kind,), {**members, "__getattribute__": runs})
    instance = kind()
    own = object.__getattribute__(instance, "__dict__")
    own.update({name: object() for name in chance.sample(NAMES, 2)})
    return chance.choice([kind, instance])


def test_it_agrees_with_inspect(monkeypatch):
    for seed in range(300):
        owner = random_object(random.Random(seed))
        for name in NAMES:
            found = stored.attribute(owner, name)
            with monkeypatch.context() as patch:  # The inspect of Python 3.14 compares classes.
                patch.setattr(Prying, "__eq__", type.__eq__)
                assert found is inspect.getattr_static(owner, name, None), seed


def test_it_reads_slots_modules_and_native_objects():
    class Slotted:
        __slots__ = ("empty", "lock")

    owner = Slotted()
    owner.lock = threading.Lock()
    assert stored.attribute(owner, "lock") is owner.lock
    with pytest.raises(AttributeError):
        stored.attribute(owner, "empty")
    assert stored.attribute(threading, "Thread") is threading.Thread
    assert stored.attribute(types.SimpleNamespace(lock=1), "lock") == 1
    assert stored.attribute(None, "lock") is None


def test_a_property_named_like_the_dict_does_not_run():
    class Base:
        pass

    class Hiding(Base):
        __dict__ = property(runs)

    owner = Hiding()
    owner.lock = 1
    assert stored.attribute(owner, "lock") == 1
