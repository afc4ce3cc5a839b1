"""A cluster of real processes on loopback: etcd's members, and Weft's roles."""

import contextlib
import json
import os
import random
import socket
import subprocess
import threading
import time

from harness import Role, Server, weft

# These lie below the range from which Linux picks ports, so no other socket gets one between its choice and its use.
PORTS = iter(random.sample(range(20000, 32768), 2000))


def free_port():
    for port in PORTS:
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise AssertionError("no port is free")


def eventually(probe, seconds=90):
    """Waits until the probe gives something true, and returns that."""
    deadline = time.monotonic() + seconds
    while not (outcome := probe()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.1)
    return outcome


class Etcd:
    def __init__(self, folder, members=3, flags=(), scheme="http"):
        self.urls = [f"{scheme}://127.0.0.1:{free_port()}" for _ in range(members)]
        peers = [f"http://127.0.0.1:{free_port()}" for _ in range(members)]
        everyone = ",".join(f"m{index}={peer}" for index, peer in enumerate(peers))
        self.commands = [
            ["etcd", f"--name=m{index}", f"--data-dir={folder}/m{index}", f"--initial-cluster={everyone}", *flags]
            + [f"--{kind}-client-urls={url}" for kind in ("listen", "advertise")]
            + [f"--{kind}-peer-urls={peer}" for kind in ("listen", "initial-advertise")]
            for index, (url, peer) in enumerate(zip(self.urls, peers, strict=True))
        ]
        self.members = [self.launch(index) for index in range(members)]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for member in self.members:
            member.kill()
            member.wait()

    def launch(self, index):
        return subprocess.Popen(self.commands[index], stderr=subprocess.DEVNULL)

    def control(self, *arguments):
        command = ["etcdctl", f"--endpoints={','.join(self.urls)}", "--write-out=json", *map(str, arguments)]
        return subprocess.run(command, env={**os.environ, "ETCDCTL_API": "3"}, capture_output=True, text=True)

    def leader(self):
        def find():
            statuses = json.loads(self.control("endpoint", "status").stdout or "null") or []
            return [
                one["Endpoint"]
                for one in statuses
                if one["Status"].get("leader") == one["Status"]["header"]["member_id"]
            ]

        return self.urls.index(eventually(find)[0])


class Wire:
    """Passes connections on to a port. While it is cut, nothing gets through and nothing is closed."""

    def __init__(self, port):
        self.whole = threading.Event()
        self.whole.set()
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        threading.Thread(target=self._accept, args=[port], daemon=True).start()

    def close(self):
        self._listener.shutdown(socket.SHUT_RDWR)
        self.whole.set()

    def _accept(self, port):
        with contextlib.suppress(OSError), self._listener:
            while near := self._listener.accept()[0]:
                with contextlib.suppress(ConnectionRefusedError):
                    far = socket.create_connection(("127.0.0.1", port))
                    for ends in [(near, far), (far, near)]:
                        ends[1].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                        threading.Thread(target=self._pump, args=ends, daemon=True).start()

    def _pump(self, source, target):
        with contextlib.suppress(OSError):
            while data := source.recv(65536):
                self.whole.wait()
                target.sendall(data)
        with contextlib.suppress(OSError):
            target.shutdown(socket.SHUT_RDWR)


class Cluster(contextlib.ExitStack):
    """Starts roles on one etcd, and ends them all."""

    def __init__(self, etcd, env=None):
        super().__init__()
        self.env = {"WEFT_ETCD": ",".join(etcd.urls), "WEFT_GRPC_PORT": "0", **(env or {})}
        self.controllers = []

    def controller(self):
        self.controllers.append(self.enter_context(Role("controller", env=self.env)))
        return self.controllers[-1]

    def worker(self, name, *flags, kv_cache="64MiB"):
        flags = [f"--id={name}", "--threads=1", f"--kv-cache={kv_cache}", *flags]
        return self.enter_context(Role("worker", *flags, env=self.env))

    def router(self, *flags):
        return self.enter_context(Server(*flags, model=None, env=self.env))

    def admin(self, *arguments, scheme="http"):
        alive = next(one for one in self.controllers if one.process.poll() is None)
        return weft(*arguments, f"--controller={scheme}://{alive.grpc_address}", env=self.env)

    def status(self):
        return json.loads(self.admin("status", "--json").stdout or '{"workers": [], "models": [], "leader": ""}')

    def ready(self):
        return {worker["id"] for worker in self.status()["workers"] if worker["state"] == "ready"}
