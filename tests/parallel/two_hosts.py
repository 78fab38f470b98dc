"""Two hosts on one machine: network namespaces that a veth pair joins to each other and to nothing else."""

import contextlib
import json
import os
import shlex
import subprocess
import sys
import time
import uuid

import pytest

from tests.support import BIN, JOB_ENV, finish

ADDRESSES = ("10.213.0.1", "10.213.0.2")
LINK = "link0"
# Stands in for ssh. Each host is named after its address, so that names need no resolver.
ENTER = """#!/bin/sh
while [ "${{1#-}}" != "$1" ]; do shift; done
host=$1; shift
exec ip netns exec {prefix}$host unshare --uts sh -c "hostname $host && exec $*"
"""


class TwoHosts:
    def __init__(self, folder):
        self.prefix = f"ppg-{uuid.uuid4().hex[:8]}-"
        self.namespaces = [self.prefix + address for address in ADDRESSES]
        self.enter = folder / "enter"
        self.enter.write_text(ENTER.format(prefix=self.prefix))
        self.enter.chmod(0o755)

    def run(self, *args, ranks_each=1):
        """Run `python ARGS` on both hosts."""
        launcher = ["mpirun", "-launcher", "ssh", "-launcher-exec", self.enter, "-hosts", ",".join(ADDRESSES)]
        # Otherwise UCX finds that the ranks share memory, and bypasses the link.
        options = ["-iface", LINK, "-genv", "UCX_TLS", "tcp,self", "-ppn", ranks_each, "-np", 2 * ranks_each]
        command = [
            self.enter,
            ADDRESSES[0],
            shlex.join(map(str, [*launcher, *options, sys.executable, *args])),
        ]
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        result = finish(subprocess.Popen(command, env={**os.environ, **JOB_ENV}, text=True, **pipes))
        assert result.returncode == 0, result
        return result

    def limit_rate(self, rate):
        for namespace in self.namespaces:
            limit = f"qdisc add dev {LINK} root tbf rate {rate} burst 256kb limit 32mb".split()
            subprocess.run(["tc", "-n", namespace, *limit], check=True)

    def bytes_each_way(self):
        counters = json.loads(ip("-n", self.namespaces[0], "-j", "-s", "link", "show", LINK))[0]["stats64"]
        return counters["tx"]["bytes"], counters["rx"]["bytes"]


def ip(*args):
    return subprocess.run(["ip", *args], check=True, capture_output=True, text=True).stdout


@contextlib.contextmanager
def two_hosts(folder):
    """Skips the test where they cannot be made."""
    if not (BIN / "mpiexec.hydra").exists():
        pytest.skip("needs the mpich wheel's launcher")
    hosts = TwoHosts(folder)
    first, second = hosts.namespaces
    with contextlib.ExitStack() as cleanup:
        try:
            for namespace in hosts.namespaces:
                ip("netns", "add", namespace)
                cleanup.callback(ip, "netns", "delete", namespace)
            ip("-n", first, "link", "add", LINK, "type", "veth", "peer", "name", LINK, "netns", second)
            for namespace, address in zip(hosts.namespaces, ADDRESSES, strict=True):
                ip("-n", namespace, "address", "add", f"{address}/24", "dev", LINK)
                ip("-n", namespace, "link", "set", LINK, "up")
                ip("-n", namespace, "link", "set", "lo", "up")
            subprocess.run([hosts.enter, ADDRESSES[0], "true"], check=True, capture_output=True, text=True)
        except (OSError, subprocess.CalledProcessError) as error:
            pytest.skip(f"cannot make network namespaces: {getattr(error, 'stderr', error)}")
        # The kernel takes up to a second to report a new link as running, and UCX ignores it until then.
        while not all("state UP" in ip("-n", name, "link", "show", LINK) for name in hosts.namespaces):
            time.sleep(0.05)
        yield hosts
