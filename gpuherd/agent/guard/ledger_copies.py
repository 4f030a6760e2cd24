"""A second place for a cluster's limits and ledgers: a file on a node, or on the owner's machine.

Whatever happens to the store, no charge that has been seen here is ever forgotten.
"""

from __future__ import annotations

import contextlib
from pathlib import Path

from ..protocol import damage
from ..protocol.budget import Ledger, StoredLedger
from ..protocol.frames import Message
from ..protocol.records import decode
from ..system import disk

VERSION = 1
COPIES_FILE = "ledgers.json"
"""On a node."""
_COPY = {"ledger": damage.LEDGER, "written": damage.NUMBER}


class LedgerCopies:
    def __init__(self, path: Path | None = None) -> None:
        """With no `path` they are kept only in memory. A damaged file is made anew from the store."""
        self.path, self._saved = path, disk.read_json(path) if path else {}
        found = self._saved.get("ledgers")
        self.limits: Message = self._saved["limits"] if damage.fits(self._saved.get("limits"), damage.LIMITS) else {}
        self._ledgers = {
            key: (decode(Ledger, copy["ledger"]), float(copy["written"]))
            for key, copy in (found.items() if isinstance(found, dict) else ())
            if damage.fits(copy, _COPY)
        }

    def merge(self, found: dict[str, StoredLedger], now: float) -> dict[str, StoredLedger]:
        """Take note of `found`, and return all accounts, each with the higher of its two sums."""
        for key, (ledger, age) in found.items():
            kept, written = self._ledgers.get(key, (ledger, 0))
            if kept.list_usd <= ledger.list_usd:
                self._ledgers[key] = (ledger, round(now - age, 3))
            elif now - age > written:
                higher = ledger._replace(usd=kept.usd, saved_usd=kept.saved_usd, seconds=kept.seconds)
                self._ledgers[key] = (higher, round(now - age, 3))
        return {key: StoredLedger(ledger, max(0, now - written)) for key, (ledger, written) in self._ledgers.items()}

    def save(self) -> None:
        """A full disk costs only the second copy. An account of nothing needs none."""
        ledgers = {
            key: {"ledger": ledger._asdict(), "written": written}
            for key, (ledger, written) in self._ledgers.items()
            if ledger.usd or ledger.hourly_usd
        }
        content = {"version": VERSION, "limits": self.limits, "ledgers": ledgers}
        if self.path and content != self._saved:
            with contextlib.suppress(OSError):
                disk.write_json(self.path, content)
                self._saved = content
