"""Hub names, against a mock hub on loopback and against huggingface_hub's use of the same cache."""

import fcntl
import json
import shutil
import ssl
import subprocess
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import huggingface_hub
import pytest

from dev.test.python.inference_support import llmx, make_folder, refusal
from dev.test.python.mock_hub import REPOSITORY, MockHub, Server

FLAGS = ["--prompt", "The", "--max-tokens", 8, "--ids"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return make_folder(tmp_path_factory.mktemp("model"), "llama")


@pytest.fixture(scope="module")
def expected(folder):
    return llmx("generate", "--model", folder, *FLAGS).stdout


@pytest.fixture
def hub(folder):
    hub = MockHub(folder)
    yield hub
    hub.close()


@pytest.fixture
def run(hub, tmp_path):
    def run(name=REPOSITORY, fails=False, **variables):
        env = {"HOME": tmp_path, "HF_ENDPOINT": hub.front.url + "/", **variables}
        done = llmx("generate", "--model", name, *FLAGS, env=env, fails=fails, cwd=tmp_path)
        return done.stderr if fails else done.stdout

    return run


@pytest.fixture
def cache(tmp_path):
    return tmp_path / ".cache/huggingface/hub"


def test_downloads_once_into_a_cache_that_huggingface_hub_reads(hub, run, cache, expected):
    assert run() == expected
    downloads = hub.downloads()
    assert sorted(downloads) == sorted(hub.files)
    assert run() == expected
    for name, body in hub.files.items():
        for offline in (True, False):
            options = {"cache_dir": cache, "endpoint": hub.front.url, "local_files_only": offline, "token": False}
            assert Path(huggingface_hub.hf_hub_download(REPOSITORY, name, **options)).read_bytes() == body
    assert hub.downloads() == downloads
    report = huggingface_hub.scan_cache_dir(cache)
    assert [(repo.repo_id, list(repo.refs)) for repo in report.repos] == [(REPOSITORY, ["main"])]
    assert not report.warnings


def test_uses_what_huggingface_hub_downloaded(hub, run, cache, expected):
    for name in hub.files:
        huggingface_hub.hf_hub_download(REPOSITORY, name, cache_dir=cache, endpoint=hub.front.url, token=False)
    hub.front.requests.clear()
    assert run(HF_HUB_OFFLINE="1") == expected
    assert not hub.front.requests
    assert run() == expected
    assert not hub.downloads()


@pytest.mark.parametrize(
    ("variable", "place"),
    [("HF_HOME", "there/hub"), ("HF_HUB_CACHE", "there"), ("XDG_CACHE_HOME", "there/huggingface/hub")],
)
def test_cache_variables(run, tmp_path, variable, place):
    run(**{variable: "~/there"})
    assert (tmp_path / place / "models--some-owner--tiny.model/refs/main").exists()


def test_shards(hub, run, tmp_path, expected):
    sharded = make_folder(tmp_path / "sharded", "llama", max_shard_size="50KB")
    hub.publish({path.name: path.read_bytes() for path in sharded.iterdir()})
    assert run() == expected


def test_token_goes_to_the_hub_alone(hub, run, cache, expected):
    hub.token = "made-up-token"
    assert "HF_TOKEN" in run(fails=True)
    assert run("old/name", HF_TOKEN=hub.token) == expected  # a renamed repository
    (cache.parent / "token").write_text(hub.token + "\n")
    assert run() == expected
    assert [headers["Authorization"] for _, _, headers in hub.storage.requests] == [None, None]


def test_interrupted_download_leaves_no_bad_file_and_resumes(hub, run, cache, expected):
    size = len(hub.files["model.safetensors"])
    hub.alter = lambda body: body[:5000] if len(body) == size else b""
    assert f"stopped at byte 5000 of {size}" in run(fails=True)
    assert not list(cache.glob("*/snapshots/*/model.safetensors"))
    assert all(
        blob.read_bytes() in hub.files.values() for blob in cache.glob("*/blobs/*") if blob.suffix != ".incomplete"
    )
    assert "HF_HUB_OFFLINE" in run(fails=True, HF_HUB_OFFLINE="1")

    hub.storage.requests.clear()
    hub.alter = lambda body: body[:40000]
    assert run() == expected
    assert hub.storage.requests[0][2]["Range"] == "bytes=5000-"
    assert next(cache.glob("*/snapshots/*/model.safetensors")).read_bytes() == hub.files["model.safetensors"]
    assert not list(cache.glob("*/blobs/*.incomplete"))


def test_server_that_ignores_ranges(hub, run, cache):
    hub.honour_ranges = False
    hub.alter = lambda body: body[:5000] if len(hub.storage.requests) == 1 else body
    run()
    assert next(cache.glob("*/snapshots/*/model.safetensors")).read_bytes() == hub.files["model.safetensors"]


def test_bad_answers_are_refused(hub, run, cache):
    hub.alter = lambda body: body + b"more"
    assert "more than" in run(fails=True)
    assert not list(cache.glob("*/blobs/*.incomplete"))
    for hub.headers in ({"X-Linked-Etag": "../../escape"}, {"X-Repo-Commit": "../escape"}):
        assert "does not answer as" in run(fails=True)


def test_processes_share_one_download(hub, run, expected):
    with ThreadPoolExecutor() as pool:
        assert list(pool.map(lambda _: run(), range(3))) == [expected] * 3
    assert len(hub.storage.requests) == 1


def test_the_link_is_made_under_the_lock(hub, run, cache, expected):
    run()
    link = next(cache.glob("*/snapshots/*/model.safetensors"))
    blob = link.resolve()
    link.unlink()
    with ThreadPoolExecutor() as pool, next(cache.glob(f".locks/*/{blob.name}.lock")).open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        waiting = pool.submit(run)
        wait([waiting], timeout=1)
        assert not waiting.done() and not link.is_symlink()
        link.symlink_to(blob)
    assert waiting.result() == expected
    assert link.readlink() == blob


def test_updates_revisions_and_outages(hub, run, expected):
    hub.status = 503
    assert "cannot be reached" in run(fails=True)
    hub.status = None
    assert run() == expected
    first = hub.commit
    config = {**json.loads(hub.files["config.json"]), "hidden_act": "relu"}
    hub.publish({**hub.files, "config.json": json.dumps(config).encode(), "model.safetensors": b"new"})
    assert "hidden_act" in run(fails=True)
    assert hub.downloads().count("model.safetensors") == 1  # refused before the weights were fetched
    assert run(f"{REPOSITORY}@{first}") == expected
    hub.status = 503
    assert run() == expected  # the last whole snapshot


def test_proxy(hub, run, expected):
    proxy = Server(lambda request: (502, {}, b""))
    assert "502" in run(fails=True, HTTP_PROXY=proxy.url)
    assert proxy.requests[0][1].startswith(hub.front.url)
    assert run(HTTP_PROXY=proxy.url, NO_PROXY="127.0.0.1") == expected
    proxy.close()


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs the openssl command")
def test_certificates(folder, run, tmp_path, expected):
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    command = "openssl req -x509 -newkey ed25519 -nodes -subj /CN=mock -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*command.split(), "-keyout", key, "-out", certificate], check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)
    hub = MockHub(folder, tls)
    assert "certificate" in run(fails=True, HF_ENDPOINT=hub.front.url)
    hub.headers = {"Location": hub.storage.url.replace("https", "http")}
    assert "away from https" in run(fails=True, HF_ENDPOINT=hub.front.url, SSL_CERT_FILE=certificate)
    hub.headers = {}
    assert run(HF_ENDPOINT=hub.front.url, REQUESTS_CA_BUNDLE=certificate) == expected
    hub.close()


def test_mistyped_paths_never_reach_the_hub(hub, run, tmp_path):
    (tmp_path / "runs").mkdir()
    for name in ("rnu", "runs/frist", "./a/b", "/a/b", "a/b/c", "log124M/model.bin"):
        assert f"there is no file or folder {name}" in run(name, fails=True)
    assert not hub.front.requests
    assert "not a file or folder here, and the hub has no such model" in run("rnus/first", fails=True)
    assert "--model" in refusal("generate")
