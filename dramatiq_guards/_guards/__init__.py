"""One folder a guard: the claims that its options make, and the Lua that takes them."""

from dramatiq import MessageProxy

from .._config.keys import KeyPattern
from .._config.parameters import Reader
from .._config.policies import DROP, WAIT, Policy, policy
from .._config.settings import Options
from .._lines.claims import Claim
from .kinds import Kind


class Demand:
    """One guard's part in one actor: it reads the actor's options once, and then gives each message's claims."""

    kind: Kind
    #: Whether a message may wait for it with no attempt left.
    spares_last_attempt = False

    def __init__(self, options: Options, release: str | None = None) -> None:
        self.policy: Reader[Policy] = options.reader(release, policy) if release else lambda message: WAIT
        #: The keys that it may claim, as far as is known before a message comes.
        self.key_patterns: set[KeyPattern] = set()
        #: The same keys' limits, where no callable chooses them. Operators change these with ``set``.
        self.declared: dict[KeyPattern, Claim] = {}
        self.always_waits = not release or options[release] is WAIT
        self.always_drops = bool(release and options[release] is DROP)
        self.may_wait = self.always_waits or callable(options[release or ""])

    def claims(self, message: MessageProxy) -> list[Claim]:
        raise NotImplementedError
