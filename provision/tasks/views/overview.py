"""What `fab status --all` prints."""

from gpuherd.core.units import format_usd

from ...operations.overview import Row
from . import console


def show(rows: list[Row]) -> None:
    if not rows:
        print("This machine and its Pulumi login know of no stack with a cluster.")
        return
    cells = []
    for row in rows:
        spent = None if row.spent_usd is None else format_usd(row.spent_usd)
        values = (row.project, row.stack, row.backend, row.state, row.running, row.unfetched, spent)
        cells.append(["?" if value is None else value for value in values])
    headings = ["Project", "Stack", "Backend", "State", "Jobs running", "Not fetched", "Spent"]
    console.print_table(headings, cells, drop=["Backend"])
