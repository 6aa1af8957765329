-- A waiter's life: it joins, moves between its states, and is removed. records.lua lists its fields.
local ages = require('ages')
local lanes = require('lanes')
local places = require('places')
local ranks = require('ranks')
local records = require('records')
local request = require('request')
local timers = require('timers')

local now, prefix = request.now, request.prefix
local waiters = {}

-- Keeps a script short when many waiters of one lane have lost their locks, or their records.
local steps_left = 50

function waiters.lane_of(waiter)
  return waiter.lane and records.lanes.get(waiter.lane)
end

function waiters.taken_with(token)
  local id = redis.call('HGET', records.TAKEN, token)
  local waiter = id and records.waiters.get(id)
  return waiter and waiter.lease and waiter.lease.token == token and waiter or nil
end

-- The key that operators see it under.
function waiters.key_of(waiter)
  local lane = waiter.state == 'lane' and waiters.lane_of(waiter)
  return lane and lane.at or waiter.at
end

local function count(waiter, change)
  records.count(records.BY_KEY, waiters.key_of(waiter), change)
  records.count(records.BY_ACTOR, records.actor_of(waiter.address), change)
end

-- Changes its state, and the totals that count it. With no state it is nowhere, until the script moves it again.
function waiters.move(waiter, state, at)
  local was_waiting, is_waiting = waiter.state and waiter.state ~= 'taken', state and state ~= 'taken'
  if was_waiting then count(waiter, -1) end
  if is_waiting and not was_waiting then
    redis.call('ZADD', ages.name_of(waiter.address), '0', ages.entry_of(waiter))
  elseif was_waiting and not is_waiting then
    redis.call('ZREM', ages.name_of(waiter.address), ages.entry_of(waiter))
  end
  if waiter.state == 'lane' then redis.call('ZREM', lanes.members_of(waiter.lane), waiter.id) end
  waiter.state, waiter.at = state, at
  if state == 'lane' then redis.call('ZADD', lanes.members_of(waiter.lane), waiter.ticket, waiter.id) end
  if is_waiting then count(waiter, 1) end
  records.waiters.put(waiter)
end

-- The lane's oldest waiter. One that has lost its turn at a lock goes back to waiting for that.
function waiters.first_in(lane)
  while steps_left > 0 do
    local id = redis.call('ZRANGE', lanes.members_of(lane.id), '0', '0')[1]
    if not id then return nil end
    local waiter = records.waiters.get(id)
    if waiter and waiter.state == 'lane' and waiter.lane == lane.id then
      local lock = waiter.locks and require('lock_lines').obstacle(waiter)
      if not lock then return waiter end
      waiters.move(waiter, 'behind', lock)
    else
      redis.call('ZREM', lanes.members_of(lane.id), id)
    end
    steps_left = steps_left - 1
  end
  timers.advance(lane.address, timers.LANE .. lane.id, now)
end

-- Puts the lane where its first waiter must wait. Returns that waiter if it could start now. The lane then gets a
-- timer that is due, unless the caller is `taking` the waiter.
function waiters.advance(lane, taking)
  local waiter = waiters.first_in(lane)
  if not waiter then return lanes.leave_lines(lane) end
  local claim, at = lanes.obstacle(lane, waiter, true)
  if claim then return lanes.park(lane, waiter, claim, at) end
  if taking then return waiter end
  claim = lane.claims[1]
  for _, other in ipairs(lane.claims) do
    if other.key == lane.at then claim = other end
  end
  if claim then lanes.park(lane, waiter, claim, now) end
  -- A line's timer serves only its first entry.
  if not claim or lanes.may_deadlock(claim, waiter) then
    timers.advance(lane.address, timers.LANE .. lane.id, now)
  end
  return waiter
end

local function enter_lane(waiter, lane)
  waiters.move(waiter, 'lane')
  local is_first = redis.call('ZRANGE', lanes.members_of(lane.id), '0', '0')[1] == waiter.id
  if is_first or not next(lane.places) then waiters.advance(lane) end
end

-- Moves on a waiter that stands in the lines of locks. Returns it if it could start now.
function waiters.pass_locks(waiter, taking)
  local lock, lane = require('lock_lines').obstacle(waiter), waiters.lane_of(waiter)
  if lock then
    if waiter.at ~= lock then waiters.move(waiter, 'behind', lock) end
  elseif lane and lanes.obstacle(lane, waiter) then
    enter_lane(waiter, lane)
  else
    if not taking then timers.advance(waiter.address, timers.KEY .. waiter.locks[1].key, now) end
    return waiter
  end
