-- Puts messages that have no thread in line, or to sleep.
-- See Join in __init__.py. The bodies are the messages.
local obstacles = require('obstacles')
local records = require('records')
local request = require('request')
local states = require('states')
local waiters = require('waiters')

local now = request.now
-- By needs. What blocks one new message blocks the next that needs the same.
local found_for = {}

local function obstacles_of(arrival)
  if not found_for[arrival.needs] then
    local asking = {name = '', needs = arrival.needs, ticket = request.NEVER}
    found_for[arrival.needs] = obstacles.all(asking, records.needs_of(asking), {})
  end
  return found_for[arrival.needs]
end

-- A thread deals with a message that can start, unless it is to take turns for one. So it does with anything unusual.
local function join_if_blocked(arrival, body)
  local known = waiters.find(arrival)
  if known then return {ticket = known.ticket} end
  local found, blocked = obstacles_of(arrival), {}
  for _, obstacle in ipairs(found) do
    if states.of(obstacle.claim.key).damaged then return {} end
    if obstacle.claim.kind ~= 'threads' then blocked[#blocked + 1] = obstacle.claim.key end
  end
  if (arrival.deadline or request.NEVER) <= now or not (found[1] or records.needs_of(arrival).fair) then return {} end
  arrival.free = arrival.free or not blocked[1] or nil
  local waiter = waiters.receive(arrival, body)
  waiters.line_up(waiter)
  local expected_wait = blocked[1] and obstacles.expected_wait(found[1])
  return {ticket = waiter.ticket, blocked = request.list(blocked), expected_wait = expected_wait}
end

local function join(arrival, body)
  local taken = waiters.find(arrival)
  local is_ours = taken and taken.lease and taken.lease.token == arrival.taken_with
  -- Its lease has lapsed, or it was delivered twice. So it is in its place, or in another thread's hands.
  if arrival.taken_with and not is_ours and (taken or not arrival.needs) then
    return {ticket = taken and taken.ticket}
  end
  if is_ours and arrival.unused then require('grants').undo(taken) end
  local waiter = waiters.receive(arrival, body)
  if arrival.sleep then
    local needs = records.needs_of(waiter)
    waiters.sleep(waiter, arrival.sleep_key or needs.orders[1] or needs.claims[1].key, now + arrival.sleep)
  else
    waiters.line_up(waiter)
  end
  return {ticket = waiter.ticket}
end

return request.once(function()
  local joined = {}
  for index, arrival in ipairs(request.input.arrivals) do
    joined[index] = (arrival.if_blocked and join_if_blocked or join)(arrival, request.body(index))
  end
  return joined
end)
