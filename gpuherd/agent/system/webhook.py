"""Post a message to Slack, Discord, ntfy or any address that takes JSON. The address is a secret: no error names it."""

from __future__ import annotations

import base64
import html
import http.client
import json
import re
import time
import urllib.error
import urllib.request
from typing import TypedDict
from urllib.parse import unquote, urlsplit

from ..protocol.errors import HerdError

VERSION = 1
_TIMEOUT_SECONDS = 10
_PAUSES = (1, 5, 20)


class Event(TypedDict):
    event: str
    """`job`, `budget`, `stop`, `up` or `test`."""
    stack: str
    name: str
    """Of the job, or of the node that stops."""
    id: str
    """Of the job."""
    state: str
    time: str
    seconds: float | None
    cost_usd: float
    text: str


def _body(url: str, event: Event) -> tuple[str, bytes]:
    """Its content type too. Each service is told, in its own way, that the text mentions nobody and is no markup."""
    parts = urlsplit(url)
    host, text = parts.hostname or "", event["text"]
    if "ntfy" in host:
        return "text/plain; charset=utf-8", text.encode(errors="replace")
    unmentioned = text.replace("@", "@\N{ZERO WIDTH SPACE}")
    payload: dict[str, object] = {"text": html.escape(unmentioned, quote=False), "mrkdwn": False}
    if re.match(r"/api(/v\d+)?/webhooks/", parts.path) and "discord" in host:
        payload = {"content": re.sub(r"([\\*_~`|<>\[\]])", r"\\\1", unmentioned), "allowed_mentions": {"parse": []}}
    elif host == "chat.googleapis.com":  # It refuses a field that it does not know.
        payload = {"text": payload["text"]}
    elif not host.endswith("slack.com"):  # Mattermost and others read `text` as Slack does.
        payload = {"version": VERSION, **event, **payload, "allowed_mentions": {"parse": []}}
    return "application/json", json.dumps(payload).encode()


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    """urllib would follow with a GET, and the message would be lost without a word."""

    def redirect_request(self, *_: object, **__: object) -> None:
        return None


def post(url: str, event: Event, retry: bool = True) -> None:
    """It is repeated only where it is known not to have arrived, so that nobody is told twice."""
    parts, (kind, body) = urlsplit(url), _body(url, event)
    login, _, host = parts.netloc.rpartition("@")
    headers = {"Content-Type": kind, "User-Agent": "gpuherd"}
    if login:
        headers["Authorization"] = f"Basic {base64.b64encode(unquote(login).encode()).decode()}"
    for pause in (*(_PAUSES if retry else ()), None):
        try:
            request = urllib.request.Request(parts._replace(netloc=host).geturl(), body, headers)
            urllib.request.build_opener(_NoRedirects).open(request, timeout=_TIMEOUT_SECONDS).close()
            return
        except urllib.error.HTTPError as error:
            problem, undelivered = f"it answered {error.code}", error.code in (429, 503)
        except urllib.error.URLError as error:  # The request was never sent whole.
            problem, undelivered = f"it could not be reached ({type(error.reason).__name__})", True
        except (OSError, ValueError, http.client.HTTPException) as error:
            problem, undelivered = f"it gave no answer ({type(error).__name__})", False
        if pause is None or not undelivered:
            raise HerdError(f"The notify hook failed: {problem}.", "Check the address in the notify key.", "notify")
        time.sleep(pause)
