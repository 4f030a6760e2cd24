"""The `accelerate` command of a job. Accelerate reads no variable for its place in a cluster, so it is told here."""

from __future__ import annotations

import os
from pathlib import Path

PROGRAM = """#!/usr/bin/env python
import os, sys
from accelerate.commands import accelerate_cli, launch

nodes = int(os.environ.get("NUM_NODES", 1))
if nodes == 1 or sys.argv[1:2] != ["launch"] or "GPUHERD_JOB" not in os.environ:
    sys.exit(accelerate_cli.main())
args, cards = launch.launch_command_parser().parse_args(sys.argv[2:]), int(os.environ["GPUS_PER_NODE"])
if args.num_machines == 1 or args.num_processes == 1:
    sys.exit(launch.launch_command(args))
if (args.num_machines or nodes) != nodes or (args.num_processes or 0) % nodes:
    sys.exit("gpuherd: on %d nodes, take --num_machines and --num_processes out of `accelerate launch`." % nodes)
args.num_machines, args.machine_rank = nodes, int(os.environ["NODE_RANK"])
args.num_processes = args.num_processes or nodes * max(cards, 1)
args.main_process_ip, args.main_process_port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
args.same_network, args.rdzv_backend, args.deepspeed_multinode_launcher = True, "static", "standard"
args.nondefault = {*getattr(args, "nondefault", ()), "deepspeed_multinode_launcher"}
if args.cpu:
    os.environ["ACCELERATE_USE_CPU"] = "true"
launch.simple_launcher = launch.multi_gpu_launcher  # The one that goes through torchrun, with a GPU or without.
launch.launch_command(args)
"""


def write(folder: Path) -> None:
    """Replaces the file, which may be a hard link or in use."""
    folder.mkdir(parents=True, exist_ok=True)
    draft = folder / f".accelerate.{os.getpid()}"
    draft.write_text(PROGRAM)
    draft.chmod(0o755)
    draft.replace(folder / "accelerate")
