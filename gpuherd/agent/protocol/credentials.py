"""What is plainly a credential: a variable by its name or value, and a file by its name or content."""

from __future__ import annotations

import re
from typing import Iterator

_ISSUED = (
    r"hf_[A-Za-z0-9]{20,}"  # Hugging Face
    r"|gh[pousr]_[A-Za-z0-9]{30,}|github_pat_\w{30,}|glpat-[\w-]{20,}"  # GitHub and GitLab
    r"|sk-(?:proj|ant|svcacct)-[\w-]{30,}|sk-[A-Za-z0-9]{30,}"  # OpenAI and Anthropic
    r"|xox[abps]-[\w-]{20,}|https://hooks\.slack\.com/services/\w+/\w+/\w{20,}"  # Slack
    r"|AIza[\w-]{35}|wandb_v1_\w{30,}|pypi-AgE[\w-]{50,}"  # Google, Weights & Biases and PyPI
)
"""Tokens whose issuers give them a prefix so that they can be recognised."""
_LOGIN = r"\b[a-z][a-z0-9+]{1,20}://[^\s/:@]{0,200}:[^\s/@${<*][^\s/@]{0,500}@"
"""An address with a password in it."""
_PRIVATE_KEY = r"PRIVATE KEY(?: BLOCK)?-----[\s\S]{1,200}?[A-Za-z0-9+/]{40}|PuTTY-User-Key-File-\d: "
_PASSWORD_NAME = r"(?:.*_)?(?:PG)?(?:PASSWORD|PASSWD|PASSPHRASE)|MYSQL_PWD"
_KEY_NAME = (
    r"(?:.*_)?(?:TOKEN|SECRET|APIKEY|WEBHOOK|WEBHOOK_URL|CONNECTION_STRING"
    r"|(?:API|ACCESS|SECRET|PRIVATE|ACCOUNT|AUTH|LICENSE|KAGGLE|WANDB|OPENAI)_KEY)"
)
_VOCABULARY = r"(?:.*_)?(?:PAD|EOS|BOS|UNK|SEP|CLS|MASK|STOP|START|END|SPECIAL|IMAGE|PLACEHOLDER|INITIALIZER)_TOKEN"
_NO_VALUE = r"(?i)|true|false|yes|no|on|off|none|null|0|1|\$\{?\w.*|\$\(.*|\{.*\}|<.*>|\[.*\]|[.~]{0,2}/[\w./-]*"
"""A switch, a reference to another value, a placeholder or a path."""
_SHORTEST_KEY = 8
_ASSIGNMENT = r"""\b([A-Z][A-Z0-9_]{4,100})["']?[ \t]*[=:][ \t]*("[^"\n]*"|'[^'\n]*'|[^\s,;}]*)"""
_SECRET_FILE = (
    r"\.env(?:\..+)?|.+\.env|\.envrc|[._]netrc|\.pypirc|\.pgpass|\.git-credentials|kaggle\.json|.+\.(?:p12|pfx)"
)
_EXAMPLE = r"(?:^|[._-])(?:example|sample|template|dist|defaults)(?:[._-]|$)"
LARGEST_KEY_FILE = 1 << 14


def is_credential(name: str, value: str) -> bool:
    """Whether a variable is one. `MAX_TOKENS=512`, `PAD_TOKEN=<pad>` and `USE_AUTH_TOKEN=true` are not."""
    if _recognised(value):
        return True
    name = name.upper()
    if re.fullmatch(_NO_VALUE, value) or re.fullmatch(_VOCABULARY, name):
        return False
    if re.fullmatch(_PASSWORD_NAME, name):
        return True
    is_random = len(value) >= _SHORTEST_KEY and not re.fullmatch(r"[\d.e+-]{1,15}|.*\s.*", value)
    return is_random and bool(re.fullmatch(_KEY_NAME, name))


def _recognised(text: str) -> list[str]:
    return re.findall(rf"(?<![A-Za-z0-9])(?:{_ISSUED})|{_LOGIN}|{_PRIVATE_KEY}", text)


def found_in(text: str) -> Iterator[tuple[str, str]]:
    """The credentials that are written out in a script or a file of settings, each with its name if it has one."""
    for name, written in re.findall(_ASSIGNMENT, text):
        value = written.strip("\"'")
        if "$" not in value and "(" not in value and is_credential(name, value):
            yield name, value
    for value in _recognised(text):
        yield "", value


def is_secret_file(path: str, content: bytes) -> bool:
    """Whether a file is there to hold secrets. `content` is empty for one that is larger than `LARGEST_KEY_FILE`."""
    name = path.rpartition("/")[2].lower()
    if re.fullmatch(_SECRET_FILE, name):
        return not re.search(_EXAMPLE, name)
    if name.startswith("pulumi.") and re.search(rb"(?m)^ +[\w.-]+:notify:", content):
        return True
    if name == "credentials" and b"aws_secret_access_key" in content:
        return True
    if len(content) < 300 and re.fullmatch(_ISSUED.encode(), content.strip()):
        return True
    has_header = b"PRIVATE KEY" in content or content.startswith(b"PuTTY")
    return has_header and bool(re.search(_PRIVATE_KEY.encode(), content))
