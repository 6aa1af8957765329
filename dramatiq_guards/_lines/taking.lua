-- Finding the best waiter that a thread can start now, by serving the timers that are due.
local grants = require('grants')
local leases = require('leases')
local lines = require('lines')
local places = require('places')
local pools = require('pools')
local records = require('records')
local request = require('request')
local timers = require('timers')
local waiters = require('waiters')

local now, input = request.now, request.input
local taking = {}

-- Keeps a script short. The worker asks again if timers are still due.
local MOST_TIMERS = 20

local taken_id

-- Each of these returns a waiter that could be handed out, and whether it is in its turn.

local function serve_waiter(id)
  local waiter = records.waiters.get(id)
  if not waiter then return nil end
  -- Its sleep has ended, or its deadline has come.
  if waiter.state ~= 'taken' then return waiter, false end
  local ends = leases.end_of(waiter.lease)
  if ends > now then timers.set(waiter.address, timers.WAITER .. id, ends) else grants.put_back(waiter) end
end

local function serve_lane(id)
  local lane = records.lanes.get(id)
  return lane and waiters.advance(lane, true), true
end

local function serve_line(key, address)
  local entry = lines.heads(key)[address]
  if not entry then return nil end
  local mark, id = lines.parse(entry)
  if mark == lines.WAITER then
    local waiter = records.waiters.get(id)
    if waiter and (waiter.state == 'behind' or (waiter.state == 'lane' and waiters.lane_of(waiter))) then
      return waiters.serve_at_lock(waiter, key), true
    end
  else
    local lane = records.lanes.get(id)
    if lane and lane.places[key] and lane.places[key].entry == entry then
      return not places.catch_up(lane, key) and waiters.advance(lane, true), true
    end
  end
  -- The record that it stands for was deleted.
  lines.remove(key, address, entry)
end

local SERVE = {[timers.WAITER] = serve_waiter, [timers.LANE] = serve_lane, [timers.KEY] = serve_line}

-- The first timer of the address with the best priority that is due. Also returns every address's first time.
local function next_timer()
  local best, due_in = nil, {}
  for index, address in ipairs(input.addresses) do
    local name, at = timers.first(address)
    local priority = input.priorities[index]
    due_in[index] = (at or request.NEVER) - now
    if at and at <= now and (not best or priority < best.priority or (priority == best.priority and at < best.at)) then
      best = {address = address, name = name, at = at, priority = priority}
    end
  end
  return best, due_in
end

-- Returns the waiter that was taken, if any, and how soon each address is next due.
--
-- A take sets timers for now, on the lines that the waiter has left. Those are served too, until one finds a
-- `next_waiter` that could start: otherwise a thread would make a round trip only to learn that none can.
function taking.take()
  local taken, next_waiter
  local timer, due_in = next_timer()
  for _ = 1, MOST_TIMERS do
    if not timer or next_waiter or (taken and timer.at < now) then break end
    timers.clear(timer.address, timer.name, timer.at)
    local waiter, in_turn = SERVE[string.sub(timer.name, 1, 1)](string.sub(timer.name, 2), timer.address)
    if waiter and taken then
      -- It stays in line, for another thread.
      next_waiter = waiter
      timers.advance(timer.address, timer.name, now)
    elseif waiter then
      taken_id, taken, next_waiter = waiter.id, grants.hand_out(waiter, input.token, in_turn)
    end
    timer, due_in = next_timer()
  end
  -- If this process has no thread for what is left, other pools need not wait for it (see pools.lua).
  if taken and timer and not input.has_free_thread then
    timers.backdate(timer.address, timer.name, now - pools.BUSY_AFTER)
  end
  return {taken = taken, due_in = due_in[1] and due_in}
end

-- The answer, and beside it the taken message, which JSON could not carry.
function taking.with_body(answer)
  if request.repeated then taken_id = redis.call('HGET', records.TAKEN, input.token) end
  return {answer, taken_id and redis.call('GET', records.body_name(taken_id)) or ''}
end

return taking
