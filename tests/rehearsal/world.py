"""What a test can arrange in the pretend AWS: its settings, its clock and its seeded luck."""

import copy
import random
import time
from collections import Counter

SETTINGS = {
    "address": "203.0.113.7",  # The caller's.
    "plan": "PAID",
    "regions": ["us-east-1", "us-east-2", "us-west-2", "eu-west-1"],  # Enabled, as is any that has been called.
    "quotas": {"L-F678F1CE": 5},  # By "REGION CODE" or code; any other is 384 vCPUs.
    "requests": [],  # Quota increases, as Service Quotas lists them.
    "grant_seconds": None,  # After which such a request is granted. With None it never is.
    "prices": {},  # Region -> type -> dollars an hour. While it is empty there is no price list.
    "denied": [],  # Patterns of IAM actions that the user lacks.
    "users": {},  # Access key -> its `policies`, and optionally its `name`, `account` and the `seconds` that it lasts.
    "organisation": None,  # A service control policy.
    "capacity": {},  # A pattern of "TYPE ZONE" -> how many more instances can start there.
    "spot_prices": {},  # A pattern of "TYPE ZONE" -> dollars an hour from now on. Earlier prices stay in the history.
    "replace_seconds": 0,  # From the loss of a spot instance until its group launches another.
    "boot_seconds": 0,  # How long an instance that a group launches is `pending`.
    "errors": {},  # An action -> the error codes that its next calls get.
    "launch_failure": "",  # The reason with which a stopped instance that is started stops again.
    "image_release": 1,  # Raise it to publish newer, larger images.
    "public_access": "off",  # The mode of VPC Block Public Access.
    "metadata": {},  # More items for the instance metadata service.
    "shutdown_seconds": 0,  # How long an instance is `shutting-down`.
    "look_seconds": 0,  # How far the clock moves when a client looks at such an instance, or waits for a group.
    "paged": False,  # Listings come in small pages, and that of network interfaces only so.
    "seed": 0,  # For the shares of calls below.
    "stale": 0,  # Listings of instances that repeat the answer of a few seconds ago.
    "throttled": 0,
    "conflicts": 0,  # Writes of a bucket's configuration that get a 409.
}


class World:
    def __init__(self):
        self.reset()

    def reset(self):
        self.settings = copy.deepcopy(SETTINGS)
        self._jumps, self._draws, self._struck = [], Counter(), set()
        self.began, self.spot_prices, self.notices = time.time(), [], {}

    def arrange(self, settings):
        self.settings |= settings
        self.spot_prices += [(time.time(), *change) for change in settings.get("spot_prices", {}).items()]

    def jump(self, seconds):
        self._jumps.append((time.time(), seconds))

    def since(self, moment):
        """Seconds since a moment of the real clock, with the jumps made after it."""
        return time.time() - moment + sum(seconds for when, seconds in self._jumps if when >= moment)

    def strikes(self, fault, action, request):
        """Whether this call has that fault. Drawn for each action apart, so that the order of threads matters less.

        The repeat of a request that was struck is spared, so the seed never decides that a client must give up.
        """
        if (fault, action, request) in self._struck:
            self._struck.remove((fault, action, request))
            return False
        self._draws[fault, action] += 1
        draw = random.Random(f"{self.settings['seed']} {fault} {action} {self._draws[fault, action]}").random()
        if draw < self.settings[fault]:
            self._struck.add((fault, action, request))
        return draw < self.settings[fault]


WORLD = World()
