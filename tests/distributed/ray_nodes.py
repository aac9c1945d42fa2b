"""Runs a Ray cluster of two nodes on 127.0.0.1 until its input is closed.

It prints the address, and the id of the process that is the second node.
Nothing here reaches for another host, given the variables that test_cluster.py sets.
"""

import sys

import psutil
from ray._private import accelerators
from ray._private.node import Node
from ray.cluster_utils import Cluster

# Even without its pages or its usage statistics, the dashboard asks which cloud it is in.
assert callable(Node.start_api_server) and accelerators.get_all_accelerator_resource_names()
Node.start_api_server = lambda *_, **__: None
accelerators.get_all_accelerator_resource_names = set  # some ask a metadata service

cluster = Cluster()  # whose processes end with this one
each = {"node_ip_address": "127.0.0.1", "object_store_memory": 80 << 20, "no_monitor": True}
cluster.add_node(num_cpus=1, include_dashboard=False, temp_dir=sys.argv[1], **each)
other = cluster.add_node(num_cpus=1, temp_dir=sys.argv[1], **each)
raylet = psutil.Process(other.all_processes["raylet"][0].process.pid)
print(cluster.address, raylet.pid, flush=True)
sys.stdin.read()
cluster.shutdown()
