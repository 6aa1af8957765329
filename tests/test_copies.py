"""Safety copies, when the broker loses an acknowledgement, drops a connection, or delivers a copy again."""

import dramatiq
import pytest
from dramatiq.errors import ConnectionClosed
from support import wait_until

from dramatiq_guards._copies.keeper import Copies
from dramatiq_guards._worker.gate import find_gate

DELAY_QUEUE, WAITERS = "default.DQ", "{dramatiq-guards}:v3:waiters"


class Waiting:
    """One message that waits, with a safety copy that the worker holds."""

    def __init__(self, app, client):
        self.app, self.client, self.ran = app, client, []
        job = dramatiq.actor(lambda: self.ran.append("job"), actor_name="job", rate_limit="9/s")
        self.last = dramatiq.actor(lambda: self.ran.append("last"), actor_name="last")
        app.control.pause("@job")
        app.work(threads=1)
        job.send()
        wait_until(lambda: any(b"keeper" in record for record in client.hvals(WAITERS)))
        (self.copy_id,) = self.copies()

    def copies(self):
        return self.client.hkeys(f"dramatiq:{DELAY_QUEUE}.msgs")

    def deliver_the_copy_again(self):
        self.app.broker.do_requeue(DELAY_QUEUE, self.copy_id)

    def runs_so_far(self):
        """A delayed message follows everything that the delay queue and then the queue have."""
        self.last.send_with_options(delay=1)
        wait_until(lambda: "last" in self.ran)
        return self.ran[:-1]


@pytest.fixture
def waiting(on_redis, redis_server):
    return Waiting(on_redis(waiting="broker"), redis_server.client)


def test_a_copy_that_the_broker_delivers_to_its_keeper_again_stays_in_the_broker(waiting):
    waiting.deliver_the_copy_again()
    assert waiting.runs_so_far() == []
    assert waiting.copy_id in waiting.copies()


@pytest.mark.parametrize("fate", ["discarded", "sent on"])
def test_a_copy_whose_acknowledgement_is_lost_does_not_run_its_message_again(waiting, monkeypatch, fate):
    broker, lost = waiting.app.broker, []
    acknowledge = broker.do_ack

    def loses_one(queue_name, message_id):
        return (
            lost.append(message_id) if queue_name == DELAY_QUEUE and not lost else acknowledge(queue_name, message_id)
        )

    monkeypatch.setitem(vars(broker), "do_ack", loses_one)
    if fate == "discarded":
        waiting.app.control.resume("@job")
    else:
        waiting.client.delete(*waiting.client.keys("{dramatiq-guards}*"))
    wait_until(lambda: lost and waiting.ran)
    # Wait until the keeper has reported the copy. Before that, the store would remember it for a year.
    spent, in_an_hour = "{dramatiq-guards}:v2:spent", (waiting.client.time()[0] + 3600) * 1000
    wait_until(lambda: not waiting.client.zcount(spent, in_an_hour, "+inf"))
    waiting.deliver_the_copy_again()
    wait_until(lambda: not waiting.copies())
    assert waiting.runs_so_far() == ["job"]


def test_a_finished_message_is_not_repeated_if_the_store_is_lost_before_its_keeper_hears(waiting):
    waiting.client.execute_command("ACL", "SETUSER", "default", "-publish")
    waiting.app.control.resume("@job")
    wait_until(lambda: waiting.ran and not waiting.client.exists(WAITERS))
    waiting.client.delete(*waiting.client.keys("{dramatiq-guards}*"))
    wait_until(lambda: not waiting.copies())
    assert waiting.runs_so_far() == ["job"]


class RabbitLikeConsumer(dramatiq.Consumer):
    """The server takes its messages back when the connection closes, so there is nothing to requeue."""

    def __init__(self):
        self.is_closed, self.acknowledged = False, []

    def ack(self, message):
        if self.is_closed:
            raise ConnectionClosed("The connection is closed.")
        self.acknowledged.append(message)

    def requeue(self, messages):
        pass


def test_the_copies_of_a_broken_connection_are_kept_when_they_come_back(on_redis):
    broker = on_redis().broker
    copies = Copies(broker, find_gate(broker).runtime.placement)
    broken, new = RabbitLikeConsumer(), RabbitLikeConsumer()

    def copy_of(origin):
        options = {"guards": {"v": 2, "id": origin, "copy_of": origin}}
        return dramatiq.MessageProxy(dramatiq.Message(DELAY_QUEUE, "job", (), {}, options))

    assert copies.keeps(copy_of("ended"), broken) and copies.keeps(copy_of("waits"), broken)
    broken.is_closed = True
    copies.hear_spent("ended")
    copies.let_go(broken)
    assert copies.keeps(copy_of("waits"), new)
    assert new.acknowledged == []
