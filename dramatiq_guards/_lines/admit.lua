-- For a message in a thread's hands: starts it, puts it in line, or says what blocks it. If it is a waiter that this
-- token has taken, its grant is undone first.
-- See Admit in __init__.py. The body is the message.
local grants = require('grants')
local obstacles = require('obstacles')
local pauses = require('pauses')
local records = require('records')
local request = require('request')
local states = require('states')
local waiters = require('waiters')

local input, now = request.input, request.now
local arrival, unique = input.arrival, input.unique
local collapsing = unique and require('collapsing')

-- `won` has the keys at which a taken waiter has had its turn already.
local function start(asking, taken, won)
  local needs, waiter = records.needs_of(asking), asking
  if taken then
    local old_needs = records.needs_of(taken)
    if old_needs.ordered then require('orders').leave(taken, old_needs) end
    waiters.give_needs(taken, arrival.needs, taken.aside)
    if needs.ordered then require('orders').enter(taken, records.needs_of(taken)) end
    waiter, taken.lease.longest = taken, now + needs.time_limit
  end
  local grant = grants.take(waiter, needs, input.token, won, not arrival.ticket and request.warm_up)
  if unique then collapsing.on_start(unique, arrival, input.token) end
  return {answer = 'start', now = now, grant = grant}
end

local function waiting(waiter, blocked, expected_wait, is_free)
  if unique then collapsing.on_wait(unique, arrival, waiter) end
  local result = {answer = 'waiting', now = now, blocked = blocked, expected_wait = expected_wait}
  result.ticket, result.free = waiter.ticket, is_free
  return result
end

-- Whatever its policies and attempts, a message waits at no cost for its unique key, for its turn at the threads, and
-- for the end of an operator's pause.
local function wait_or_refuse(found)
  local blocked, may_wait = {}, {}
  for _, key in ipairs(input.wait_for) do may_wait[key] = true end
  local is_allowed, is_free, is_halted = true, found[1].claim.kind == 'threads', false
  for _, obstacle in ipairs(found) do
    local key = obstacle.claim.key
    if states.of(key).damaged then return {answer = 'damaged', now = now, blocked = {key}} end
    if obstacle.claim.kind ~= 'threads' or is_free then blocked[#blocked + 1] = key end
    is_allowed = is_allowed and (may_wait[key] or obstacle.claim.kind == 'threads')
    is_free, is_halted = is_free or (unique and unique.key == key), is_halted or pauses.halted_until(key) > now
  end
  if not (is_allowed or is_free or is_halted) then return {answer = 'refused', now = now, blocked = blocked} end
  is_free = is_free or not is_allowed
  arrival.free = arrival.free or is_free or nil
  local waiter = waiters.receive(arrival, request.body(1))
  waiters.line_up(waiter)
  return waiting(waiter, blocked, obstacles.expected_wait(found[1]), is_free)
end

return request.once(function()
  local taken, name = waiters.find(arrival)
  -- The broker has delivered it twice, or its lease ended before this thread asked. The waiter stands for it.
  if taken and not (taken.lease and taken.lease.token == input.token) then
    return {answer = 'waiting', now = now, ticket = taken.ticket}
  end
  local won = taken and grants.undo(taken) or {}
  if unique then
    local answer, wake_at = collapsing.decide(unique, arrival, input.needs[arrival.needs], taken ~= nil)
    if answer == 'sleep' then
      arrival.free, arrival.deadline = true, nil
      local waiter = waiters.receive(arrival, request.body(1))
      waiters.sleep(waiter, unique.key, wake_at)
      return waiting(waiter, {unique.key}, wake_at - now, true)
    end
    if answer then return {answer = answer, now = now, blocked = {unique.key}} end
  end
  if arrival.deadline and now >= arrival.deadline then return {answer = 'expired', now = now} end
  local asking = {name = name, id = arrival.id, needs = arrival.needs, ticket = arrival.ticket or request.NEVER}
  asking.priority, asking.aside = arrival.priority or taken and taken.priority, taken and taken.aside
  local found = obstacles.all(asking, records.needs_of(asking), won)
  return found[1] and wait_or_refuse(found) or start(asking, taken, won)
end)
