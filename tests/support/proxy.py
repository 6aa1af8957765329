"""A TCP proxy in front of a test's Redis, to count the guards' scripts and lose their replies."""

import contextlib
import socket
import socketserver
import threading
import time


class Proxy(socketserver.ThreadingTCPServer):
    daemon_threads = True

    def __init__(self, port):
        super().__init__(("127.0.0.1", 0), _Relay)
        self.upstream, self.url = ("127.0.0.1", port), f"redis://127.0.0.1:{self.server_address[1]}/0"
        #: Each script request, as it was sent.
        self.requests = []
        #: Given a request, whether its reply is lost.
        self.loses_reply = lambda request: False
        #: Given a reply, for how many seconds it is held back.
        self.delay_of_reply = lambda reply: 0
        self.relays = []
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def drop_silently(self):
        """Its connections so far carry nothing more, and neither end is told."""
        for relay in self.relays:
            relay.is_dropped = True

    def __exit__(self, *exception):
        self.shutdown()
        self.server_close()


class _Relay(socketserver.BaseRequestHandler):
    def handle(self):
        with socket.create_connection(self.server.upstream) as redis, contextlib.suppress(OSError):
            self.losing = self.is_dropped = False
            self.server.relays.append(self)
            threading.Thread(target=self._replies, args=(redis,), daemon=True).start()
            while request := self.request.recv(1 << 20):
                if self.is_dropped:
                    continue
                if b"EVALSHA" in request:
                    self.server.requests.append(request)
                    self.losing = self.server.loses_reply(request)
                redis.sendall(request)

    def _replies(self, redis):
        with contextlib.suppress(OSError):
            while (reply := redis.recv(1 << 20)) and not self.losing:
                time.sleep(self.server.delay_of_reply(reply))
                if not self.is_dropped:
                    self.request.sendall(reply)
            self.request.shutdown(socket.SHUT_RDWR)
