"""Fit on two hosts that TCP joins, and compare with one rank. Run it as root, on Linux.

The hosts are network namespaces with one cable between them, and no other route. It needs
iproute2, and the `mpich` extra in the Python that runs it.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np

import gpu_ppls

ROWS, COLUMNS, FACTORS = 4000, 600, 12
INTERFACE = "veth0"
HOSTS = {f"10.77.0.{number}": f"gpu-ppls-{os.getpid()}-{number}" for number in (1, 2)}
FIRST, SECOND = HOSTS.values()
TCP_ONLY = {
    "FI_PROVIDER": "tcp",
    "FI_TCP_IFACE": INTERFACE,
    "UCX_TLS": "tcp,self",
    "UCX_NET_DEVICES": INTERFACE,
}
# The least that must cross the cable: half of X'X, or one vector for each factor.
PAYLOADS = {"gram": 4 * COLUMNS**2, "stream": 8 * COLUMNS * FACTORS}


def run_ip(*arguments, **options):
    command = ["ip", *map(str, arguments)]
    return subprocess.run(
        command, check=True, stdout=subprocess.PIPE, text=True, timeout=120, **options
    ).stdout


def remove_namespace(namespace):
    for process in run_ip("netns", "pids", namespace).split():
        subprocess.run(["kill", "-KILL", process], check=False)
    run_ip("netns", "delete", namespace)


@contextmanager
def create_hosts():
    with ExitStack() as stack:
        for namespace in HOSTS.values():
            run_ip("netns", "add", namespace)
            stack.callback(remove_namespace, namespace)
        run_ip(
            "-n",
            FIRST,
            "link",
            "add",
            INTERFACE,
            "type",
            "veth",
            "peer",
            INTERFACE,
            "netns",
            SECOND,
        )
        for address, namespace in HOSTS.items():
            run_ip("-n", namespace, "address", "add", f"{address}/30", "dev", INTERFACE)
            run_ip("-n", namespace, "link", "set", INTERFACE, "addrgenmode", "none", "up")
            run_ip("-n", namespace, "link", "set", "lo", "up")
        for _ in range(50):  # MPI passes over a link that the kernel has not yet marked as up
            if all(
                "state UP" in run_ip("-n", host, "link", "show", INTERFACE)
                for host in HOSTS.values()
            ):
                break
            time.sleep(0.1)
        yield


def write_remote_shell(directory):
    """What mpiexec takes for rsh: it runs a command in the namespace that has this address."""
    cases = " ".join(f"{address}) host={namespace};;" for address, namespace in HOSTS.items())
    script = directory / "rsh"
    script.write_text(
        f'#!/bin/sh\ncase "$1" in {cases} esac\nshift\nexec ip netns exec "$host" sh -c "$*"\n'
    )
    script.chmod(0o700)
    return script


def get_received_bytes():
    """So far, on the coordinator's host: the bytes off the cable, TCP segments, UDP datagrams."""
    (link,) = json.loads(run_ip("-n", FIRST, "-json", "-stats", "link", "show", INTERFACE))
    lines = [
        line.split() for line in run_ip("netns", "exec", FIRST, "cat", "/proc/net/snmp").split("\n")
    ]
    counters = {
        names[0] + name: value
        for names, values in zip(lines[:-1:2], lines[1::2], strict=True)
        for name, value in zip(names, values, strict=True)
    }
    packets = int(counters["Tcp:InSegs"]), int(counters["Udp:InDatagrams"])
    return np.array([link["stats64"]["rx"]["bytes"], *packets])


def fit_on_both_hosts(directory, method):
    mpiexec = [Path(sys.executable).with_name("mpiexec"), "-n", 2, "-hosts", ",".join(HOSTS)]
    mpiexec += [
        "-iface",
        INTERFACE,
        "-launcher",
        "rsh",
        "-launcher-exec",
        write_remote_shell(directory),
    ]
    fit = [sys.executable, "-m", "gpu_ppls", "fit", "x.npy", "--y-file", "y.npy", "--cpu"]
    fit += ["-k", FACTORS, "--method", method, "-o", "model.npz"]
    options = {"cwd": directory, "env": os.environ | TCP_ONLY, "stdin": subprocess.DEVNULL}
    run_ip("netns", "exec", FIRST, *mpiexec, *fit, **options)
    return gpu_ppls.load(directory / "model.npz")


def main():
    if os.geteuid():
        sys.exit("making network namespaces needs root")
    random = np.random.default_rng(0)
    X = random.normal(size=(ROWS, COLUMNS))
    y = X @ random.normal(size=COLUMNS) + random.normal(size=ROWS)
    expected = gpu_ppls.fit(X, y, FACTORS, device="cpu").coefficients()
    with tempfile.TemporaryDirectory() as name, create_hosts():
        directory = Path(name)
        np.save(directory / "x.npy", X)
        np.save(directory / "y.npy", y)
        for method, payload in PAYLOADS.items():
            before = get_received_bytes()
            model = fit_on_both_hosts(directory, method)
            size, tcp, udp = get_received_bytes() - before
            error = np.abs(model.coefficients() - expected).max() / np.abs(expected).max()
            print(
                f"{method}: {model.run.ranks} ranks, {error:.0e} from one rank's model; "
                f"{size:,} bytes came over the cable; {tcp} TCP segments, {udp} UDP datagrams"
            )
            if not (model.run.ranks == 2 and error < 1e-10):
                sys.exit("the models differ")
            if size < payload or udp or not tcp:
                sys.exit("the ranks' messages did not cross the cable by TCP")


if __name__ == "__main__":
    main()
