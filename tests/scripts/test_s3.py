"""Real processes on a local S3 server, each with a cache and a working directory of its own."""

import itertools
import os
import signal
import subprocess
import sys
import threading
import uuid

import pandas as pd
import pytest
from support import assert_same, curves, make

from trainalgo.algos import RunDirectoryError, load_run
from trainalgo.algos.engine.storage import locations

pytestmark = [pytest.mark.slow, pytest.mark.optimised]

FLAGS = (
    "--model-args hidden=[16] norm=batch dropout=0.2 --schedule cosine --epochs 8 --patience 8 "
    "--log-every-steps 5 --checkpoints.every-steps 13"
)


class Server:
    """moto, behind a `hook(method, path)` that may answer a request with an HTTP status."""

    def __init__(self):
        from moto.server import create_backend_app
        from werkzeug.serving import make_server

        self._app, self.hook = create_backend_app("s3"), lambda method, path: None
        self.http = make_server("127.0.0.1", 0, self._answer, threaded=True)

    def _answer(self, environ, start_response):
        if status := self.hook(environ["REQUEST_METHOD"], environ["PATH_INFO"]):
            start_response(status, [("Content-Length", "0")])
            return []
        return self._app(environ, start_response)


@pytest.fixture
def server(monkeypatch, tmp_path):
    pytest.importorskip("moto")
    s3fs = pytest.importorskip("s3fs")
    server = Server()
    for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_"))]:
        monkeypatch.delenv(name)
    for name, value in {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{server.http.server_port}",
        "AWS_ACCESS_KEY_ID": "dummy-id",
        "AWS_SECRET_ACCESS_KEY": "dummy-secret",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "no_proxy": "127.0.0.1",
        "XDG_CACHE_HOME": str(tmp_path / "cache"),
    }.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(locations, "_mirrors", {})
    threading.Thread(target=server.http.serve_forever, daemon=True).start()
    s3fs.S3FileSystem.clear_instance_cache()
    server.files, server.bucket = s3fs.S3FileSystem(use_listings_cache=False), uuid.uuid4().hex
    server.files.mkdir(server.bucket)
    yield server
    s3fs.S3FileSystem.clear_instance_cache()
    server.http.shutdown()


def start(machine, logdir):
    machine.mkdir()
    return subprocess.Popen(
        [
            sys.executable,
            "-m",
            "trainalgo.scripts.train_supervised",
            *FLAGS.split(),
            "--logdir",
            logdir,
        ],
        cwd=machine,
        env=os.environ | {"XDG_CACHE_HOME": str(machine / "cache")},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def finish(process, status=0):
    output = process.communicate(timeout=600)[0]
    assert process.returncode == status and "Traceback" not in output, output
    return output


def test_a_killed_run_resumes_bit_for_bit_on_other_machines(server, tmp_path):
    url, whole, copy = f"s3://{server.bucket}/runs/a", tmp_path / "whole", tmp_path / "copy"
    finish(start(tmp_path / "undisturbed", str(whole)))

    def kill_at(machine, verb, ending, count):
        def hook(method, path):
            if method == verb and path.endswith(ending) and next(seen) == count:
                process.kill()
                return "503 Service Unavailable"

        seen, server.hook = itertools.count(1), hook
        process = start(tmp_path / machine, url)
        return finish(process, -signal.SIGKILL)

    kill_at("in-an-upload", "PUT", "/state.json", 3)
    half = server.files.ls(f"{url}/checkpoints/000003")
    assert [name.rpartition("/")[2] for name in half] == ["arrays.npz", "history.jsonl"]
    step = load_run(url).step
    assert f"Resuming {url} from step {step}." in kill_at("in-pruning", "DELETE", "/arrays.npz", 1)
    assert load_run(url).step > step
    output = finish(start(tmp_path / "last", url))
    assert f"Results are in {url}" in output and "damaged" not in output

    first, second = load_run(whole), load_run(url)
    assert_same((first.params, first.state), (second.params, second.state))
    pd.testing.assert_frame_equal(first.history, second.history, check_exact=True)
    server.files.get(f"{url}/", str(copy), recursive=True)
    expected, found = (
        {tag: points for tag, points in curves(folder).items() if tag.endswith(("loss", "acy"))}
        for folder in (whole, copy)
    )
    assert expected and found == expected
    assert (copy / "summary.json").read_text() == (whole / "summary.json").read_text()
    assert all((folder / "manifest.json").exists() for folder in copy.glob("checkpoints/*"))
    written = (p for f in (copy, tmp_path / "last") for p in f.rglob("*") if p.is_file())
    assert not any(b"dummy-" in path.read_bytes() for path in written)


def test_a_missing_bucket_and_bad_credentials_fail_before_training(server, monkeypatch):
    absent = make(logdir="s3://absent-bucket/run")
    with pytest.raises(RunDirectoryError, match=r"bucket does not exist.*Create the bucket"):
        absent.run()
    for refused in (("PUT",), ("GET", "HEAD", "PUT")):
        server.hook = lambda method, path, refused=refused: method in refused and "403 Forbidden"
        algo = make(logdir=f"s3://{server.bucket}/run")
        with pytest.raises(RunDirectoryError, match="Check the credentials"):
            algo.run()
        assert algo.step == absent.step == 0
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    server.files.clear_instance_cache()
    with pytest.raises(RunDirectoryError, match="Unable to locate credentials"):
        load_run(f"s3://{server.bucket}/other")
