"""The simulated cluster on spot: each node is a group of at most one machine, and the price moves."""

import random

from gpuherd.agent.guard.ledgers import LOST, PRICE_DELAY, close_ledgers, read_ledgers
from gpuherd.agent.guard.loop import is_for_good
from tests.agent.guard.simulation import HOURLY, Machine, World


class Group:
    """It rents a machine whenever its size is 1 and it has none."""

    def __init__(self, world, node):
        self.world, self.node = world, node
        self.size, self.machine, self.lease = 0, None, None

    def stop_at(self, moment):
        self.lease = mine = object()
        delay = max(0, moment - self.world.now) + self.world.random.uniform(0, 59)
        self.world.at(delay, lambda: self.lease is mine and self.empty())

    def empty(self):
        self.size = 0
        if self.machine:
            self.world.at(self.world.random.uniform(1, 29), self.machine.off)

    def refill(self):
        self.machine = None
        self.world.at(self.world.random.choice(self.world.waits), self._rent)

    def _rent(self):
        if self.size and not self.machine:
            self.world.rent(self.node).boot(announced=True)


class SpotMachine(Machine):
    def __init__(self, world, node):
        super().__init__(world, node)
        self.group = world.groups[node]
        self.group.machine = self
        self.last_on = None

    def stop_at(self, moment):
        self.group.stop_at(moment)

    def stop_replacing(self):
        if self.world.random.random() < self.world.failures:
            raise OSError("Auto Scaling does not answer")
        self.group.empty()

    def spot_price(self, since):
        """A change shows in the history only after a while."""
        known = [(at, price) for at, shown, price in self.world.prices if shown <= self.world.now]
        return max([price for at, price in known if at <= since][-1:] + [price for at, price in known if at > since])

    def boot(self, announced):
        super().boot(announced=True)  # The lease covers every boot, so none is excused.
        if self.world.random.random() < self.world.failures:
            self.halt_guard()
            if self.world.random.random() < 0.5:  # It powers off, and is replaced. Or it hangs.
                self.later(self.world.random.uniform(30, 900), self.off)

    def look(self, first=False):
        self.accountant.read_price()
        super().look(first)

    def after_closing(self, accountant, cause):
        if is_for_good(cause) and self.world.now >= self.bucket.down_until:
            try:
                accountant.give_back(cause, "")
            except OSError:
                return
            assert not self.group.size

    def off(self):
        if not self.gone:
            super().off()
            self.gone, self.last_on = True, self.world.now
            self.group.refill()


class SpotWorld(World):
    def __init__(self, seed, worth, nodes, share, failures=0, waits=(20,)):
        """`share` is the spot price at first, as a part of the on-demand price."""
        self.groups = {f"node{index}": Group(self, f"node{index}") for index in range(nodes)}
        self.failures, self.waits = failures, waits
        self.prices = [(-1e9, -1e9, share * HOURLY)]
        """When each began to hold, when the history showed it, and the price."""
        super().__init__(seed, worth, nodes, spot=True)

    def rent(self, node):
        self.machines.append(SpotMachine(self, node))
        return self.machines[-1]

    def start(self, machines):
        for machine in machines:
            machine.group.size = 1
        super().start(machines)

    @property
    def spent(self):
        """Each second at the price in force."""
        ends = [at for at, _, _ in self.prices[1:]] + [self.now]
        return sum(
            max(0, min(end, machine.last_on or self.now) - max(at, machine.rented)) * price / 3600
            for machine in self.machines
            for (at, _, price), end in zip(self.prices, ends, strict=True)
        )

    def run(self):
        super().run()
        assert not any(group.size for group in self.groups.values()), "a group would go on renting"

    def notice(self):
        for machine in self._guarded():
            self.at(120, machine.off)
            machine.wind_down("spot", 110, then=lambda: None)

    def loss(self):
        self.console_stop()

    def price_change(self):
        share = self.random.choice([1, self.random.uniform(0.2, 1)])
        self.prices.append((self.now, self.now + self.random.uniform(0, PRICE_DELAY - 2), share * HOURLY))

    def _stopped(self):
        return [group.node for group in self.groups.values() if not (group.size or group.machine)]

    def fab_status(self):
        """The client closes the accounts of the nodes that it sees stopped."""
        found = read_ledgers(self.bucket)
        keys = [key for key, entry in found.items() if entry.ledger.node in self._stopped()]
        close_ledgers(self.bucket, self.limits, keys, "lost", LOST)

    def fab_stop(self):
        for group in self.groups.values():
            group.empty()
        self.at(30, self.fab_status)

    def fab_start(self):
        self.fab_status()
        if self._stopped() and self._worth_starting():
            self.start([self.rent(node) for node in self._stopped()])


EVENTS = [
    *("notice", "notice", "loss", "loss", "price_change", "price_change", "price_change"),
    *("idle_stop", "fab_stop", "fab_start", "fab_start", "fab_status"),
    *("outage", "clock_jump", "raise_budget", "lower_budget", "reboot", "guard_crash", "kernel_hang"),
]


def spot_history(seed):
    """A world with its fate laid out, ready to run. Each has a loss and a change of price."""
    pick = random.Random(seed)
    worth = pick.choice([150, pick.uniform(150, 600), pick.uniform(300, 900), pick.uniform(600, 3000)])
    waits = pick.choice([(5, 20, 60), (5, 60, 400, 2500)])
    world = SpotWorld(
        seed, worth, pick.choice([1, 1, 1, 2, 3]), pick.uniform(0.25, 1), pick.choice([0, 0.2, 0.4]), waits
    )
    for name in (pick.choice(["notice", "loss"]), "price_change", *pick.choices(EVENTS, k=pick.randrange(12))):
        world.at(pick.uniform(0, 1.3 * worth), getattr(world, name))
    return world
