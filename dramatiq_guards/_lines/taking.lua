-- Finding the best waiters that threads can start now, by serving the timers that are due.
local grants = require('grants')
local groups = require('groups')
local leases = require('leases')
local placing = require('placing')
local records = require('records')
local request = require('request')
local timers = require('timers')
local waiters = require('waiters')

local now = request.now
local taking = {}

-- Keeps a script short. The worker asks again if timers are still due.
local SPARE_TIMERS = 20

-- Each of these returns a waiter that could be handed out, and whether it is in its turn.

local function serve_waiter(name, address)
  local waiter = records.waiters.get(name)
  local needs = waiter and records.needs_of(waiter)
  if not needs or needs.address ~= address then return nil end
  if waiter.state == 'asleep' and not needs.ordered then return waiter, false end
  if waiter.state ~= 'taken' then return placing.place(waiter, true) and waiter, true end
  local ends = leases.end_of(waiter.lease)
  if ends > now then return timers.advance(address, timers.WAITER .. name, ends) end
  waiters.withdraw(waiter)
  waiter.lapses = (waiter.lapses or 0) + 1
  waiters.line_up(waiter)
end

local function serve_deadline(name)
  return records.waiters.get(name), false
end

local function serve_line(key, address)
  local waiter = groups.front(key, address)
  return waiter and placing.place(waiter, true, true) and waiter, true
end

local SERVE = {[timers.WAITER] = serve_waiter, [timers.DEADLINE] = serve_deadline, [timers.LINE] = serve_line}

-- The address with the best priority that has a timer due, and that timer.
local function next_timer(addresses, priorities, next_due)
  local best, best_name, best_at
  for index in ipairs(addresses) do
    local name, at = next_due[index]()
    local priority = priorities[index]
    if name and (not best or priority < priorities[best] or (priority == priorities[best] and at < best_at)) then
      best, best_name, best_at = index, name, at
    end
  end
  return addresses[best], best_name
end

-- Hands out a waiter for each token, or as many as can start.
--
-- It serves timers until it finds one more that could: otherwise a thread would make a round trip only to learn
-- that none can.
function taking.take(addresses, priorities, tokens)
  local taken, next_due, most = {}, {}, 2 * #tokens + SPARE_TIMERS
  for index, address in ipairs(addresses) do next_due[index] = timers.due_at(address, most) end
  for _ = 1, most do
    local address, name = next_timer(addresses, priorities, next_due)
    if not name then break end
    timers.clear(address, name)
    local waiter, in_turn = SERVE[string.sub(name, 1, 1)](string.sub(name, 2), address)
    if waiter and #taken == #tokens then
      -- This process has no thread for it, so other pools need not wait for this one (see pools.lua).
      timers.advance(address, name, now - require('pools').BUSY_AFTER)
      break
    end
    if waiter then taken[#taken + 1] = grants.hand_out(waiter, tokens[#taken + 1], in_turn) end
  end
  return taken
end

return taking
