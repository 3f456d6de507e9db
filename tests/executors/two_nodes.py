"""Runs the command on a Ray cluster of two nodes, and kills one of them while it reads a shard.

`test_ray.py` starts this under `scripts/loopback-only`, with the site, output and fault directories.
"""

import os
import socket
import subprocess
import sys
from pathlib import Path

import psutil

from tests.support.faults import FaultInjector
from tests.support.runs import build_command, wait_until


def main(site, output_directory, faults):
    assert [name for _, name in socket.if_nameindex() if psutil.net_if_stats()[name].isup] == ["lo"]
    from ray.cluster_utils import Cluster

    resources = {"num_cpus": 1, "object_store_memory": 100 << 20}
    cluster = Cluster(initialize_head=True, head_node_args={**resources, "include_dashboard": False})
    failing_node = cluster.add_node(**resources)
    (raylet,) = failing_node.all_processes["raylet"]
    blocked_pages = ["015.html", "025.html", "035.html"]
    for page in blocked_pages:
        faults.set_fault(page, "block")

    def list_blocked_workers():
        return [psutil.Process(process_id) for page, process_id, _ in faults.read_log() if page in blocked_pages]

    arguments = [site, "-o", output_directory, "--ray", cluster.address, "--workers", 1, "--set", "run.timeout=600"]
    with subprocess.Popen(build_command(*arguments)) as command_process:
        wait_until(lambda: len(list_blocked_workers()) == 2, command_process)
        node_processes = psutil.Process(raylet.process.pid).children(recursive=True)
        assert len(set(list_blocked_workers()) & set(node_processes)) == 1
        cluster.remove_node(failing_node, allow_graceful=False)
        for process in node_processes:
            if process.is_running():
                os.kill(process.pid, 9)
        for page in blocked_pages:
            faults.clear_fault(page)
    cluster.shutdown()
    return command_process.returncode


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]), Path(sys.argv[2]), FaultInjector(sys.argv[3])))
