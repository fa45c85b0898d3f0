import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

LAUNCH = [sys.executable, str(Path(__file__).parents[1] / "tools" / "launch.py")]
ARGUMENTS = ["train", "paper", "-o", "my run", 'instruction=it\'s $(changed); `or` "not"']


@pytest.fixture
def programs(tmp_path, monkeypatch):
    """Stand-ins that run what they are handed through a shell, as the real ones do; `quakecd` records its call."""
    record = f"json.dump([sys.argv[1:], dict(os.environ)], open(f'{tmp_path}/{{os.getpid()}}.json', 'w'))"
    scripts = {
        "quakecd": f"#!{sys.executable}\nimport json, os, sys\n{record}\n",
        "sbatch": '#!/bin/sh\nfor last; do :; done; exec /bin/sh -c "${last#--wrap=}"\n',
        "srun": '#!/bin/sh\nshift; exec "$@"\n',
        "gcloud": '#!/bin/sh\nfor last; do :; done; exec /bin/sh -c "${last#--command=}"\n',
        "bash": '#!/bin/sh\nshift; exec /bin/sh "$@"\n',
    }
    for name, script in scripts.items():
        (tmp_path / name).write_text(script)
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    return lambda: [json.loads(path.read_text()) for path in tmp_path.glob("*.json")]


@pytest.mark.parametrize(
    ("where", "calls"), [(["local", "3"], 3), (["slurm", "8", "--gpus", "8"], 1), (["tpu", "pod", "--zone", "z"], 1)]
)
def test_arguments_arrive_as_typed_whether_launched_or_printed_and_pasted(where, calls, programs):
    printed = subprocess.run([*LAUNCH, "--print", *where, "--", *ARGUMENTS], capture_output=True, text=True, check=True)
    assert (programs(), len(printed.stdout.splitlines())) == ([], calls)
    subprocess.run(["/bin/sh", "-c", printed.stdout], check=True)
    subprocess.run([*LAUNCH, *where, "--", *ARGUMENTS], check=True)
    assert [arguments for arguments, _ in programs()] == [ARGUMENTS] * 2 * calls
    assert all(environment["QUAKECD_COORDINATOR"] for _, environment in programs())
    assert len({environment.get("QUAKECD_PROCESS_ID") for _, environment in programs()}) == calls
    assert shlex.split(printed.stdout)[0] in ("env", "sbatch", "gcloud")


def test_one_failure_ends_the_others(programs, tmp_path):
    (tmp_path / "quakecd").write_text('#!/bin/sh\n[ "$QUAKECD_PROCESS_ID" = 1 ] && exit 2; exec sleep 600\n')
    assert subprocess.run([*LAUNCH, "local", "2", "--", "train"], check=False, timeout=100).returncode == 2
