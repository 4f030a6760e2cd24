"""Seeded rounds of jobs that overwrite, shrink and delete their inputs, packages and saves beside each other.

FAULT_ROUNDS sets how many, and FAULT_FIRST the first seed.
"""

import os
import random

import pytest

from gpuherd.agent.files import sharing
from gpuherd.provision.api import Cluster

pytestmark = pytest.mark.heavy
FIRST, ROUNDS = int(os.environ.get("FAULT_FIRST", 0)), int(os.environ.get("FAULT_ROUNDS", 4))
PLACES = ["$SMALL/a", "$SMALL/b", "$LARGE/a", "$LARGE/b", "$PACKAGES/host.pth", "code", "$OUTPUT_DIR/save", "../save"]
ACTS = ["overwrite", "shrink", "delete", "replace"]
# Whatever a job writes is its own id, and it notes each time that it reads anything but that or the original.
SCRIPT = r"""
PACKAGES=$(echo "$VIRTUAL_ENV"/lib/python*/site-packages)
overwrite() { chmod u+w "$1" 2>/dev/null || true; echo "$JOB_ID" > "$1"; }
shrink() { overwrite "$1"; echo "$JOB_ID and more" > "$1"; overwrite "$1"; }
delete() { rm -f "$1"; }
replace() { rm -f "$1"; echo "$JOB_ID" > "$1"; }
look() {
  for file in "$SMALL"/[ab] "$LARGE"/[ab] code; do
    [ ! -e "$file" ] || grep -qx -e "original ${file##*/}" -e "$JOB_ID" "$file" || echo "misread $file"
  done
  for file in "$PACKAGES/host.pth" ../save "$OUTPUT_DIR/save"; do
    [ ! -e "$file" ] || grep -q -e '^import' -e "$JOB_ID" "$file" || echo "misread $file"
  done
}
for file in "$SMALL"/{a,b} "$LARGE"/{a,b} code "$PACKAGES/host.pth"; do [ -e "$file" ] || echo "misread $file"; done
look; eval "$(sed -n "$((N + 1))p" plans)"; look
"""


def _deploy_and_fetch(stack, folder, data, count):
    with Cluster(stack) as cluster:
        places = {name: data / name for name in ("SMALL", "LARGE")}
        jobs = cluster.deploy(folder, input=places, sweep={"N": range(count)})
        found = []
        for job in jobs:
            while job.wait() and job.record["state"] == "queued":  # The first runs failed alike.
                job.resume()
            found.append((job.record, job.fetch()))
        return found


def test_a_job_that_succeeds_has_read_its_inputs_and_every_file_at_home_is_its_jobs_own(labs, tmp_path):
    lab, folder = labs(nodes=2), tmp_path / "w"
    for place in ("SMALL/a", "SMALL/b", "LARGE/a", "LARGE/b", "w/code"):
        (tmp_path / place).parent.mkdir(exist_ok=True)
        (tmp_path / place).write_text(f"original {place.rpartition('/')[2]}\n")
    for number in range(sharing.COPIED_FILES):
        (tmp_path / "LARGE" / str(number)).touch()
    (folder / "job.sh").write_text(SCRIPT)
    (folder / "workload.yaml").write_text("run: source job.sh\nvars: {N: , SMALL: , LARGE: }\ncpus: 0.5")
    for seed in range(FIRST, FIRST + ROUNDS):
        chance = random.Random(seed)
        # Only every other round writes through a link, which fails all that run beside it.
        allowed = [
            (act, place) for act in ACTS for place in PLACES if seed % 2 or "LARGE" not in place or act in ACTS[2:]
        ]
        plans = [chance.choices(allowed, k=3) for _ in range(3)]
        steps = (
            "; ".join(f'{act} "{place}"; sleep 0.{chance.randrange(3)}; look' for act, place in plan) for plan in plans
        )
        (folder / "plans").write_text("\n".join(steps))
        for record, home in lab.ok(_deploy_and_fetch, folder, tmp_path, len(plans)):
            about = seed, plans, record["state"], record["reason"]
            assert record["state"] == "succeeded" or (seed % 2 and record["cause"] in ("spoiled", "setup")), about
            assert record["state"] != "succeeded" or "misread" not in (home / "node0/log.txt").read_text(), about
            saved = [
                path for area in ("outputs", "files") for path in home.glob(f"node0/{area}/**/*") if path.is_file()
            ]
            assert all(path.read_text() == f"{record['id']}\n" for path in saved), about
            last_acts = {place: act for act, place in plans[int(record["vars"]["N"])] if "PACKAGES" not in place}
            written = [place for place, act in last_acts.items() if act != "delete"]
            assert record["state"] != "succeeded" or len(saved) == len(written), about
