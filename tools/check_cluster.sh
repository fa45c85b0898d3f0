#!/usr/bin/env bash
# Runs the tests that need a storage emulator, a real Slurm or the real gcloud. Arguments go to pytest.
# It needs root, uv and micromamba, and installs the rest.
set -euo pipefail
cd "$(dirname "$0")/.."

packages=(slurmctld slurmd slurm-client munge openssh-server iproute2)
dpkg --status "${packages[@]}" >/dev/null 2>&1 || {
    apt-get update -qq
    DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends "${packages[@]}" >/dev/null
}
[ -x .gcloud/bin/gcloud ] || micromamba create --yes --quiet --prefix "$PWD/.gcloud" --channel conda-forge \
    google-cloud-sdk=588
export PATH=$PATH:/usr/sbin:$PWD/.gcloud/bin
uv sync --quiet

# Cloud clients look for credentials at a metadata address, so the tests get no network but loopback.
# It has a second address, without which Slurm resolves none.
loopback='ip link set lo up && ip address add 127.0.0.2/8 dev lo'
unshare --net sh -c "$loopback"' && exec "$@"' sh uv run --no-sync pytest -n0 -m slow tests/cluster "$@"
