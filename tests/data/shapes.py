"""Every shape of iteration that torch accepts, over orders that depend on earlier passes."""

import random
from types import SimpleNamespace

from torch.utils import data

from tests.data.samples import share


def shuffled(items, seed):
    return random.Random(seed).sample(items, len(items))


class Fixed:
    """An order gives the items of the next pass. The others remember the passes before."""

    def __init__(self, items):
        self.items = items

    def order(self):
        return list(self.items)


class ClassCounter(Fixed):
    passes = 0

    def order(self):
        self.passes += 1
        return shuffled(self.items, self.passes)


class NewCounter(Fixed):
    def order(self):
        self.passes = getattr(self, "passes", 0) + 1
        return shuffled(self.items, self.passes)


class NestedCounter(Fixed):
    def __init__(self, items):
        self.items, self.stages = items, [SimpleNamespace(epoch=-1)]

    def order(self):
        self.stages[0].epoch += 1
        return shuffled(self.items, self.stages[0].epoch)


class InPlace(Fixed):
    def order(self):
        random.Random(0).shuffle(self.items)
        return list(self.items)


class Growing(Fixed):
    def __init__(self, items):
        self.items, self.history = items, []

    def order(self):
        self.history.append(len(self.history))
        return shuffled(self.items, sum(self.history))


class Toggle(Fixed):
    def __init__(self, items):
        self.items, self.sign = items, 1

    def order(self):
        self.sign *= -1
        return self.items[:: self.sign]


class Hidden(Fixed):
    """Only its state_dict shows its count."""

    def __init__(self, items):
        passes = [0]
        self.items, self.passes = items, lambda: passes

    def order(self):
        self.passes()[0] += 1
        return shuffled(self.items, self.passes()[0])

    def state_dict(self):
        return {"passes": self.passes()[0]}

    def load_state_dict(self, state):
        self.passes()[0] = state["passes"]


ORDERS = [Fixed, ClassCounter, NewCounter, NestedCounter, InPlace, Growing, Toggle]


class Generator:
    def __iter__(self):
        yield from share(self.order())


class Eager:
    def __iter__(self):
        return iter(share(self.order()))


class OnlyNext:
    def __init__(self, items):
        self.items, self.at = items, 0

    def __next__(self):
        if self.at == len(self.items):
            raise StopIteration
        self.at += 1
        return self.items[self.at - 1]


class Cursor(OnlyNext):
    def __iter__(self):
        return self


class StatefulCursor(Cursor):
    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


def giving(cursor):
    def iterate(self):
        return cursor(share(self.order()))

    return type(f"Gives{cursor.__name__}", (), {"__iter__": iterate})


class SelfIterator:
    def __iter__(self):
        self.left = iter(share(self.order()))
        return self

    def __next__(self):
        return next(self.left)


class StatefulSelfIterator:
    """Its state can be loaded only after __iter__, which makes the cursor."""

    def __iter__(self):
        self.cursor = {"rows": share(self.order()), "at": 0}
        return self

    def __next__(self):
        if self.cursor["at"] == len(self.cursor["rows"]):
            raise StopIteration
        self.cursor["at"] += 1
        return self.cursor["rows"][self.cursor["at"] - 1]

    def state_dict(self):
        return {"at": self.cursor["at"]}

    def load_state_dict(self, state):
        self.cursor.update(state)


class CountsAtTheEnd:
    rounds = 0

    def __iter__(self):
        yield from share(shuffled(self.order(), self.rounds))
        self.rounds += 1


class ResumesOnce:
    """As torchdata's samplers: a loaded state holds for the next __iter__ alone."""

    given, start = 0, None

    def __iter__(self):
        self.given, self.start = self.start or 0, None
        for item in share(self.order())[self.given :]:
            self.given += 1
            yield item

    def state_dict(self):
        return {"given": self.given}

    def load_state_dict(self, state):
        self.start = state["given"]


PROTOCOLS = [
    *(Generator, Eager, giving(Cursor), giving(StatefulCursor), giving(OnlyNext)),
    *(SelfIterator, StatefulSelfIterator, CountsAtTheEnd, ResumesOnce),
]


def combined(protocol, order, *more):
    return type(protocol.__name__ + order.__name__, (protocol, order, *more), {})


class Rows(data.Dataset):
    def __init__(self, length):
        self.rows = list(range(100, 100 + length))

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return self.rows[index]


class CountingRows(Rows):
    reads = 0

    def __getitem__(self, index):
        self.reads += 1
        return 1000 * self.reads + self.rows[index]


class VisitedRows(Rows):
    def __getitem__(self, index):
        self.rows[index] += 1000
        return self.rows[index]


class StatefulRows(Hidden, Rows):
    def __init__(self, length):
        Hidden.__init__(self, [0])
        Rows.__init__(self, length)

    def __getitem__(self, index):
        self.order()
        return 1000 * self.passes()[0] + self.rows[index]


class CachingRows(Rows):
    """Its number is valid only together with rows that are too large to save."""

    def __init__(self, length):
        super().__init__(length)
        self.page, self.cached = 0, self.load(0)

    def load(self, page):
        return self.rows[4 * page : 4 * page + 4] * 20_000

    def __getitem__(self, index):
        if self.page != index // 4:
            self.page, self.cached = index // 4, self.load(index // 4)
        return self.cached[index % 4]


MAPS = [Rows, CountingRows, VisitedRows, StatefulRows, CachingRows]
