"""Real servers on free loopback ports."""

import os
import random
import shutil
import signal
import socket
import subprocess
import tempfile

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from . import wait_until


def free_port():
    # Below the ephemeral range, so that no client takes the port while its server restarts.
    while True:
        port = random.SystemRandom().randrange(12000, 30000)
        with socket.socket() as probe:
            try:
                probe.bind(("127.0.0.1", port))
                return port
            except OSError:
                continue


class RedisServer:
    def __init__(self, *arguments, durable=False, config=None):
        program = os.environ.get("REDIS_SERVER", "redis-server")
        assert shutil.which(program), f"{program} is not installed. scripts/test installs redis-server."
        self.port, self.folder = free_port(), tempfile.mkdtemp(prefix="guards-redis-")
        self.url = f"redis://127.0.0.1:{self.port}/0"
        self.client = redis.Redis(host="127.0.0.1", port=self.port, retry=Retry(NoBackoff(), 0), socket_timeout=30)
        self._command = [program]
        if config is not None:
            self._command.append(path := os.path.join(self.folder, "server.conf"))
            with open(path, "w") as file:
                file.write(config)
        self._command += [*arguments, "--port", str(self.port), "--bind", "127.0.0.1", "--dir", self.folder]
        if config is None:
            self._command += ["--save", "", "--appendonly", "yes" if durable else "no"]

    def start(self):
        self.process = subprocess.Popen(self._command, stdout=subprocess.DEVNULL)
        wait_until(self._answers)
        return self

    def _answers(self):
        assert self.process.poll() is None, "the server exited"
        try:
            return self.client.ping()
        except redis.ConnectionError:
            return False

    def kill(self):
        self.process.kill()
        self.process.wait()
        self.client.connection_pool.disconnect()

    def freeze(self):
        self.process.send_signal(signal.SIGSTOP)

    def thaw(self):
        self.process.send_signal(signal.SIGCONT)

    __enter__ = start

    def __exit__(self, *exception):
        self.kill()
        shutil.rmtree(self.folder, ignore_errors=True)
