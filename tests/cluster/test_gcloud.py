"""`quakecd launch tpu` through the real gcloud and ssh. The TPU API is a mock, and each worker is an sshd here."""

import http.server
import json
import os
import shutil
import signal
import subprocess
import sys
import threading
from pathlib import Path

import psutil
import pytest
import tiny

pytestmark = pytest.mark.slow

ADDRESSES = ("127.0.0.1", "127.0.0.2")
ARGUMENTS = ["train", "paper", "-o", "my  run", 'instruction=it\'s $(changed); `or` "not"']
PROGRAM = f"""#!{sys.executable}
import json, os, signal, sys
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
with open("calls", "a") as calls:
    print(json.dumps([os.environ["QUAKECD_COORDINATOR"], *sys.argv[1:]]), file=calls)
print("training", file=sys.stderr, flush=True)
signal.sigtimedwait([signal.SIGTERM], 300)
print("saved")
sys.exit(143)
"""


class Api(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        endpoints = [{"ipAddress": address, "accessConfig": {"externalIp": address}} for address in ADDRESSES]
        node = {"id": "1", "state": "READY", "apiVersion": "V2", "networkEndpoints": endpoints}
        self.answer(node if "/nodes/" in self.path else {"name": "mine"})

    def do_POST(self):
        self.answer({"guestAttributes": [{"queryValue": {"items": []}} for _ in ADDRESSES]})

    def answer(self, content):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps(content).encode())


@pytest.fixture
def api(tmp_path, monkeypatch):
    if not (shutil.which("gcloud") and shutil.which("sshd")):
        pytest.skip("needs gcloud and sshd: tools/check_cluster.sh installs them")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Api) as server:
        url = f"http://127.0.0.1:{server.server_port}/"
        settings = {"API_ENDPOINT_OVERRIDES_TPU": url, "API_ENDPOINT_OVERRIDES_COMPUTE": f"{url}compute/v1/"}
        settings |= {"AUTH_DISABLE_CREDENTIALS": "true", "CORE_CHECK_GCE_METADATA": "false"}
        settings |= {"CONFIG": str(tmp_path / "gcloud"), "COMPONENT_MANAGER_DISABLE_UPDATE_CHECK": "true"}
        for name, value in settings.items():
            monkeypatch.setenv(f"CLOUDSDK_{name}", value)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield
        server.shutdown()


@pytest.fixture
def workers(api, spawn, tmp_path):
    """Each one's home, where a stand-in for quakecd records its calls, and its sshd."""
    subprocess.run(["ssh-keygen", "-q", "-N", "", "-t", "ed25519", "-f", key := tmp_path / "key"], check=True)
    Path("/run/sshd").mkdir(exist_ok=True)
    found = {}
    for address in ADDRESSES:
        (home := tmp_path / address).mkdir()
        (home / ".bash_profile").write_text("cd; PATH=$HOME:$PATH")
        (home / "quakecd").write_text(PROGRAM)
        (home / "quakecd").chmod(0o755)
        options = [f"ListenAddress={address}", f"AuthorizedKeysFile={key}.pub", f"SetEnv=HOME={home}"]
        options += ["StrictModes=no", "PidFile=none", "UsePAM=yes"]
        found[home] = spawn([shutil.which("sshd"), "-D", "-f", os.devnull, "-h", key, *(f"-o{at}" for at in options)])
    return found


def test_a_dropped_connection_starts_nothing_twice_and_ctrl_c_reaches_every_worker(workers, spawn, tmp_path):
    ssh = [f"-i{tmp_path}/key", "-oStrictHostKeyChecking=no", f"-oUserKnownHostsFile={os.devnull}"]
    options = ["--project=mine", "--plain", f"--ssh-key-file={tmp_path}/key", *(f"--ssh-flag={flag}" for flag in ssh)]
    command = [*tiny.QUAKECD, "launch", "tpu", "pod", "--zone", "us-east5-b", *(f"--option={at}" for at in options)]
    with (log := tmp_path / "log").open("w") as errors:
        launcher = spawn([*command, "--", *ARGUMENTS], stdout=subprocess.PIPE, stderr=errors, process_group=0)
    tiny.wait_for(lambda: log.read_text().count("training\n") == 2, [launcher], pause=0.1)

    for sshd in workers.values():
        for connection in psutil.Process(sshd.pid).children():
            connection.kill()
    tiny.wait_for(lambda: log.read_text().count("training\n") == 4, [launcher], pause=0.1)  # gcloud is back.

    os.killpg(launcher.pid, signal.SIGINT)  # As a terminal does.
    assert (launcher.wait(120), launcher.stdout.read()) == (143, b"saved\n" * 2), log.read_text()
    assert [json.loads((home / "calls").read_text()) for home in workers] == [["auto", *ARGUMENTS]] * 2
