-- Moves the waiters of format 1 into format 2. Workers of format 1 may still be running, so each waiter
-- leaves their records as their own scripts would have left them.
-- Input:  step, which is one of
--           list  with a cursor.  Reply: cursor, and rows, each with ticket and id
--           read  with an id.     Reply: the message, if the store has it
--           move  with an id, and for a message its arrival and needs
local copies = require('copies')
local records = require('records')
local reply = require('reply')
local request = require('request')
local states = require('states')
local waiters = require('waiters')

local input, old = request.input, request.shared_prefix

-- A waiter of format 1 is a line of JSON, and then the message if the store has it.
local function parse(stored)
  local split = string.find(stored, '\n', 1, true)
  return cjson.decode(split and string.sub(stored, 1, split - 1) or stored), split and string.sub(stored, split + 1)
end

local function wake(key)
  redis.call('ZREM', old .. 'due', 'key:' .. key)
  if redis.call('EXISTS', old .. 'line:' .. key) == 1 then
    redis.call('ZADD', old .. 'due', request.now, 'key:' .. key)
  end
end

local function leave_lane(waiter, lane)
  lane.waiters, lane.awaited = lane.waiters - 1, lane.awaited - (waiter.awaited and 1 or 0)
  if lane.waiters > 0 then return redis.call('HSET', old .. 'lanes', lane.id, cjson.encode(lane)) end
  for key in pairs(lane.lines) do
    redis.call('ZREM', old .. 'line:' .. key, lane.id)
    wake(key)
  end
  redis.call('ZREM', old .. 'due', 'lane:' .. lane.id)
  redis.call('HDEL', old .. 'lanes', lane.id)
end

local function forget(id, waiter)
  local stored_lane = waiter.lane and redis.call('HGET', old .. 'lanes', waiter.lane)
  local lane = stored_lane and cjson.decode(stored_lane) or nil
  local key = waiter.state == 'behind' and waiter.lock or waiter.at
  if waiter.state == 'lane' then
    key = lane and lane.at or waiter.lock
    redis.call('ZREM', old .. 'lane:' .. waiter.lane, id)
  end
  if waiter.state == 'booked' then redis.call('ZREM', old .. 'booked:' .. key, id) end
  records.count(records.BY_KEY, key, -1)
  records.count(records.BY_ACTOR, waiter.actor or lane and lane.actor, -1)
  for reserved_key in pairs(waiter.reserved or {}) do states.edit(reserved_key).reserved = nil end
  if waiter.lock then
    redis.call('ZREM', old .. 'line:' .. waiter.lock, id)
    wake(waiter.lock)
  end
  -- Format 1 gave a state no expiry while it had a line. Saving it has it swept once it is idle.
  if key then states.edit(key) end
  if lane then leave_lane(waiter, lane) end
  redis.call('ZREM', old .. 'due', 'waiter:' .. id)
  redis.call('HDEL', old .. 'waiters', id)
end

local steps = {}

function steps.list()
  local page, rows = redis.call('HSCAN', old .. 'waiters', input.cursor, 'COUNT', 20), {}
  for index = 1, #page[2], 2 do rows[#rows + 1] = {parse(page[2][index + 1]).ticket, page[2][index]} end
  return reply.with({cursor = tostring(page[1]), rows = reply.list(rows)})
end

function steps.read()
  local stored = redis.call('HGET', old .. 'waiters', input.id)
  return {reply.with({}), stored and select(2, parse(stored)) or ''}
end

function steps.move()
  local stored = redis.call('HGET', old .. 'waiters', input.id)
  if not stored then return reply.with({}) end
  local waiter, body = parse(stored)
  local due = tonumber(redis.call('ZSCORE', old .. 'due', 'waiter:' .. input.id)) or request.now
  -- An old worker is sending it to the broker, or it has changed since it was read. A later round moves it.
  local is_leaving = body and waiter.state == 'called' and due > request.now
  if is_leaving or (body and not input.arrival) then return reply.with({}) end
  forget(input.id, waiter)
  if waiter.state == 'purged' then copies.spend(input.id) end
  if body then
    input.arrival.ticket = waiter.ticket
    local moved = waiters.receive(input.arrival, body)
    if waiter.timed then
      waiters.sleep(moved, waiter.at, due)
    else
      waiters.join(moved, input.needs)
    end
  end
  return reply.with({})
end

return steps[input.step]()