end

-- For the first waiter in a lock's line. Returns it if it could start now.
function waiters.serve_at_lock(waiter, key)
  -- One that is in its lane has its turn at the lock, and waits for something else.
  if waiter.state == 'behind' and waiters.pass_locks(waiter, true) then return waiter end
  if require('lock_lines').may_deadlock(key, waiter) then places.wake_lanes(key) end
end

function waiters.sleep(waiter, key, wake_at)
  waiters.move(waiter, 'asleep', key)
  timers.set(waiter.address, timers.WAITER .. waiter.id, wake_at)
end

-- Puts a waiter in line, at the place that its rank gives it.
function waiters.line_up(waiter)
  local lane = waiters.lane_of(waiter)
  if not lane then return waiters.sleep(waiter, nil, now) end
  if waiter.deadline then timers.set(waiter.address, timers.WAITER .. waiter.id, waiter.deadline) end
  if not waiter.locks then return enter_lane(waiter, lane) end
  waiters.move(waiter, 'behind', waiter.locks[1].key)
  require('lock_lines').enter(waiter)
  waiters.pass_locks(waiter)
end

-- Takes a waiter out of wherever it is. It then has no state. Returns the next of its lane if that could start now.
function waiters.lift(waiter)
  local state = waiter.state
  waiters.move(waiter, nil)
  if state == 'taken' then
    redis.call('HDEL', records.TAKEN, waiter.lease.token)
    waiter.lease, waiter.granted = nil, nil
  end
  if state == 'taken' or state == 'asleep' or waiter.deadline then
    timers.clear(waiter.address, timers.WAITER .. waiter.id)
  end
  if waiter.locks and (state == 'behind' or state == 'lane') then require('lock_lines').leave(waiter) end
  local lane = state == 'lane' and waiters.lane_of(waiter)
  return lane and waiters.advance(lane)
end

-- Lifts it, and makes it forget what it needs.
function waiters.clear(waiter)
  waiters.lift(waiter)
  local lane = waiters.lane_of(waiter)
  if lane then lanes.disown(lane) end
  waiter.lane, waiter.locks, waiter.rank, waiter.seat = nil, nil, nil, nil
  waiter.costs, waiter.digest, waiter.deadline, waiter.other_keys = nil, nil, nil, nil
end

-- Takes it out of line, and has a worker take it now.
function waiters.wake(waiter, key)
  waiters.clear(waiter)
  waiters.sleep(waiter, key, now)
end

function waiters.remove(waiter)
  waiters.clear(waiter)
  records.waiters.remove(waiter)
  records.count(records.BY_ADDRESS, waiter.address, -1)
  redis.call('UNLINK', records.body_name(waiter.id))
end

-- The waiter that this delivery has made already, if any. Otherwise also returns a free id for it: the message's,
-- with the origin added if another delivery of that message has a waiter.
function waiters.find(arrival)
  local clash_id = arrival.id .. '~' .. arrival.origin
  local first = records.waiters.get(arrival.id)
  if first and first.origin == arrival.origin then return first end
  return records.waiters.get(clash_id), first and clash_id or arrival.id
end

-- Makes the delivery's waiter, or clears the one that it has. That then has this body, and no state.
function waiters.receive(arrival, body)
  local ticket = arrival.ticket or arrival.started and ranks.ticket_at(arrival.started) or ranks.new_ticket()
  local waiter, id = waiters.find(arrival)
  if waiter then
    waiters.clear(waiter)
  else
    waiter = records.waiters.put({id = id, origin = arrival.origin, address = arrival.address})
    waiter.copied = arrival.copied or nil
    if records.counted(records.BY_ADDRESS, waiter.address) == 0 then
      redis.call('HSET', prefix .. 'routes', waiter.address, arrival.route)
      redis.call('HSET', prefix .. 'served', waiter.address, now)
    end
    records.count(records.BY_ADDRESS, waiter.address, 1)
  end
  redis.call('SET', records.body_name(waiter.id), body)
  waiter.ticket = ticket
  return waiter
end

-- Gives a cleared waiter its needs, and puts it in line.
function waiters.join(waiter, needs)
  local parts = lanes.split(needs)
  waiter.lane, waiter.locks, waiter.costs = lanes.adopt(needs, parts).id, parts.locks, parts.costs
  waiter.digest, waiter.deadline = not parts.partial and needs.digest or nil, needs.deadline
  waiter.other_keys = parts.other_keys
  if waiter.locks then require('lock_lines').give_rank(waiter, needs) end
  waiters.line_up(waiter)
end

return waiters
