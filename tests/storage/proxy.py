"""An HTTP proxy on loopback that fails on demand, in front of one of the tests' servers."""

import contextlib
import http.client
import socket
import struct
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple
from urllib.parse import unquote


class Request(NamedTuple):
    method: str
    target: str  # the path and the query, unquoted
    size: int
    headers: dict

    @property
    def changes(self):
        return self.method not in ("GET", "HEAD")


class Proxy(ThreadingHTTPServer):
    """``fault(request)`` may block, and returns None or one of these.

    - a status, such as 503: given in place of the server's reply, and the server sees nothing
    - a status and a body: the same
    - "reset": the connection is reset, and the server sees nothing
    - "lost": the server carries the request out, and then the connection is reset
    - "short": the connection closes halfway through the reply's body
    - "shortened": half of the body, with a Content-Length to match
    - "empty": the server sees nothing, and the reply is a 200 with no body
    """

    daemon_threads = True
    request_queue_size = 128

    def __init__(self, upstream):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.upstream, self.port = upstream, self.server_address[1]
        self.fault = lambda request: None
        self.requests, self.faults = [], []

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *exception):
        self.shutdown()
        self.server_close()

    def fail_once(self, fault, when=lambda request: True):
        """Fail each different request that matches, the first time that it comes."""
        seen = set()

        def decide(request):
            key = (request.method, request.target, request.headers.get("range"))
            if key in seen or not when(request):
                return None
            seen.add(key)
            return fault

        self.fault = decide

    def handle_error(self, request, client_address):
        """Clients hang up on failed requests."""


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def relay(self):
        length = int(self.headers.get("Content-Length", 0))
        body = self.rfile.read(length)
        if len(body) < length:
            return self.reset()
        headers = {name.lower(): value for name, value in self.headers.items()}
        headers.pop("expect", None)
        request = Request(self.command, unquote(self.path), len(body), headers)
        self.server.requests.append(request)
        fault = self.server.fault(request)
        if fault:
            self.server.faults.append(fault)
        if fault == "reset":
            return self.reset()
        if isinstance(fault, tuple):
            return self.reply(fault[0], {"content-length": str(len(fault[1]))}, fault[1])
        if fault == "empty" or isinstance(fault, int):
            return self.reply(200 if fault == "empty" else fault, {"content-length": "0"}, b"")

        upstream = http.client.HTTPConnection("127.0.0.1", self.server.upstream)
        with contextlib.closing(upstream):
            upstream.request(self.command, self.path, body or None, headers)
            reply = upstream.getresponse()
            data = reply.read()
        if fault == "lost":
            return self.reset()
        headers = {name.lower(): value for name, value in reply.getheaders()}
        if self.command != "HEAD":
            headers["content-length"] = str(len(data) // 2 if fault == "shortened" else len(data))
        self.close_connection = fault == "short"
        return self.reply(reply.status, headers, data[: len(data) // 2] if fault else data)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = relay

    def reply(self, status, headers, body):
        self.send_response_only(status)
        for name, value in headers.items():
            if name not in ("connection", "transfer-encoding", "keep-alive"):
                self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def reset(self):
        self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self.close_connection = True
        self.rfile.close()
        self.connection.close()
