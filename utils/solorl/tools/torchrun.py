"""solorl torchrun: torchrun on one machine, listening only on the loopback interface."""

import os
import socket
from dataclasses import dataclass
from functools import partial

from solorl.errors import UserError

LOOPBACK = "127.0.0.1"


@dataclass
class Flags:
    """Run a script in several processes on this machine, listening only on the loopback interface.

    It takes torchrun's arguments, such as --nproc-per-node 2 algos/ppo_atari.py.

    For --nnodes and the --rdzv flags, use torchrun itself.
    """


def split(words: list[str]) -> tuple[list[str], list[str]]:
    return (["--help"], []) if words in ([], ["-h"], ["--help"]) else ([], words)


def main(flags: Flags, words: list[str]) -> int:
    from torch.distributed import run
    from torch.distributed.elastic.rendezvous import static_tcp_rendezvous as rendezvous

    asked = run.get_args_parser().parse_args(words)
    if asked.rdzv_backend != "static" or asked.rdzv_endpoint or asked.nnodes not in ("1", "1:1"):
        raise UserError(
            "solorl torchrun stays on this machine. For --nnodes and the --rdzv flags, use torchrun itself."
        )
    # The store has no password, and listens on every interface regardless of its address, unless it is given a socket.
    listener = socket.create_server((LOOPBACK, 0))
    port = listener.getsockname()[1]
    vars(rendezvous)["TCPStore"] = partial(rendezvous.TCPStore, master_listen_fd=listener.detach())
    os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = socket.if_indextoname(1)
    vars(asked).update(standalone=False, master_addr=LOOPBACK, master_port=port, local_addr=LOOPBACK)
    run.run(asked)
    return 0
