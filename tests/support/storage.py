"""A local server that is laid out as MLCommons's storage is."""

import hashlib
import random
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

DATA = [f"c4-{name}_text_document.bin" for name in ("train.en_0", "train.en_6", "validation-91205-samples.en")]
FOLDERS = {"preprocessed-c4-dataset": DATA, "tokenizer": ["tokenizer.json", "original/consolidated.00.pth"]}


class Storage(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.do_GET()

    def do_GET(self):
        content, start = self.server.files.get(self.path), int(self.headers.get("Range", "bytes=0-")[6:-1])
        if content is None or (start and self.server.cut):
            return self.send_error(404)
        size = self.server.claimed.get(self.path, len(content))
        self.send_response(206 if start else 200)
        self.send_header("Content-Length", str(size - start))
        if start:
            self.send_header("Content-Range", f"bytes {start}-{size - 1}/{size}")
        self.end_headers()
        if self.command == "GET":
            self.server.sent.append((self.path.rpartition("/")[2], start))
            self.wfile.write(content[start : self.server.cut if self.path.endswith(DATA[1]) else None])
        return None

    def log_message(self, *_):
        pass


@contextmanager
def storage():
    with ThreadingHTTPServer(("127.0.0.1", 0), Storage) as server:
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.files, server.claimed, server.sent, server.cut = {}, {}, [], None
        for kind, names in FOLDERS.items():
            contents = {name: random.Random(name).randbytes(50_000) for name in names}
            server.files |= {f"/{kind}/{name}": content for name, content in contents.items()}
            sums = "".join(f"{hashlib.md5(content).hexdigest()}  {name}\n" for name, content in contents.items())
            server.files[f"/metadata/llama-3-1-8b-{kind}.md5"] = sums.encode()
            server.files[f"/metadata/llama-3-1-8b-{kind}.uri"] = f"{server.url}/{kind}\n".encode()
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()
