"""The HTTP endpoint: metrics, and the two probes."""

import socket
import threading
from collections.abc import Callable
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, generate_latest

from dra_driver.model.errors import DriverError

Probe = Callable[[], str]
"""Returns what is wrong, or nothing."""


def serve(endpoint: str, metrics_path: str, registry: CollectorRegistry, live: Probe, ready: Probe) -> None:
    host, _, port = endpoint.rpartition(":")
    probes = {"/healthz": live, "/readyz": ready}

    class Handler(BaseHTTPRequestHandler):
        timeout = 10

        def do_GET(self) -> None:
            path = self.path.partition("?")[0]
            if path == metrics_path:
                self._reply(200, generate_latest(registry), CONTENT_TYPE_LATEST)
            elif path in probes:
                problem = probes[path]()
                self._reply(503 if problem else 200, f"{problem or 'ok'}\n".encode())
            else:
                self._reply(404, b"not found\n")

        def log_message(self, format: str, *args: object) -> None:
            pass

        def _reply(self, status: int, body: bytes, content_type: str = "text/plain; charset=utf-8") -> None:
            self.send_response(status)
            self.send_header("Content-Type", content_type)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

    class Server(ThreadingHTTPServer):
        address_family = (
            socket.AF_INET6 if ":" in host or (not host and socket.has_dualstack_ipv6()) else socket.AF_INET
        )

        def server_bind(self) -> None:
            """Without the base class's reverse lookup of the host name, which can take seconds."""
            self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            self.socket.bind(self.server_address)

        def handle_error(self, request: object, client_address: object) -> None:
            pass

    try:
        server = Server((host.strip("[]"), int(port)), Handler)
    except (OSError, ValueError, OverflowError) as error:
        raise DriverError(
            f"cannot listen on {endpoint!r}: {error}. --http-endpoint takes [HOST]:PORT."
        ) from None
    threading.Thread(target=server.serve_forever, args=(3600,), name="http", daemon=True).start()
