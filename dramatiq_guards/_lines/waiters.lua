-- A waiter's life: it is made, waits, is taken, and is removed. records.lua lists its fields.
--
-- A waiter's name is a hash of its message's id. If another delivery of that message has that name, it adds its
-- origin, and is listed in the sorted set `twins`.
--
-- For operators, the sorted set `ages:<broker><actor>` has the waiters that are not taken, by ticket.
local placing = require('placing')
local ranks = require('ranks')
local records = require('records')
local request = require('request')
local timers = require('timers')

local prefix = request.line_prefix
-- `taken` has the name of each taken waiter, by the token of its run.
local waiters = {TAKEN = prefix .. 'taken'}
local NAME_LENGTH, BROKER_LENGTH = 14, 4

-- The waiter that the delivery with this `id` and `origin` has made, if any. Also returns the name for one.
function waiters.find(delivery)
  local name = string.sub(redis.sha1hex(delivery.id), 1, NAME_LENGTH)
  local first = records.waiters.get(name)
  if first and first.origin == delivery.origin then return first, name end
  local twin = records.waiters.get(name .. delivery.origin)
  return twin, (first or twin) and name .. delivery.origin or name
end

function waiters.taken_with(token)
  local name = redis.call('HGET', waiters.TAKEN, token)
  return name and records.waiters.get(name) or nil
end

local function list_as_waiting(waiter, needs, is_waiting)
  local actor = string.sub(needs.address, 1, BROKER_LENGTH) .. needs.actor
  records.count(records.BY_ACTOR, actor, is_waiting and 1 or -1)
  if is_waiting then
    redis.call('ZADD', prefix .. 'ages:' .. actor, waiter.ticket, waiter.name)
  else
    redis.call('ZREM', prefix .. 'ages:' .. actor, waiter.name)
  end
end

-- Takes a waiter out of its line, its sleep or its thread's hands. It is then 'loose'. Returns its needs.
function waiters.withdraw(waiter, keeps_orders)
  local needs = records.needs_of(waiter)
  local left_orders_at_start = waiter.state == 'taken' and not needs.ordered
  if waiter.state == 'taken' then
    redis.call('HDEL', waiters.TAKEN, waiter.lease.token)
    waiter.lease, waiter.grant = nil, nil
  else
    list_as_waiting(waiter, needs, false)
  end
  placing.lift(waiter, needs)
  if waiter.deadline then timers.clear(needs.address, timers.DEADLINE .. waiter.name) end
  if needs.orders[1] and not (keeps_orders or left_orders_at_start) then require('orders').leave(waiter, needs) end
  waiter.moves, waiter.yielded = nil, nil
  return records.needs_of(waiter)
end

local function count(waiter, change)
  records.count(records.BY_NEEDS, waiter.needs, change)
  records.count(records.BY_ADDRESS, records.needs_of(waiter).address, change)
end

-- For a waiter that is in no line and no order. With `aside`, only workers that have its actor will take it.
function waiters.give_needs(waiter, needs_name, aside)
  if waiter.needs then count(waiter, -1) end
  records.edit(waiter).needs, waiter.aside = needs_name, aside or nil
  count(waiter, 1)
  local actor = aside and records.needs_of(waiter).actor
  if actor then require('notices').post_stop('aside', actor, actor, request.NEVER) end
end

-- Makes the arrival's waiter, or withdraws the one that it has. That is then loose, and has this body.
function waiters.receive(arrival, body)
  local ticket = arrival.ticket or arrival.started and ranks.ticket_at(arrival.started)
  local waiter, name = waiters.find(arrival)
  if waiter then
    waiters.withdraw(waiter)
  else
    waiter = records.waiters.add({name = name, id = arrival.id, origin = arrival.origin, state = 'loose'})
    waiter.copied = arrival.copied
    if #name > NAME_LENGTH then redis.call('ZADD', prefix .. 'twins', '0', name) end
  end
  waiter.first_waited, waiter.ticket = arrival.first_waited, ticket or ranks.new_ticket()
  waiter.free, waiter.deadline, waiter.priority = arrival.free, arrival.deadline, arrival.priority or waiter.priority
  if arrival.needs then waiters.give_needs(waiter, arrival.needs) end
  redis.call('HSET', records.BODIES, name, body)
  if waiter.copied and not waiter.shown then require('old_workers').show(waiter) end
  return waiter
end

-- Puts a loose waiter in line, at the place that its ticket gives it.
function waiters.line_up(waiter)
  local needs = records.needs_of(waiter)
  list_as_waiting(waiter, needs, true)
  if waiter.deadline then timers.advance(needs.address, timers.DEADLINE .. waiter.name, waiter.deadline) end
  if needs.orders[1] then require('orders').enter(waiter, needs) end
  placing.place(waiter)
end

-- Keeps a loose waiter in no line until a time. Only an `overlap_ordered` one keeps its place at its locks.
function waiters.sleep(waiter, key, wake_at)
  local needs = records.needs_of(waiter)
  list_as_waiting(waiter, needs, true)
  if needs.ordered then require('orders').enter(waiter, needs) end
  if waiter.deadline then timers.advance(needs.address, timers.DEADLINE .. waiter.name, waiter.deadline) end
  placing.move(waiter, needs, 'asleep', key)
  timers.advance(needs.address, timers.WAITER .. waiter.name, wake_at)
end

-- Has a worker take it now, to ask like a newcomer.
function waiters.wake(waiter, key)
  waiters.withdraw(waiter)
  waiters.sleep(waiter, key, request.now)
end

function waiters.remove(waiter)
  waiters.withdraw(waiter)
  count(waiter, -1)
  records.waiters.remove(waiter)
  if waiter.shown then require('old_workers').hide(waiter) end
  redis.call('HDEL', records.BODIES, waiter.name)
  if #waiter.name > NAME_LENGTH then redis.call('ZREM', prefix .. 'twins', waiter.name) end
end

return waiters
