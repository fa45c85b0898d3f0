"""A job on one or more TPU slices of a GKE cluster, as a Kubernetes JobSet."""

import argparse
import json
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

from quakecd.data.errors import InputError
from quakecd.train.distributed.launchers import COORDINATOR, SAVE_SECONDS, Command, Launch, libtpu_settings

NODE_LABELS = {
    "v4": "tpu-v4-podslice",
    "v5e": "tpu-v5-lite-podslice",
    "v5p": "tpu-v5p-slice",
    "v6e": "tpu-v6e-slice",
    "tpu7x": "tpu7x",
}
CHIPS_PER_HOST = 4
RESTARTS = 20
"""After any failure: a bucket's passing error exits as bad input does."""
LONGEST_NAME = 40
"""A pod's host name adds the numbers of its slice and its host, within DNS's 63 characters."""


def gke(
    command: Command,
    name: str,
    *,
    accelerator: str,
    topology: str,
    image: str,
    slices: int = 1,
    nodes: Sequence[str] = (),
    service_account: str | None = None,
    options: Sequence[str] = (),
) -> Launch:
    """`nodes` are more labels that its nodes must have, each as KEY=VALUE."""
    if not re.fullmatch(rf"[a-z]([a-z\d-]{{0,{LONGEST_NAME - 2}}}[a-z\d])?", name):
        raise InputError(f"{name!r} cannot name a job. Use up to {LONGEST_NAME} lower-case letters, digits and dashes.")
    if accelerator not in NODE_LABELS:
        raise InputError(f"--accelerator is {accelerator!r}. Give one of {', '.join(NODE_LABELS)}.")
    if faulty := [label for label in nodes if "=" not in label]:
        raise InputError(f"--node is {faulty[0]!r}. Give a label as KEY=VALUE, as in cloud.google.com/gke-spot=true.")
    hosts = _hosts(accelerator, topology)
    _require_fit_for_pods(command, slices)
    labels = {"cloud.google.com/gke-tpu-accelerator": NODE_LABELS[accelerator]}
    labels |= {"cloud.google.com/gke-tpu-topology": topology} | dict(label.split("=", 1) for label in nodes)
    environment = {COORDINATOR: "auto"} | libtpu_settings(accelerator)
    pod = _pod(command, image, environment, labels) | (
        {"serviceAccountName": service_account} if service_account else {}
    )
    return Launch(
        [["kubectl", "create", "--filename=-", *options]],
        given=json.dumps(_job_set(name, slices, hosts, pod), indent=1),
        note=f"To follow it: kubectl logs -f job/{name}-slice-0. To save and stop it: kubectl delete jobset {name}",
    )


def _require_fit_for_pods(command: Command, slices: int) -> None:
    """From the command alone, since its recipe may exist only in the image."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("-o", "--output", nargs="?")
    output = parser.parse_known_args(command)[0].output
    if output and not output.startswith("gs://"):
        raise InputError(f"The output is {output!r}, and a pod's disk is lost with it. Give a gs:// output.")
    given = [int(found[1]) for word in command if (found := re.fullmatch(r"mesh\.data=(-?\d+)", word))]
    if command[1] == "train" and (data := [1, *given][-1]) > 0 and data % slices:
        raise InputError(
            f"--slices is {slices}, so train needs mesh.data={slices} or a multiple. Add it to the command."
        )


def _hosts(accelerator: str, topology: str) -> int:
    """In one slice."""
    axes, example = (2, "4x8") if accelerator in ("v5e", "v6e") else (3, "2x2x4")
    is_shaped = re.fullmatch("x".join([r"[1-9]\d{0,2}"] * axes), topology)
    if not is_shaped or (chips := math.prod(map(int, topology.split("x")))) % CHIPS_PER_HOST:
        raise InputError(f"--topology is {topology!r}. Give that of the node pool, as in {example} for {accelerator}.")
    return chips // CHIPS_PER_HOST


def _pod(command: Command, image: str, environment: Mapping[str, str], labels: Mapping[str, str]) -> dict[str, Any]:
    def literal(text: str) -> str:
        return text.replace("$", "$$")  # Kubernetes would expand $(NAME).

    container = {
        "name": "quakecd",
        "image": image,
        "command": [*map(literal, command)],
        "env": [{"name": name, "value": literal(value)} for name, value in environment.items()],
        "resources": {"limits": {"google.com/tpu": CHIPS_PER_HOST}},
    }
    return {
        "containers": [container],
        "nodeSelector": labels,
        "restartPolicy": "Never",
        "hostNetwork": True,
        "dnsPolicy": "ClusterFirstWithHostNet",
        "terminationGracePeriodSeconds": SAVE_SECONDS,
    }


def _job_set(name: str, slices: int, hosts: int, pod: dict[str, Any]) -> dict[str, Any]:
    """A Job for each slice, on a node pool of its own. If one pod fails they all start again, and the run resumes."""
    job = {
        "parallelism": hosts,
        "completions": hosts,
        "completionMode": "Indexed",
        "backoffLimit": 0,
        "template": {"spec": pod},
    }
    return {
        "apiVersion": "jobset.x-k8s.io/v1alpha2",
        "kind": "JobSet",
        "metadata": {
            "name": name,
            "annotations": {"alpha.jobset.sigs.k8s.io/exclusive-topology": "cloud.google.com/gke-nodepool"},
        },
        "spec": {
            "failurePolicy": {"maxRestarts": RESTARTS},
            "replicatedJobs": [{"name": "slice", "replicas": slices, "template": {"spec": job}}],
        },
    }
