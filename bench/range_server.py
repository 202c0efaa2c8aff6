"""A web server on loopback that serves a folder by ranges, for the benchmark and the tests.

It also answers as the Hub does for the repository `o/n`, which holds the same files.
"""

import json
import re
import sys
import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any, Self
from urllib.parse import unquote, urlsplit

COMMIT = "c0ffee" * 6 + "0123"


@dataclass
class Answer:
    """What is about to be sent. A fault changes it."""

    status: int
    headers: dict[str, object] = field(default_factory=dict)
    body: bytes = b""
    file: Path | None = None
    span: range = range(0)
    # The bytes that are sent before the connection falls silent for `stall` seconds, and closes.
    cut: int | None = None
    stall: float = 0


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: "RangeServer"

    def do_GET(self) -> None:
        time.sleep(self.server.latency)
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        answer = self.answer()
        with self.server.lock:
            answer = self.server.fault(self, answer) or answer
            self.server.requests.append(self.path)
            self.server.sent += len(answer.body) + len(answer.span)
        self.send_response(answer.status)
        length = len(answer.body) + len(answer.span)
        for name, value in ({"Content-Length": length} | answer.headers).items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "HEAD":
            return
        self.wfile.write(answer.body[: answer.cut])
        if answer.file and (span := answer.span[: answer.cut]):
            with answer.file.open("rb") as file:
                self.connection.sendfile(file, span.start, len(span))
        if answer.cut is not None:
            time.sleep(answer.stall)
            self.close_connection = True

    do_HEAD = do_PUT = do_POST = do_DELETE = do_GET

    def answer(self) -> Answer:
        path, root = unquote(urlsplit(self.path).path), self.server.root
        if path.startswith("/api/models/o/n/revision/"):
            files = [{"rfilename": f.name, "size": f.stat().st_size} for f in root.iterdir()]
            return Answer(200, body=json.dumps({"sha": COMMIT, "siblings": files}).encode())
        file = root / path.removeprefix(f"/o/n/resolve/{COMMIT}").lstrip("/")
        if ".." in file.parts or not file.is_file():
            return Answer(404)
        size = file.stat().st_size
        headers: dict[str, object] = {"ETag": f'"{file.stat().st_ino}-{file.stat().st_mtime_ns}"'}
        asked = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))
        if not asked or not self.server.ranges:
            return Answer(200, headers, file=file, span=range(size))
        span = range(size)[int(asked[1]) : int(asked[2] or size) + 1]
        if not span:
            return Answer(416, {"Content-Range": f"bytes */{size}"})
        headers["Content-Range"] = f"bytes {span[0]}-{span[-1]}/{size}"
        return Answer(206, headers, file=file, span=span)

    def log_message(self, format: str, *args: Any) -> None:
        pass


class RangeServer(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, root: Path, latency: float = 0) -> None:
        super().__init__(("127.0.0.1", 0), Handler)
        self.root, self.latency, self.ranges = root, latency, True
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.fault: Callable[[Handler, Answer], Answer | None] = lambda request, answer: None
        self.requests: list[str] = []
        self.sent, self.lock = 0, threading.Lock()

    def hub_environment(self, home: Path) -> Mapping[str, str]:
        return {"HF_ENDPOINT": self.url, "HF_HOME": str(home), "HF_HUB_CACHE": str(home / "hub")}

    def handle_error(self, request: Any, client_address: Any) -> None:
        if not isinstance(sys.exception(), ConnectionError):
            super().handle_error(request, client_address)

    def __enter__(self) -> Self:
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self.shutdown()
        self.server_close()
