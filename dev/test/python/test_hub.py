"""Hub names, against a mock hub on loopback and against huggingface_hub's use of the same cache."""

import ctypes
import email.utils
import fcntl
import hashlib
import itertools
import json
import os
import shutil
import ssl
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import huggingface_hub
import peft
import pytest

from dev.test.python.inference_support import llmx, load_theirs, make_folder, refusal
from dev.test.python.mock_hub import REPOSITORY, MockHub, Server

FLAGS = ["--prompt", "The", "--max-tokens", 8, "--ids"]
DOWN_FOR_A_DAY = (503, {"Retry-After": 86400})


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
    def run(name=REPOSITORY, fails=False, flags=(), before=None, **variables):
        env = {"HOME": tmp_path, "HF_ENDPOINT": hub.front.url + "/", **variables}
        done = llmx("generate", "-m", name, *FLAGS, *flags, env=env, fails=fails, cwd=tmp_path, preexec_fn=before)
        run.notices = done.stderr
        return done.stderr if fails else done.stdout

    return run


@pytest.fixture
def cache(tmp_path):
    return tmp_path / ".cache/huggingface/hub"


def test_an_adapter_on_the_hub_opens_with_its_base_model(hub, run, folder, expected, tmp_path):
    config = peft.LoraConfig(init_lora_weights=False, target_modules="all-linear", lora_alpha=64)
    peft.get_peft_model(load_theirs(folder)[0], config).save_pretrained(tmp_path / "adapter")
    hub.publish({path.name: path.read_bytes() for path in (tmp_path / "adapter").iterdir()})
    assert run() == run(HF_HUB_OFFLINE="1") == run(tmp_path / "adapter") != expected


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
    hub.alter = lambda body: body[:5000]
    hub.trouble = lambda method, name: hub.storage.requests and DOWN_FOR_A_DAY
    assert f"stopped at byte 5000 of {size}" in run(fails=True)
    assert not list(cache.glob("*/snapshots/*/model.safetensors"))
    assert all(
        blob.read_bytes() in hub.files.values() for blob in cache.glob("*/blobs/*") if blob.suffix != ".incomplete"
    )
    assert "HF_HUB_OFFLINE" in run(fails=True, HF_HUB_OFFLINE="1")

    hub.trouble = lambda method, name: None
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
    hub.headers = {"X-Repo-Commit": "../escape"}
    assert "does not answer as" in run(fails=True)


def test_it_waits_as_long_as_a_busy_hub_asks(folder, tmp_path, expected):
    def attempt(number, method, name, status, headers, times):
        """Returns the seconds between the attempts, and how the command ended."""
        hub, asked = MockHub(folder), []

        def trouble(*request):
            if request != (method, name):
                return None
            asked.append(time.monotonic())
            return (status, headers()) if len(asked) <= times else None

        hub.trouble = trouble
        env = {"HOME": tmp_path / str(number), "HF_ENDPOINT": hub.front.url}
        done = llmx("generate", "-m", REPOSITORY, *FLAGS, env=env, fails=times > 5)
        hub.close()
        return [later - earlier for earlier, later in itertools.pairwise(asked)], done

    def in_four_seconds():
        return {"Retry-After": email.utils.formatdate(time.time() + 4, usegmt=True)}

    cases = [  # the request, its answer, how often, and the least waits
        (("HEAD", "config.json", 429, lambda: {"Retry-After": 2}, 1), [2]),
        (("HEAD", "config.json", 429, lambda: {"RateLimit": '"resolvers";r=0;t=3'}, 1), [3]),
        (("HEAD", "tokenizer.json", 408, dict, 2), [1, 2]),
        (("GET", "tokenizer.json", 500, dict, 1), [1]),
        (("GET", "model.safetensors", 503, in_four_seconds, 1), [2]),
        (("HEAD", "model.safetensors", 504, lambda: {"Retry-After": 0}, 6), [1] * 5),
    ]
    with ThreadPoolExecutor(len(cases)) as pool:
        results = list(pool.map(lambda number: attempt(number, *cases[number][0]), range(len(cases))))
    for (_, least), (waits, _) in zip(cases, results, strict=True):
        assert all(wait >= seconds for wait, seconds in zip(waits, least, strict=False)) and len(waits) >= len(least)
    assert [done.stdout for _, done in results] == [expected] * 5 + [""]
    assert len(results[-1][0]) == 5 and "cannot get model.safetensors" in results[-1][1].stderr


def test_a_download_is_checked_against_its_sha256(hub, run, cache, expected):
    hub.alter = lambda body: body[:-1] + bytes([body[-1] ^ 1])
    assert "SHA-256" in run(fails=True)
    assert all(blob.read_bytes() in hub.files.values() for blob in cache.glob("*/blobs/*"))

    hub.alter = lambda body: body
    digest = hashlib.sha256(hub.files["model.safetensors"]).hexdigest()
    (next(cache.glob("*/blobs")) / f"{digest}.incomplete").write_bytes(b"another file's start")
    assert run() == expected
    assert next(cache.glob("*/snapshots/*/model.safetensors")).read_bytes() == hub.files["model.safetensors"]


