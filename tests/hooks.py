"""A webhook on loopback."""

import http.server
import json
import threading

SECRET = "T0KEN-OF-THE-HOOK"


class Hook(http.server.ThreadingHTTPServer):
    """It keeps the `events` that it is sent. It answers with each of `statuses` first, and never while `hanging`."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            hook = self.server
            hook.events.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            if hook.hanging:
                hook.closed.wait()
                return
            self.send_response(hook.statuses.pop(0) if hook.statuses else 200)
            self.send_header("Location", "/elsewhere")
            self.end_headers()

        def log_message(self, *_):
            pass

    def __init__(self):
        super().__init__(("127.0.0.1", 0), self.Handler)
        self.events, self.statuses, self.hanging, self.closed = [], [], False, threading.Event()
        self.url = f"http://127.0.0.1:{self.server_port}/{SECRET}"
        threading.Thread(target=self.serve_forever, args=[0.05], daemon=True).start()

    def __exit__(self, *_):
        self.closed.set()
        self.shutdown()
        self.server_close()
