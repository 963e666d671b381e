"""What the hub says reaches the user. The hub is a server of the test's own."""

import http.server
import os
import subprocess
import sys
import threading

import pytest

REPLIES = {
    "gated": (401, {"X-Error-Code": "GatedRepo", "X-Error-Message": "Access is restricted. Please log in."}),
    "missing": (401, {"X-Error-Message": "Invalid username or password."}),
    "forbidden": (403, {"X-Error-Message": "Enable access to gated models in your token."}),
    "down": (501, {"X-Error-Message": "Back at noon."}),
}

# The client reads its settings when it is imported, so it runs in a process of its own.
CLIENT = """
import sys
from spmul._io.hub import find_checkpoint
for name in sys.argv[1:]:
    try:
        find_checkpoint(f"org/{name}")
    except Exception as error:
        print(type(error).__name__, error)
"""


class Hub(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        status, headers = next((reply for name, reply in REPLIES.items() if name in self.path), (404, {}))
        self.send_response(status)
        for header in {**headers, "Content-Length": "0"}.items():
            self.send_header(*header)
        self.end_headers()


@pytest.fixture
def hub():
    with http.server.HTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_a_refusal_keeps_its_reason(hub, tmp_path):
    kept = {key: value for key, value in os.environ.items() if not key.startswith("HF_") and "proxy" not in key.lower()}
    environment = kept | {"HF_ENDPOINT": hub, "HF_HOME": str(tmp_path), "HF_HUB_DISABLE_TELEMETRY": "1"}
    said = subprocess.check_output([sys.executable, "-c", CLIENT, *REPLIES], env=environment, text=True)
    gated, missing, forbidden, down = said.splitlines()
    assert gated.startswith("ArgumentError org/gated") and "Please log in." in gated
    assert missing.startswith("ArgumentError org/missing") and "not found" in missing
    assert forbidden.startswith("ArgumentError org/forbidden") and "in your token" in forbidden
    assert down.startswith("OfflineError org/down") and "Back at noon." in down
