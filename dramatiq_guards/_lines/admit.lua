-- Starts a message, puts it in line, or says what blocks it. If the message is a waiter that this token has taken,
-- its grant is undone first.
-- Input:  token, needs, arrival, addresses, unique, and wait_for: the keys that it may wait for.
--         The body is the message
-- Reply:  verdict (start, waiting, refused, expired, damaged, collapsed or requeue), now, grant, blocked, id,
--         ticket, expected_wait
local blocks = require('blocks')
local claims = require('claims')
local places = require('places')
local reply = require('reply')
local request = require('request')
local states = require('states')
local waiters = require('waiters')

local input, now = request.input, request.now
local needs, arrival = input.needs, input.arrival
local unique = input.unique
local collapsing = unique and require('collapsing')

-- `won` has the keys of the grant that was undone. The waiter has had its turn at those, and was charged for it.
local function start(waiter, won)
  for _, claim in ipairs(needs.claims) do
    local use_turn = claims.keeps_order(claim) and require('lock_ranks').use_turn_at or places.use_turn
    if not won[claim.key] then use_turn(claim, needs) end
  end
  local starter = {token = input.token, time_limit = needs.time_limit, tenant = needs.tenant}
  starter.warm_up = not arrival.ticket and request.warm_up
  local grant = claims.take(needs.claims, starter)
  if waiter then
    waiter.lease.longest = now + needs.time_limit
    require('grants').save(waiter, needs.claims, grant)
  end
  if unique then collapsing.on_start(unique, arrival, input.token) end
  return {verdict = 'start', now = now, grant = grant}
end

local function wait_or_refuse(found)
  local result, may_wait = {verdict = 'refused', now = now, blocked = {}}, {}
  for _, key in ipairs(input.wait_for or {}) do may_wait[key] = true end
  local waits, waits_for_unique = true, false
  for index, block in ipairs(found) do
    local key = block.claim.key
    if states.of(key).damaged then return {verdict = 'damaged', now = now, blocked = {key}} end
    result.blocked[index], waits = key, waits and may_wait[key]
    waits_for_unique = waits_for_unique or (unique and unique.key == key)
  end
  -- A message always waits for its unique key, whatever its other guards' policies are.
  if not (waits or waits_for_unique) then return result end
  local waiter = waiters.receive(arrival, request.body(1))
  waiters.join(waiter, needs)
  if unique then collapsing.on_wait(unique, arrival, waiter) end
  result.verdict, result.id, result.ticket = 'waiting', waiter.id, waiter.ticket
  result.expected_wait = blocks.expected_wait(found[1])
  return result
end

local function sleep(key, wake_at)
  local waiter = waiters.receive(arrival, request.body(1))
  waiter.other_keys = {}
  for index, claim in ipairs(needs.claims) do waiter.other_keys[index] = claim.key end
  waiters.sleep(waiter, key, wake_at)
  if unique then collapsing.on_wait(unique, arrival, waiter) end
  local result = {verdict = 'waiting', now = now, blocked = {key}, expected_wait = wake_at - now}
  result.id, result.ticket = waiter.id, waiter.ticket
  return result
end

return reply.once(function()
  local taken, won = waiters.find(arrival), {}
  -- The broker has delivered it twice, or its lease ended before this thread asked. The waiter stands for it.
  if taken and not (taken.lease and taken.lease.token == input.token) then
    return {verdict = 'waiting', now = now, id = taken.id, ticket = taken.ticket}
  end
  for _, claim in ipairs(taken and require('grants').undo(taken) or {}) do won[claim.key] = true end
  if unique then
    local answer, wake_at = collapsing.decide(unique, arrival, needs, taken ~= nil)
    if answer == 'sleep' then return sleep(unique.key, wake_at) end
    if answer then return {verdict = answer, now = now, blocked = {unique.key}} end
    needs.priority = arrival.priority or needs.priority
  end
  if needs.deadline and now >= needs.deadline then return {verdict = 'expired', now = now} end
  local found = blocks.of(needs, arrival.ticket, won)
  return found[1] and wait_or_refuse(found) or start(taken, won)
end)
