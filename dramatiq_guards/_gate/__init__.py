"""One gate a broker: it gathers a message's claims, asks the store, and acts on the answer."""

from .dispatcher import send_back
from .execution import settle
from .gate import Gate
from .guard import Guard, gate_of
from .plan import Demand, Judgement

__all__ = ["Demand", "Gate", "Guard", "Judgement", "gate_of", "send_back", "settle"]
