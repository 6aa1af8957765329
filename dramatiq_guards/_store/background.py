import threading

from .._config.events import logger


class Background:
    """A thread that takes steps until it is stopped, and survives any of them failing."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._woken = threading.Event()
        self._thread: threading.Thread | None = None
        self.stopping = False
        #: Held during a step, so that a test can take one itself.
        self.stepping = threading.Lock()

    def step(self) -> float:
        """Do what is due, and return the seconds until the next step."""
        raise NotImplementedError

    def wake(self) -> None:
        self._woken.set()

    def start(self) -> None:
        self.stopping = False
        self._thread = threading.Thread(target=self._run, name=f"dramatiq-guards-{self._name}", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        """Take one last step, in which ``stopping`` is true."""
        self.stopping = True
        self.wake()
        if self._thread:
            self._thread.join(timeout=10)

    def _run(self) -> None:
        last = False
        while not last:
            self._woken.clear()
            last = self.stopping
            try:
                with self.stepping:
                    pause = self.step()
            except Exception:
                logger.exception("The guards' %s failed, and will try again.", self._name)
                pause = 1
            if pause > 0 and not self.stopping:
                self._woken.wait(pause)
