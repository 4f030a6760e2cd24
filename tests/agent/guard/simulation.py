"""An EC2 cluster in simulated time. The real accountant decides; this file only plays AWS, the clock and bad luck."""

import heapq
import itertools
import random

from gpuherd.agent.guard.ledgers import LedgerWriter, open_ledgers, plan_deletion_anew, read_ledgers
from gpuherd.agent.guard.stopped_disk import Contents
from gpuherd.agent.protocol import budget, store_keys
from gpuherd.agent.protocol.budget import Limits
from gpuherd.agent.protocol.store_records import Item
from gpuherd.agent.store import objects

HOURLY = 3600.0
"""A dollar a second, so that money reads as time."""
DISK_SHARE = 0.03
"""Of the price, as on the default stack."""
YEAR = 365 * budget.DAY


class Bucket:
    """One machine's way to the shared objects, which an outage can cut."""

    def __init__(self, world):
        self.world, self.down_until = world, 0

    def _objects(self):
        if self.world.now < self.down_until:
            raise OSError("no route to the store")
        return self.world.objects

    def get(self, key):
        return self._objects().get(key, [None])[0]

    def put(self, key, content):
        self._objects()[key] = (content, self.world.now)

    def listing(self, prefix):
        return {key: Item(0, int(at)) for key, (_, at) in self._objects().items() if key.startswith(prefix)}

    def now(self):
        return int(self.world.now)


class Machine:
    spot_price = None

    def __init__(self, world, node):
        self.world, self.node, self.id = world, node, f"i-{len(world.machines)}"
        self.bucket, self.accountant, self.schedule = Bucket(world), None, None
        self.on_since, self.ran, self.gone = None, 0.0, False
        self.epoch = 0
        """Raised to call off whatever the machine was going to do."""
        self.unseen_since = None
        """Set during a boot that gpuherd did not ask for."""
        self.rented, self.stopped, self.ended = world.now, world.now, None
        self.deletion = None
        self.all_stored = True
        """Whether the store is known to have what is on its disk."""

    def later(self, seconds, action):
        epoch = self.epoch
        self.world.at(seconds, lambda: self.epoch == epoch and action())

    def halt_guard(self):
        self.epoch, self.accountant = self.epoch + 1, None

    def stop_at(self, moment):
        self.schedule = mine = object()

        def fire():
            if self.schedule is mine and self.world.scheduler_works:
                self.off()
                self.world.at(3600, fire) if self.world.now < self.world.horizon else None

        self.world.at(max(0, moment - self.world.now) + self.world.random.uniform(0, 59), fire)

    def delete_at(self, moment):
        self.deletion = mine = moment and object()

        def fire():
            if self.deletion is mine and not self.gone:
                assert self.all_stored, "a node was terminated with the only copy of something"
                self.terminate()

        if moment:
            self.world.at(moment - self.world.now + self.world.random.uniform(0, 59), fire)

    def move_deletion(self, machine, moment):
        theirs = next(each for each in self.world.machines if each.id == machine)
        if not theirs.deletion or theirs.gone:
            return False
        theirs.delete_at(moment)
        return True

    def terminate(self):
        self.off()
        self.gone, self.ended = True, self.world.now + 120

    def boot(self, announced):
        world = self.world
        self.halt_guard()
        self.on_since = world.now if self.on_since is None else self.on_since
        self.began, self.unseen_since = world.now, None if announced else world.now
        self.later(world.random.uniform(20, 115), self.start_guard)

    def start_guard(self, busy=False):
        """`busy`: a job may be running."""
        world, began = self.world, self.began
        self.bucket.down_until, self.unseen_since, self.busy = 0, None, busy
        names = self.node, self.id, str(began)
        self.accountant = LedgerWriter(self.bucket, *names, lambda: world.now - began, self, None, self.spot_price)
        self.deletion, self.all_stored = None, False
        self.look(first=True)

    def look(self, first=False):
        accountant = self.accountant
        try:
            if first or accountant.clock() < accountant.outlook.wind_down:
                accountant.look()
                accountant.arm()
                accountant.bring_deletions_forward()
        except OSError:
            pass
        left = accountant.outlook.wind_down - accountant.clock()
        if left <= 0:
            self.wind_down("budget", 0)
        else:
            self.busy = True
            self.later(min(accountant.outlook.pause, left + 1e-6), self.look)

    def wind_down(self, cause, wanted, then=None):
        """Half of the time the job and the upload take all that they are allowed."""
        accountant, pick = self.accountant, self.world.random
        limits = accountant.outlook.limits
        allowed = accountant.outlook.time_to_stop(accountant.clock(), wanted or limits.grace + limits.saving)
        self.halt_guard()

        def close():
            if self.world.now >= self.bucket.down_until:
                if limits.disk_hourly_usd:
                    self.all_stored = pick.random() >= self.world.unstored
                    accountant.order_deletion(Contents("" if self.all_stored else "a file is missing"))
                accountant.close(cause, "")
            self.after_closing(accountant, cause)
            self.later(pick.uniform(5, 29), then or self.off)

        seconds = allowed * pick.choice([1, pick.random()]) if self.busy else 0
        for moment in range(30, int(seconds), 30):  # The books are kept meanwhile.
            self.later(moment, lambda: self.world.now < self.bucket.down_until or accountant.look())
        self.later(seconds, close)

    def after_closing(self, accountant, cause):
        pass

    def off(self):
        if self.on_since is not None:
            self.stopped = self.world.now
            self.ran, self.on_since = self.ran + self.world.now - self.on_since, None
            if self.unseen_since is not None:
                self.world.unseen, self.unseen_since = self.world.unseen + self.world.now - self.unseen_since, None
            self.halt_guard()


