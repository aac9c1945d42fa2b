"""torchrun, with its store on a socket that the test has bound to the loopback.

Left to itself, the store would listen on every interface.
"""

import sys

from torch.distributed import TCPStore, run

if __name__ == "__main__":
    socket, port, node, *words = sys.argv[1:]
    if node == "0":
        store = TCPStore(
            "127.0.0.1", int(port), is_master=True, multi_tenant=True, master_listen_fd=int(socket)
        )
    where = ["--master-addr=127.0.0.1", "--local-addr=127.0.0.1", f"--master-port={port}"]
    run.main([*where, f"--node-rank={node}", *words])
