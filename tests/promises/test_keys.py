"""Values that mean the same give the same key."""

from enum import Enum, IntEnum
from typing import NamedTuple

import dramatiq
import pytest

from dramatiq_guards import Limit


class Text(str, Enum):
    CRM = "sales"


class Plain(Enum):
    sales = 1


class Number(IntEnum):
    SEVEN = 7


class Pair(NamedTuple):
    kind: object
    number: int


def keys_of(guards, actor, **message):
    """The keys that the store has after two messages, of which a limit of 1/hour holds one."""
    for _ in range(2):
        actor.send_with_options(**message)
    guards.run_due()
    return [row.key for row in guards.control.status()]


def declare(member=None, **options):
    return dramatiq.actor(lambda kind=member, kinds=(member,): None, actor_name="job", **options)


@pytest.mark.parametrize("member, text", [(Text.CRM, "sales"), (Plain.sales, "sales"), (Number.SEVEN, "7")])
@pytest.mark.parametrize("way", ["literal", "template", "field", "callable", "chosen", "message"])
def test_an_enum_as_by(start, member, text, way):
    guards = start()
    by = {"template": "{kind}", "field": "{kinds[0]}", "callable": lambda: member}.get(way, member)
    limit = Limit("1/hour", by=by)
    job = declare(member, rate_limit={"chosen": lambda: limit, "message": None}.get(way, limit))
    assert keys_of(guards, job, rate_limit=limit if way == "message" else None) == [f"@job:{text}"]


@pytest.mark.parametrize("member, text", [(Text.CRM, "sales"), (Plain.sales, "sales"), (Number.SEVEN, "7")])
@pytest.mark.parametrize("way", ["literal", "callable", "message"])
def test_an_enum_takes_the_same_lock_and_circuit_as_its_text(start, member, text, way):
    guards, held = start(), []
    key = {"literal": member, "callable": lambda: member, "message": "other"}[way]

    @dramatiq.actor(overlap_key=key, overlap_shared=True, exception_threshold=1, exception_key=key)
    def job():
        held.extend(row.key for row in guards.control.status())
        raise OSError

    job.send_with_options(**{"overlap_key": member, "exception_key": member} if way == "message" else {})
    guards.run_due()
    assert held == [text]
    assert {event.key for event in guards.events if event.guard == "ThrottlesExceptions"} == {text}


@pytest.mark.parametrize(
    "value, text",
    [
        ((Text.CRM, Number.SEVEN), "('sales', 7)"),
        ([(Plain.sales,)], "[('sales',)]"),
        (Pair(Text.CRM, 7), "Pair(kind='sales', number=7)"),
        ({"b", Text.CRM, "a"}, "['a', 'b', 'sales']"),
        ({"b": Text.CRM, "a": 1}, "{'a': 1, 'b': 'sales'}"),
    ],
)
@pytest.mark.parametrize("by", ["{kind}", lambda kind: kind], ids=["template", "callable"])
def test_enums_and_order_inside_a_collection(start, value, text, by):
    guards = start()
    assert keys_of(guards, declare(value, rate_limit=Limit("1/hour", by=by))) == [f"@job:{text}"]


@pytest.mark.parametrize(
    "by, text",
    [
        ("{rest[1]}", "c"),
        ("{extra[size]}-{size}-{flag}", "9-9-False"),
        (lambda **all: sorted(all.items()), "[('first', 'a'), ('flag', False), ('size', 9)]"),
        (lambda *unused, first, other="usual": f"{first} {other}", "a usual"),
    ],
)
def test_a_key_reads_parameters_of_every_kind(start, by, text):
    guards, limit = start(), Limit("1/hour", by=by)
    job = dramatiq.actor(lambda first, *rest, flag=False, **extra: None, actor_name="job", rate_limit=limit)
    assert keys_of(guards, job, args=("a", "b", "c"), kwargs={"size": 9}) == [f"@job:{text}"]


def test_a_message_that_lacks_its_keys_argument_fails_and_names_it(start):
    guards = start()
    dramatiq.actor(lambda shop: None, actor_name="job", overlap_key="{shop}", max_retries=0).send()
    with pytest.raises(TypeError, match="has no argument 'shop'"):
        guards.join()


def test_a_template_can_still_read_an_enums_name(start):
    guards = start()
    assert keys_of(guards, declare(Text.CRM, rate_limit=Limit("1/hour", by="{kind.name}"))) == ["@job:CRM"]


@pytest.mark.parametrize("defined", ["sales", Text.CRM, Plain.sales])
@pytest.mark.parametrize("member", [Text.CRM, Plain.sales])
@pytest.mark.parametrize("way", ["actor", "list", "callable", "message"])
def test_an_enum_as_a_limiters_name(start, defined, member, way):
    guards = start(limiters={defined: "1/hour"})
    job = declare(rate_limit={"actor": member, "list": [member], "callable": lambda: member}.get(way))
    assert keys_of(guards, job, rate_limit=member if way == "message" else None) == ["sales"]
