"""Serves ClickHouse's engine (chdb) over as much of its HTTP interface as clickhouse-go needs.

Usage: clickhouse.py PORT
"""
import json
import re
import struct
import sys
import tempfile
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit

from chdb.state.sqlitelike import connect

NOT_SETTINGS = {"query", "database", "default_format", "client_protocol_version", "query_id"}
NUMBERS = {"UInt8": "B", "UInt32": "I", "UInt64": "Q", "Int64": "q"}


def varint(n):
    return bytes([n]) if n < 0x80 else bytes([n & 0x7F | 0x80]) + varint(n >> 7)


def string(text):
    return varint(len(text.encode())) + text.encode()


def column(kind, values):
    if kind == "String":
        return b"".join(map(string, values))
    if kind == "Array(String)":
        ends = [sum(map(len, values[: i + 1])) for i in range(len(values))]
        return column("UInt64", ends) + column("String", sum(values, []))
    return struct.pack(f"<{len(values)}{NUMBERS[kind]}", *map(int, values))


def native(result):
    """chdb's own Native output lacks the block's header, and a byte after each type."""
    block = b"\x01\x00\x02\xff\xff\xff\xff\x00" + varint(len(result["meta"])) + varint(len(result["data"]))
    for i, meta in enumerate(result["meta"]):
        block += string(meta["name"]) + string(meta["type"]) + b"\x00" + column(meta["type"], [row[i] for row in result["data"]])
    return block


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    opening = threading.Lock()

    def setup(self):
        super().setup()
        with self.opening:
            self.session = connect("data")

    def finish(self):
        super().finish()
        with self.opening:
            self.session.close()

    def log_message(self, *_):
        pass

    def body(self):
        if "Content-Length" in self.headers:
            return self.rfile.read(int(self.headers["Content-Length"]))
        chunks = []
        while size := int(self.rfile.readline(), 16):
            chunks.append(self.rfile.read(size))
            self.rfile.readline()
        self.rfile.readline()
        return b"".join(chunks)

    def run(self, params, body):
        if "query" not in params:
            result = self.session.query(body.decode(), "JSONCompact").bytes()
            return native(json.loads(result)) if result else b""
        with tempfile.NamedTemporaryFile(dir=".") as rows:
            rows.write(body)
            rows.flush()
            self.session.query(params["query"].replace(" FORMAT Native", f" FROM INFILE '{rows.name}' FORMAT Native"))
        return b""

    def do_POST(self):
        params = dict(parse_qsl(urlsplit(self.path).query))
        settings = {name: value for name, value in params.items() if name not in NOT_SETTINGS}
        body = self.body()
        try:
            if settings:
                self.session.query("SET " + ", ".join(f"{name} = '{value}'" for name, value in settings.items()))
            answer = self.run(params, body)
            self.send_response(200)
        except Exception as error:
            answer = str(error).encode()
            self.send_response(500)
            if code := re.search(r"Code: (\d+)", str(error)):
                self.send_header("X-ClickHouse-Exception-Code", code[1])
        if settings:
            self.session.query("SET " + ", ".join(f"{name} = DEFAULT" for name in settings))
        self.send_header("Content-Length", str(len(answer)))
        self.end_headers()
        self.wfile.write(answer)


engine = connect("data")  # which keeps it running between the clients' sessions
ThreadingHTTPServer.request_queue_size = 128
ThreadingHTTPServer(("127.0.0.1", int(sys.argv[1])), Handler).serve_forever()
