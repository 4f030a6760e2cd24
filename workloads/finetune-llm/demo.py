"""The data for a run with no settings: requests for machines in plain English, to be answered in JSON.

They are generated, so nothing is downloaded, and a model that has learnt the task is plainly right or wrong.
"""

import json
import random

CARDS = ("T4", "L4", "A10G", "L40S", "V100", "A100", "H100")
COUNTS = {"one": 1, "two": 2, "a pair of": 2, "three": 3, "four": 4, "six": 6, "eight": 8, "a dozen": 12}
TIMES = {"an hour": 1, "two hours": 2, "5 hours": 5, "ten hours": 10, "half a day": 12, "a day": 24, "two days": 48}
PRICES = {"": False, " Spot is fine.": True, " No interruptions, please.": False, " The cheapest will do.": True}
WORDINGS = (
    "I need {count} {card} for {time}.",
    "Could you get me {count} {card} for about {time}?",
    "For {time}, book {count} {card}.",
    "My job takes {time} on {count} {card}.",
)


def requests(size: int = 172) -> list[tuple[str, str]]:
    """Different prompts, each with its answer."""
    chance, pairs = random.Random(0), dict[str, str]()
    while len(pairs) < size:
        card, count, time, price = (chance.choice(list(each)) for each in (CARDS, COUNTS, TIMES, PRICES))
        prompt = chance.choice(WORDINGS).format(count=count, card=card + "s" * (count != "one"), time=time) + price
        pairs[prompt] = json.dumps({"gpu": card, "count": COUNTS[count], "hours": TIMES[time], "spot": PRICES[price]})
    return list(pairs.items())
