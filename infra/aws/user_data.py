"""The bootstrap of every node. Whatever may change belongs in the agent, which it fetches."""

from pathlib import Path

import yaml

from gpuherd.agent.guard_ec2 import POWER_OFF

_FOLDER = "/opt/gpuherd"

# A failed download falls back on the last boot's copy. With no agent at all nothing would cap the bill,
# so after 60 failed starts, which take 10 to 40 minutes, the node powers off.
_UNIT = """\
[Unit]
Description=gpuherd agent
Wants=network-online.target
After=network-online.target
StartLimitIntervalSec=3600
StartLimitBurst=60
StartLimitAction=poweroff

[Service]
Environment=GPUHERD_STORE={store} GPUHERD_REGION={region} PYTHONPATH={folder}/agent.zip
ExecStartPre=-/usr/bin/timeout 30 /usr/bin/python3 {folder}/fetch_agent.py {folder}/agent.zip
ExecStart=/usr/bin/python3 -m gpuherd_agent.boot
Restart=always
RestartSec=10
OOMScoreAdjust=-900
StandardOutput=journal+console

[Install]
WantedBy=multi-user.target
"""

# The guard has only the login user's rights, and asks for the power-off with its exit status. What was started by
# hand gets five seconds after SIGTERM; a plain shutdown would wait 90 for it, which the budget has not allowed for.
# `After` also keeps those units up until the guard has stopped: it asks over D-Bus whether the node is shutting down,
# and Docker would give a job's container only ten seconds.
_GUARD_UNIT = """\
[Unit]
Description=gpuherd guard
Wants=network-online.target
After=network-online.target gpuherd.service dbus.service docker.service
StartLimitIntervalSec=3600
StartLimitBurst=60
StartLimitAction=poweroff

[Service]
User={login}
Environment=GPUHERD_STORE={store} GPUHERD_REGION={region} PYTHONPATH={folder}/agent.zip
ExecStart=/usr/bin/python3 -m gpuherd_agent.guard_ec2 {node}
ExecStopPost=+/bin/sh -c 'test "$$EXIT_STATUS" = {power_off} || exit 0; systemctl kill user.slice; sleep 5; \
systemctl kill --signal=KILL user.slice; systemctl --force poweroff'
Restart=always
RestartSec=10
TimeoutStopSec=150
OOMScoreAdjust=-900
StandardOutput=journal+console

[Install]
WantedBy=multi-user.target
"""

# A job stays in the scope of the SSH session that started it, and systemd stops a session with SIGTERM and, at once,
# SIGHUP. Units stop in the reverse of their order, so this keeps every session until the guard has wound the jobs down.
_SESSIONS = """\
[Unit]
Before=gpuherd-guard.service
"""


def user_data(store: str, region: str, login: str, node: str) -> str:
    guard = _GUARD_UNIT.format(store=store, region=region, folder=_FOLDER, login=login, node=node, power_off=POWER_OFF)
    files = {
        f"{_FOLDER}/fetch_agent.py": Path(__file__).with_name("fetch_agent.py").read_text(),
        "/etc/systemd/system/gpuherd.service": _UNIT.format(store=store, region=region, folder=_FOLDER),
        "/etc/systemd/system/gpuherd-guard.service": guard,
        "/etc/systemd/system/session-.scope.d/gpuherd.conf": _SESSIONS,
    }
    config = {
        "user": {"name": login},
        "write_files": [{"path": path, "content": content} for path, content in files.items()],
        "runcmd": [["systemctl", "enable", "--now", "--no-block", "gpuherd.service", "gpuherd-guard.service"]],
    }
    return "#cloud-config\n" + yaml.safe_dump(config, sort_keys=False)
