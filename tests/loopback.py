"""A loopback HTTP server that mocks the host of the public data."""

import csv
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace


@contextmanager
def serve_files(monkeypatch):
    """Yield a server at `url` that serves `files` and records `requests`."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    files, requests = {}, []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            requests.append(self.path)
            self.send_response(200 if self.path in files else 404)
            self.end_headers()
            self.wfile.write(files.get(self.path, b""))

    with HTTPServer(("127.0.0.1", 0), Handler) as http_server:
        threading.Thread(target=http_server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield SimpleNamespace(url=f"http://127.0.0.1:{http_server.server_port}", files=files, requests=requests)
        finally:
            http_server.shutdown()


def read_pinned_files(shared, directory_name):
    """Return the contents of a public data set's files, by their URL path."""
    rows = csv.DictReader((shared / "SOURCES.tsv").read_text().splitlines(), delimiter="\t")
    return {
        "/{github_repository}/{commit}/{path}".format(**row): (shared / row["file"]).read_bytes()
        for row in rows
        if row["file"].startswith(directory_name)
    }
