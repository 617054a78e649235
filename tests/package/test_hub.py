"""Model ids, against a hub on loopback."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlparse

import gguf_models
import hf_models
import pytest
import tiny_models
from support import run_python
from test_gguf import write

COMMIT = "a" * 40


class Hub(BaseHTTPRequestHandler):
    """One private repository, `acme/tiny`, whose files are on the branch `next` alone. The
    same files are on the main branch of `acme/latest`."""

    def answer(self):
        path, files = unquote(urlparse(self.path).path), self.server.files
        path = path.replace(f"/{COMMIT}", "/next")
        if "/acme/latest/" in path:
            path = path.replace("/latest/", "/tiny/").replace("/main", "/next")
        if self.headers["Authorization"] != "Bearer secret" or "/acme/tiny/" not in path:
            return 404, b"", {"X-Error-Code": "RepoNotFound"}
        if path == "/api/models/acme/tiny/revision/next":
            siblings = [{"rfilename": name} for name in files]
            return 200, json.dumps({"id": "acme/tiny", "sha": COMMIT, "siblings": siblings}), {}
        if path == "/api/models/acme/tiny/tree/next":
            return 200, json.dumps([self.entry(name) for name in files]), {}
        name = path.removeprefix("/acme/tiny/resolve/next/")
        if name not in files:
            return 404, b"", {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": COMMIT}
        return 200, files[name], {"X-Repo-Commit": COMMIT, "ETag": self.entry(name)["oid"]}

    def entry(self, name):
        data = self.server.files[name]
        oid = hashlib.sha1(data).hexdigest()
        return {"type": "file", "path": name, "size": len(data), "oid": oid}

    def do_GET(self):
        status, body, headers = self.answer()
        body = body.encode() if isinstance(body, str) else body
        self.send_response(status)
        for header in (headers | {"Content-Length": len(body)}).items():
            self.send_header(*header)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET


@pytest.fixture
def endpoint(tmp_path):
    folder = tmp_path / "repository"
    tiny_models.save(folder / "bf16", "olmoe")
    (folder / "bf16/consolidated.safetensors").write_text("the same weights in another form")
    gguf_models.Model(gguf_models.ARCHITECTURES["qwen3moe"]).save(folder, split_max_tensors=3)
    write(folder / "bf16/whole.gguf", "qwen3moe")
    model = hf_models.Model(hf_models.QWEN3)
    model.save(model.save(folder / "both", shards=2))
    for shard in model.save(folder / "stale", shards=3).glob("*.safetensors"):
        shard.unlink()
    model.save(folder / "stale", shards=2, index=False)
    (model.save(folder / "adapted") / "adapter_config.json").write_text("{}")
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        paths = [path for path in folder.rglob("*") if path.is_file()]
        server.files = {str(path.relative_to(folder)): path.read_bytes() for path in paths}
        threading.Thread(target=server.serve_forever).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_model_ids(endpoint, tmp_path):
    code = """
        import moekit, pytest, torch
        hub = {"revision": "next", "token": "secret", "cache_dir": "cache"}
        print(moekit.open("acme/tiny", subfolder="bf16", **hub).family)
        print(moekit.open("acme/tiny", filename="model-00002-of-00002.gguf", **hub).family)
        print(moekit.open("acme/tiny/model-00001-of-00002.gguf", **hub).family)
        print(moekit.open("acme/tiny", subfolder="bf16", local_files_only=True, **hub).family)
        with pytest.raises(FileNotFoundError, match="acme/other is not a path here"):
            moekit.open("acme/other", **hub)
        with pytest.raises(FileNotFoundError, match="filename="):
            moekit.open("acme/tiny", **hub)

        hub["cache_dir"] = "second"
        model = moekit.transformers.from_pretrained("acme/tiny", subfolder="bf16", **hub)
        print("second" in model.moekit.path.parts)
        print(model.generate(torch.tensor([[5]]), min_new_tokens=2, max_new_tokens=2).numel())
        print(moekit.transformers.from_pretrained("acme/tiny/bf16/whole.gguf", **hub).moekit.family)
    """
    variables = {"HF_ENDPOINT": endpoint, "HF_HOME": tmp_path / "home", "HF_HUB_OFFLINE": None}
    printed = run_python(code, cwd=tmp_path, NO_PROXY="127.0.0.1", **variables)
    assert printed.split() == ["olmoe", "qwen3moe", "qwen3moe", "olmoe", "True", "3", "qwen3moe"]
    assert list(tmp_path.glob("cache/**/bf16/model-*.safetensors"))
    assert not list(tmp_path.glob("cache/**/consolidated.safetensors"))


def test_a_download_reads_what_the_whole_folder_would(endpoint, tmp_path):
    code = """
        import moekit, pytest
        hub = {"revision": "next", "token": "secret", "cache_dir": "cache"}
        with pytest.warns(UserWarning, match="reading model.safetensors"):
            print(moekit.open("acme/tiny", subfolder="both", **hub).describe(1).hidden)
        with pytest.warns(UserWarning, match="no shard that"):
            print(moekit.open("acme/tiny", subfolder="stale", **hub).describe(1).hidden)
        with pytest.raises(moekit.UnsupportedError, match="adapter"):
            moekit.open("acme/tiny", subfolder="adapted", **hub).layer(1)
    """
    variables = {"HF_ENDPOINT": endpoint, "HF_HOME": tmp_path / "home", "HF_HUB_OFFLINE": None}
    assert run_python(code, cwd=tmp_path, NO_PROXY="127.0.0.1", **variables).split() == ["64", "64"]
    assert not list(tmp_path.glob("cache/**/both/model-*.safetensors"))
