"""Serves ranges of the working folder's files on loopback. It prints its port, and logs each reply's size.

Under /down/ every request gets a 503, and under /failing/ all but those for a file's start.
"""

import http.server
import re
from pathlib import Path


class Ranges(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        if not (file := Path(Path(self.path.partition("?")[0]).name)).is_file():
            return self.send_error(404)
        content, asked = file.read_bytes(), re.findall(r"\d+", self.headers.get("Range", ""))
        first, last = map(int, asked or (0, len(content)))
        if self.path.startswith("/down/") or (self.path.startswith("/failing/") and first):
            return self.send_error(503)
        part = content[first : last + 1]
        self.send_response(206 if asked else 200)
        self.send_header("Content-Length", len(part))
        self.send_header("Content-Range", f"bytes {first}-{first + len(part) - 1}/{len(content)}")
        self.end_headers()
        if self.command == "GET":
            with Path("sent.log").open("a") as log:
                print(len(part), file=log)
            self.wfile.write(part)

    do_HEAD = do_GET


if __name__ == "__main__":
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Ranges)
    print(server.server_port, flush=True)
    server.serve_forever()
