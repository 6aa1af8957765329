"""One gate a broker: it gathers a message's claims, asks the store, and acts on the answer."""

from .attempts import max_retries
from .dispatcher import send_back
from .execution import settle
from .gate import Gate
from .guard import Guard, gate_of
from .plan import Demand, Judgement, Plan

__all__ = ["Demand", "Gate", "Guard", "Judgement", "Plan", "gate_of", "max_retries", "send_back", "settle"]
