"""Several ranks, as real processes on loopback."""

import multiprocessing
import os
import socket
import subprocess
import sys
from pathlib import Path

import faults

LOOPBACK = {"GLOO_SOCKET_IFNAME": socket.if_nameindex()[0][1], "MASTER_ADDR": "127.0.0.1"}


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return str(probe.getsockname()[1])


def be_a_rank(environment, errors, fault, command):
    os.environ.update(environment)
    for descriptor, path in ((1, os.devnull), (2, errors)):
        os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC), descriptor)
    faults.run(fault, *command)


def ranks(command, count=2, start="forkserver", **fault):
    """Started without torchrun, which would hide a hang by ending the survivor. Returns status and errors.

    A fork server imports torch only once, but its processes skip the interpreter's shutdown, where a rank
    that has lost the others could hang. Tests of failures therefore pass start="spawn".
    """
    context = multiprocessing.get_context(start)
    context.set_forkserver_preload(["torch._dynamo"])
    shared = LOOPBACK | {"MASTER_PORT": free_port(), "WORLD_SIZE": str(count)}
    files = [Path(f"rank_{rank}.errors") for rank in range(count)]
    processes = [
        context.Process(target=be_a_rank, args=(shared | {"RANK": str(rank)}, file, fault, command))
        for rank, file in enumerate(files)
    ]
    for process in processes:
        process.start()
    for process in processes:
        process.join(200)
    statuses = [process.exitcode for process in processes]  # None for one that hangs
    for process in processes:
        process.kill()
    errors = [file.read_text("utf-8") for file in files]
    assert "Traceback" not in "".join(errors), errors
    return statuses, errors


def two_ranks_print(program):
    here = Path(__file__).parent
    shared = os.environ | LOOPBACK | {"MASTER_PORT": free_port(), "WORLD_SIZE": "2"}
    shared["PYTHONPATH"] = os.pathsep.join(map(str, (here, here.parents[1])))
    processes = [
        subprocess.Popen([sys.executable, "-c", program], env=shared | {"RANK": rank}, stdout=subprocess.PIPE)
        for rank in "01"
    ]
    return [process.communicate(timeout=200)[0].strip() for process in processes]