class World:
    def __init__(self, seed, worth, nodes, disk_share=0, spot=False):
        self.random, self.now, self.objects, self.machines = random.Random(seed), 0.0, {}, []
        self._events, self._order = [], itertools.count()
        self.scheduler_works, self.horizon, self.wall_clock = True, 3 * worth, 0.0
        self.unseen = 0.0
        """What boots cost that gpuherd did not ask for and that ended before the guard was up."""
        self.allowed = 0.0
        self.bucket = Bucket(self)
        self.unstored = 0
        """The share of stops at which the store lacks something."""
        disk = {"disk_hourly_usd": HOURLY * disk_share, "delete_at_cap": bool(disk_share)}
        self.set_limits(Limits("aws", nodes, HOURLY, worth * nodes, spot=spot, **disk))
        self.start([self.rent(f"node{index}") for index in range(nodes)])

    def at(self, seconds, action):
        heapq.heappush(self._events, (self.now + seconds, next(self._order), action))

    def run(self):
        while self._events:
            self.now, _, action = heapq.heappop(self._events)
            action()
        assert all(machine.on_since is None for machine in self.machines), "a node runs for ever"

    @property
    def spent(self):
        return sum(each.ran + (0 if each.on_since is None else self.now - each.on_since) for each in self.machines)

    def disks(self, until):
        """What the disks have cost while their machines were stopped."""
        seconds = sum((each.ended or until) - each.rented - each.ran for each in self.machines)
        return seconds * self.limits.disk_hourly_usd / HOURLY

    def kept_disks(self, until):
        """The part of that for the disks that hold the only copy of something, since their last stop."""
        seconds = sum(until - each.stopped for each in self.machines if not each.gone and not each.all_stored)
        return seconds * self.limits.disk_hourly_usd / HOURLY

    def set_limits(self, limits):
        self.limits, self.allowed = limits, max(self.allowed, limits.budget)
        objects.write(self.bucket, store_keys.LIMITS, limits._asdict())
        for machine in self.machines:
            plan_deletion_anew(self.bucket, limits, store_keys.ledger(machine.id), read_ledgers(self.bucket), machine)

    def rent(self, node):
        self.machines.append(Machine(self, node))
        return self.machines[-1]

    def start(self, machines):
        moment = open_ledgers(self.bucket, self.limits, {each.node: each.id for each in machines}, started=True)
        for machine in machines:
            machine.delete_at(None)
            machine.all_stored = False
            machine.stop_at(moment)
            machine.boot(announced=True)

    def _worth_starting(self):
        return budget.worth_starting(self.limits, list(read_ledgers(self.bucket).values()))

    def _some(self, fits):
        fitting = [machine for machine in self.machines if not machine.gone and fits(machine)]
        return [self.random.choice(fitting)] if fitting else []

    def _guarded(self):
        return self._some(lambda machine: machine.accountant)

    # What can happen. A guard alone has to cope with the first group; the second needs the stop from outside.

    def idle_stop(self):
        for machine in self._guarded():
            machine.wind_down("idle", 900)

    def console_stop(self):
        for machine in self._some(lambda machine: machine.on_since is not None):
            machine.off()

    def fab_start(self):
        if self._worth_starting():
            self.start([each for each in self.machines if each.on_since is None and not each.gone])

    def lose_and_replace(self):
        for machine in self._some(lambda machine: machine.on_since is not None):
            machine.off()
            if self._worth_starting():
                machine.gone, machine.ended = True, self.now
                self.start([self.rent(machine.node)])

    def outage(self):
        for machine in self._guarded():
            machine.bucket.down_until = self.now + self.random.choice([20, 200, 4000])

    def clock_jump(self):
        self.wall_clock += self.random.uniform(-1e5, 1e5)

    def raise_budget(self):
        self.set_limits(self.limits._replace(budget=self.limits.budget * self.random.uniform(1, 1.5)))

    def lower_budget(self):
        """Held to the new figure if every running node can hear of it while there is time to stop."""
        before, lower = self.limits, self.limits._replace(budget=self.limits.budget * self.random.uniform(0.6, 1))
        if lower.worth < 150:
            return
        self.set_limits(lower)
        on = [machine for machine in self.machines if machine.on_since is not None]
        if all(machine.accountant and machine.bucket.down_until <= self.now for machine in on):
            for machine in on:
                machine.accountant.look()
                machine.accountant.arm()
            self.allowed = max(lower.budget, self.spent + before.nodes * (before.reserve + 120))

    def console_start(self):
        for machine in self._some(lambda machine: machine.on_since is None and self._worth_starting()):
            machine.boot(announced=False)

    def reboot(self):
        for machine in self._guarded():
            machine.wind_down("shutdown", 130, then=lambda machine=machine: machine.boot(announced=False))

    def guard_crash(self):
        for machine in self._guarded():
            machine.halt_guard()
            machine.later(self.random.uniform(10, 40), lambda machine=machine: machine.start_guard(busy=True))

    def kernel_hang(self):
        for machine in self._some(lambda machine: machine.on_since is not None and machine.unseen_since is None):
            if not machine.all_stored:  # Else its guard has ended, and we assume that a power-off works.
                machine.halt_guard()


