"""Real servers on free loopback ports."""

import glob
import itertools
import os
import random
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from contextlib import closing, suppress
from pathlib import Path

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from . import wait_until


def _own_ports():
    """Each pytest-xdist worker goes round a share of its own, so that no test takes the port of a killed server."""
    worker = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
    # They are below the ephemeral range, so that no client takes one either.
    ports = list(range(12000 + worker, 30000, int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", 1))))
    random.SystemRandom().shuffle(ports)
    return itertools.cycle(ports)


_PORTS = _own_ports()


def free_port():
    for port in _PORTS:
        with socket.socket() as probe:
            try:
                probe.bind(("127.0.0.1", port))
                return port
            except OSError:
                continue


def _cut_off_torn_script(file):
    """What ``redis-check-aof --fix`` does. Redis itself would apply that half at the restart after next."""
    commands = file.read_bytes().upper()
    if (start := commands.rfind(b"*1\r\n$5\r\nMULTI\r\n")) > commands.rfind(b"*1\r\n$4\r\nEXEC\r\n"):
        os.truncate(file, start)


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
        for file in Path(self.folder).rglob("*.aof"):
            _cut_off_torn_script(file)

    def cpu_seconds(self):
        used = self.client.info("cpu")
        return used["used_cpu_sys"] + used["used_cpu_user"]

    def freeze(self):
        self.process.send_signal(signal.SIGSTOP)

    def thaw(self):
        self.process.send_signal(signal.SIGCONT)

    __enter__ = start

    def __exit__(self, *exception):
        self.kill()
        shutil.rmtree(self.folder, ignore_errors=True)


def replicated(cleanup, count):
    """A primary, and then its replicas, once they confirm writes."""
    quick = ("--repl-diskless-sync-delay", "0")
    primary = cleanup.enter_context(RedisServer(*quick))
    follow = ("--replicaof", "127.0.0.1", str(primary.port))
    replicas = [cleanup.enter_context(RedisServer(*quick, *follow)) for _ in range(count)]
    wait_until(lambda: primary.client.set("written", 1) and primary.client.wait(count, 100) == count)
    return primary, *replicas


def sentinel_of(cleanup, primary, down_after=30_000):
    """It calls the primary "store"."""
    config = f"sentinel monitor store 127.0.0.1 {primary.port} 1\nsentinel down-after-milliseconds store {down_after}\n"
    sentinel = cleanup.enter_context(RedisServer("--sentinel", config=config))

    def fit_replicas():
        return sum(each["master-link-status"] == "ok" for each in sentinel.client.sentinel_slaves("store"))

    wait_until(lambda: fit_replicas() == primary.client.info("replication")["connected_slaves"])
    return sentinel


def cluster(cleanup, shards, spares=0):
    """The nodes that share the slots, and then those that have none."""
    arguments = ("--cluster-enabled", "yes", "--repl-diskless-sync-delay", "0")
    bus_ports = [free_port() for _ in range(shards + spares)]
    nodes = [cleanup.enter_context(RedisServer(*arguments, "--cluster-port", str(port))) for port in bus_ports]
    for index, node in enumerate(nodes):
        if index < shards:
            slots = range(16384 * index // shards, 16384 * (index + 1) // shards)
            node.client.execute_command("CLUSTER", "ADDSLOTS", *slots)
        node.client.execute_command("CLUSTER", "MEET", "127.0.0.1", nodes[0].port, bus_ports[0])
    wait_until(lambda: all("cluster_state:ok" in str(node.client.execute_command("CLUSTER", "INFO")) for node in nodes))
    return nodes


class RabbitServer:
    def __init__(self):
        self.folder, port = tempfile.mkdtemp(prefix="guards-rabbit-"), free_port()
        self.url = f"amqp://guest:guest@127.0.0.1:{port}"
        self._environment = os.environ | {
            "HOME": self.folder,
            "RABBITMQ_NODENAME": f"guards{port}@localhost",
            "RABBITMQ_NODE_IP_ADDRESS": "127.0.0.1",
            "RABBITMQ_NODE_PORT": str(port),
            "RABBITMQ_DIST_PORT": str(free_port()),
            "RABBITMQ_MNESIA_BASE": f"{self.folder}/data",
            "RABBITMQ_LOG_BASE": f"{self.folder}/log",
            "RABBITMQ_ENABLED_PLUGINS_FILE": f"{self.folder}/plugins",
            "RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS": "-kernel inet_dist_use_interface {127,0,0,1} +sbwt none",
            "ERL_EPMD_ADDRESS": "127.0.0.1",
            "ERL_EPMD_PORT": str(free_port()),
        }

    def __enter__(self):
        # Debian's command on the PATH switches to the service's user and folders.
        folder = os.environ.get("RABBITMQ_BIN", "/usr/lib/rabbitmq/bin")
        self._environment["PATH"] = path = f"{folder}:{os.environ['PATH']}"
        program = shutil.which("rabbitmq-server", path=path)
        assert program, "rabbitmq-server is not installed"
        # Erlang would otherwise start a port mapper that outlives it.
        self._processes = [
            subprocess.Popen([each], env=self._environment, stdout=subprocess.DEVNULL, start_new_session=True)
            for each in ("epmd", program)
        ]
        try:
            wait_until(self._answers, 120, 0.3)
        except BaseException:
            self.__exit__()
            raise
        return self

    def connect(self):
        import pika

        return pika.BlockingConnection(pika.URLParameters(self.url))

    def _answers(self):
        import pika

        try:
            self.connect().close()
        except pika.exceptions.AMQPConnectionError:
            return False
        return True

    def __exit__(self, *exception):
        for process in self._processes:
            os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        shutil.rmtree(self.folder, ignore_errors=True)


def _is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


class SqsServer:
    """moto, which answers as SQS does."""

    def __init__(self):
        self.port = free_port()
        #: For boto3. With all of these given, it looks nowhere else.
        self.options = {
            "endpoint_url": f"http://127.0.0.1:{self.port}",
            "region_name": "us-east-1",
            "aws_access_key_id": "testing",
            "aws_secret_access_key": "testing",
        }

    def __enter__(self):
        command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(self.port)]
        environment = os.environ | {"AWS_EC2_METADATA_DISABLED": "true"}
        self._process = subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        wait_until(lambda: self._process.poll() is not None or _is_listening(self.port), 60)
        assert self._process.poll() is None, "moto exited"
        return self

    def __exit__(self, *exception):
        self._process.kill()
        self._process.wait()


class PostgresServer:
    def __init__(self):
        self.port, self.folder = free_port(), tempfile.mkdtemp(prefix="guards-postgres-")
        self.url = f"postgresql://postgres@127.0.0.1:{self.port}/postgres"

    def __enter__(self):
        # Debian keeps these programs off the PATH.
        path = os.pathsep.join([os.environ["PATH"], *glob.glob("/usr/lib/postgresql/*/bin")])
        assert shutil.which("initdb", path=path), "PostgreSQL is not installed"
        options = {"env": {"PATH": path}, "cwd": self.folder, "stdout": subprocess.DEVNULL}
        if os.getuid() == 0:
            # It refuses to run as root.
            shutil.chown(self.folder, options.setdefault("user", "nobody"))
        subprocess.run(["initdb", "-D", "data", "-U", "postgres", "-A", "trust", "--no-sync"], check=True, **options)
        command = ["postgres", "-D", "data", "-h", "127.0.0.1", "-p", str(self.port), "-k", "", "-F"]
        self._process = subprocess.Popen(command, **options)
        wait_until(self._answers)
        return self

    def execute(self, statement):
        import psycopg2

        with closing(psycopg2.connect(self.url)) as connection, connection, connection.cursor() as cursor:
            cursor.execute(statement)
            return cursor.description and cursor.fetchall()

    def _answers(self):
        import psycopg2

        assert self._process.poll() is None, "the server exited"
        with suppress(psycopg2.OperationalError):
            return self.execute("SELECT 1")

    def __exit__(self, *exception):
        self._process.send_signal(signal.SIGQUIT)
        self._process.wait()
        shutil.rmtree(self.folder, ignore_errors=True)