@pytest.mark.parametrize(
    "headers",
    [
        {"ETag": '"5f3a-1b2"', "X-Linked-Etag": None},  # as nginx's, and the same for every file
        {"ETag": 'W/"../../../../escape+="', "X-Linked-Etag": "0123abcd" * 4 + "-2"},
        {"ETag": "0123abcd" * 4, "X-Linked-Etag": "x" * 300},
        dict.fromkeys(["ETag", "X-Linked-Etag", "X-Linked-Size", "Content-Length"]),
    ],
)
def test_any_etag_will_do(hub, run, cache, tmp_path, expected, headers):
    hub.headers = headers
    assert run() == expected
    for name, body in hub.files.items():
        path = huggingface_hub.hf_hub_download(REPOSITORY, name, cache_dir=cache, local_files_only=True)
        assert Path(path).read_bytes() == body and Path(path).resolve().parent.name == "blobs"
    assert not list(tmp_path.rglob("escape*"))


@pytest.mark.parametrize("guarded", [("HEAD", "config.json"), ("HEAD", "tokenizer.json"), ("GET", "model.safetensors")])
def test_a_gated_repository_says_how_to_get_in(hub, run, guarded):
    headers = {"X-Error-Code": "GatedRepo", "X-Error-Message": "Your request awaits \x1b[31ma review."}
    hub.trouble = lambda *request: request == guarded and (403, headers)
    for variables, advice in (({}, "set HF_TOKEN"), ({"HF_TOKEN": "made-up-token"}, "check that HF_TOKEN")):
        message = run(fails=True, **variables)
        for words in ("is gated", r"awaits \x1b[31ma review", f"{hub.front.url}/{REPOSITORY}", advice):
            assert words in message
        assert "trying again" not in message and "made-up-token" not in message


def fill_cache(hub, cache, name, files):
    for file in files:
        huggingface_hub.hf_hub_download(name, file, cache_dir=cache, endpoint=hub.front.url, token=False)
    hub.front.requests.clear()


@pytest.mark.parametrize(
    ("stored", "names"), [("gpt2", ["gpt2", "gpt2@main", "openai-community/gpt2"]), ("tiny", ["tiny"])]
)
def test_a_cache_under_a_short_name_is_found(hub, run, cache, expected, stored, names):
    fill_cache(hub, cache, "openai-community/gpt2", ["config.json"])  # which must not hide the whole copy
    fill_cache(hub, cache, stored, hub.files)
    for name in names:
        assert run(name, HF_HUB_OFFLINE="1") == run(name) == expected
    assert not hub.downloads()


def test_a_tokenizer_needs_no_config(hub, run, cache, folder, expected):
    hub.publish({name: body for name, body in hub.files.items() if name.startswith("tokenizer")})
    for variables in ({}, {"HF_HUB_OFFLINE": "1"}):
        assert run(folder, flags=["--tokenizer", REPOSITORY], **variables) == expected
    assert "no config.json" in run(fails=True)


def obey_permissions():
    """Root would write to a read-only folder all the same."""
    pr_capbset_drop, cap_dac_override = 24, 1
    if os.geteuid() == 0:
        assert ctypes.CDLL(None).prctl(pr_capbset_drop, cap_dac_override, 0, 0, 0) == 0


def test_a_read_only_cache_is_used(hub, run, cache, expected):
    fill_cache(hub, cache, REPOSITORY, set(hub.files) - {"generation_config.json"})
    fill_cache(hub, cache, "old/name", ["config.json"])
    subprocess.run(["chmod", "-R", "a-w", cache], check=True)
    listing = sorted(cache.rglob("*"))
    assert run(before=obey_permissions) == expected and "lacks generation_config.json" in run.notices
    assert "set HF_HUB_CACHE" in run("old/name", before=obey_permissions, fails=True)
    hub.publish({**hub.files, "README.md": b"new"})
    assert run(before=obey_permissions) == expected and "newer commit" in run.notices
    assert sorted(cache.rglob("*")) == listing
    subprocess.run(["chmod", "-R", "u+w", cache], check=True)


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
    hub.trouble = lambda *_: DOWN_FOR_A_DAY
    assert "cannot be reached" in run(fails=True)
    hub.trouble = lambda *_: None
    assert run() == expected
    first = hub.commit
    config = {**json.loads(hub.files["config.json"]), "hidden_act": "relu"}
    hub.publish({**hub.files, "config.json": json.dumps(config).encode(), "model.safetensors": b"new"})
    assert "hidden_act" in run(fails=True)
    assert hub.downloads().count("model.safetensors") == 1  # refused before the weights were fetched
    assert run(f"{REPOSITORY}@{first}") == expected
    hub.trouble = lambda *_: (503, {})
    assert run() == expected and "trying again" not in run.notices  # the last whole snapshot


def test_proxy(hub, run, expected):
    proxy = Server(lambda request: (502, DOWN_FOR_A_DAY[1], b""))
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