ORDINARY = [
    *("idle_stop", "console_stop", "fab_start", "fab_start", "lose_and_replace"),
    *("outage", "clock_jump", "raise_budget", "lower_budget"),
]
FAULTS = ["console_start", "reboot", "guard_crash", "kernel_hang"]


def year(seed):
    """A world whose disks cost while stopped, and whose owner comes back now and then before forgetting it."""
    pick = random.Random(seed)
    worth = pick.uniform(1000, 6000)
    world = World(seed, worth, pick.choice([1, 2, 2, 3]), DISK_SHARE)
    world.horizon, world.unstored = 2 * worth / DISK_SHARE, pick.choice([0, 0, 0.3])
    events = ["idle_stop", "fab_start", "console_start", "raise_budget", "lose_and_replace", "reboot", "guard_crash"]
    events += ["outage", "kernel_hang", "console_stop"] if world.unstored else []
    for visit in (0, *(pick.uniform(0, worth / DISK_SHARE) for _ in range(pick.randrange(4)))):
        for _ in range(pick.randrange(6)):
            world.at(
                visit + pick.uniform(0, worth / 2), getattr(world, pick.choice(["idle_stop", pick.choice(events)]))
            )
    return world


def history(seed):
    """A world with its fate laid out, ready to run. In a third of them the scheduler never fires."""
    pick = random.Random(seed)
    worth = pick.choice([150, pick.uniform(150, 600), pick.uniform(300, 1200), pick.uniform(600, 4000)])
    world = World(seed, worth, pick.choice([1, 1, 2, 2, 3, 4]))
    world.scheduler_works = bool(seed % 3)
    for _ in range(pick.randrange(14)):
        world.at(pick.uniform(0, 1.3 * worth), getattr(world, pick.choice(ORDINARY + FAULTS * world.scheduler_works)))
    return world
