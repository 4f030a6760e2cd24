"""Durations and sizes, as people write and read them."""

import re

HOURS_A_MONTH = 730
_SECONDS = {"d": 86400, "h": 3600, "m": 60, "s": 1}
_PART = r"([0-9]{1,9}(?:\.[0-9]+)?)\s*([dhms])\s*"


def parse_duration(text: str) -> float:
    """Seconds in `90s`, `1.5h` or `1h30m`. A bare number is refused: 30 could mean any unit."""
    folded = text.strip().lower()
    if not re.fullmatch(f"(?:{_PART})+", folded):
        raise ValueError(f"{text!r} is not a duration; write a number with a unit, like 90s, 30m, 12h or 7d")
    seconds = sum(float(number) * _SECONDS[unit] for number, unit in re.findall(_PART, folded))
    if seconds == 0:
        raise ValueError("a duration must be above zero; write none for no limit")
    return seconds


def parse_size(text: str) -> int:
    """Bytes in `16GB`, or in `16G` or `16GiB`, which count in powers of 1,024. A bare number is refused."""
    found = re.fullmatch(r"([0-9]{1,9}(?:\.[0-9]+)?)\s*([kmgt])(i?b?)", text.strip().lower())
    if not found:
        raise ValueError(f"{text!r} is not a size; write a number with a unit, like 512MB or 16GB")
    return round(float(found[1]) * float(1000 if found[3] == "b" else 1024) ** ("kmgt".index(found[2]) + 1))


def format_duration(seconds: float) -> str:
    """The two largest units, like `2h05m`."""
    whole = round(seconds)
    if whole < 60:
        return f"{whole}s"
    if whole < 3600:
        return f"{whole // 60}m{whole % 60:02}s"
    if whole < 86400:
        return f"{whole // 3600}h{whole % 3600 // 60:02}m"
    return f"{whole // 86400}d{whole % 86400 // 3600:02}h"


def format_hours(seconds: float) -> str:
    """How long money lasts."""
    return f"{seconds / 3600:.1f} hours" if seconds >= 3600 else format_duration(seconds)


def format_size(size: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if size < 999.95:
            return f"{size:.0f} B" if unit == "B" else f"{size:.1f} {unit}"
        size /= 1000
    return f"{size:.1f} TB"


def format_usd(usd: float) -> str:
    """To the cent, or finer where that would show nothing."""
    return f"${usd:.4f}" if 0.00005 <= usd < 0.005 else f"${usd:,.2f}"
