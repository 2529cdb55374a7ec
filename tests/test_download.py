"""`scripts/download_data.sh`, against a local server that is laid out as MLCommons's is."""

import hashlib
import os
import random
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from support.runs import ROOT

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


@pytest.fixture
def server():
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


def download(server, *words, **variables):
    environment = {"PATH": os.environ["PATH"], "MLC_STORAGE": server.url, **variables}
    command = [ROOT / "scripts/download_data.sh", *words, "my data"]
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)


def downloaded():
    return sorted(path.name for path in Path("my data").rglob("*") if path.is_file() and path.suffix != ".md5")


def test_the_needed_files_and_then_the_rest_are_downloaded_once_and_verified(server):
    assert download(server, "--needed", "8b").returncode == 0
    assert downloaded() == [*DATA[1:], "tokenizer.json"]
    assert download(server, "8b").returncode == 0
    assert sorted(name for name, _ in server.sent if "llama" not in name) == downloaded()
    assert downloaded() == [*DATA, "consolidated.00.pth", "tokenizer.json"]
    assert "other benchmark" in download(server, "405b").stderr
    Path("my data", DATA[1]).write_bytes(bytes(50_000))
    result = download(server, "8b")
    assert (result.returncode, f"{DATA[1]}: FAILED" in result.stdout) == (3, True)


def test_a_broken_download_goes_on_where_it_stopped(server):
    server.cut = 20_000
    result = download(server, "8b")
    assert (result.returncode, f"{DATA[1]} broke off" in result.stderr) == (1, True)
    server.cut = None
    assert download(server, "8b").returncode == 0
    assert [start for name, start in server.sent if name == DATA[1]] == [0, 20_000]


def test_too_little_space_and_an_absent_file_are_named_before_any_download(server):
    server.claimed["/tokenizer/tokenizer.json"] = 389 * 10**15
    result = download(server, "8b")
    assert (result.returncode, "my data needs 390PB more" in result.stderr, downloaded()) == (2, True, []), (
        result.stderr
    )
    del server.files["/tokenizer/tokenizer.json"]
    result = download(server, "8b")
    assert (result.returncode, "cannot find" in result.stderr, downloaded()) == (1, True, [])


def test_mlcommons_own_downloader_can_take_its_place(server):
    digest = hashlib.md5(b"tokens\n").hexdigest()
    Path("theirs").write_text(f'cd "$2"; echo tokens >a.bin; echo "{digest}  ./a.bin" >"$(basename "$3" .uri).md5"')
    assert download(server, "8b", MLC_DOWNLOADER="theirs").returncode == 0
    assert (downloaded(), server.sent) == (["a.bin"] * 2, [])
