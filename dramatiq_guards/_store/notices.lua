-- The starts and ends of overrides, and long stops. They wait in the list `notices` until one worker takes and
-- logs them.
local overrides = require('overrides')
local request = require('request')

local NOTICES, MOST_KEPT = request.line_prefix .. 'notices', 100
local notices = {}

local function add(notice)
  redis.call('RPUSH', NOTICES, cjson.encode(notice))
  redis.call('LTRIM', NOTICES, -MOST_KEPT, -1)
end

function notices.post(event, key, record)
  local duration = event == 'set' and record.ends and record.ends - request.now or nil
  add({event = event, key = key, value = record.value, original = record.original, duration = duration})
end

-- Tells of a stop, unless one of the same `name` has not ended yet. One with no end is told once an hour.
function notices.post_stop(event, key, name, ends)
  local duration = ends < request.NEVER and math.ceil(ends - request.now) or nil
  if redis.call('SET', request.line_prefix .. 'stopped:' .. name, 1, 'NX', 'PX', duration or 3600000) then
    add({event = event, key = key, duration = duration})
  end
end

-- Removes the key's override. Returns whether it was still in force.
function notices.end_override(key)
  local stored = redis.call('HGET', overrides.RECORDS, key)
  redis.call('ZREM', overrides.ENDS, key)
  if not stored then return false end
  redis.call('HDEL', overrides.RECORDS, key)
  local record = cjson.decode(stored)
  local was_in_force = (record.ends or request.NEVER) > request.now
  -- A key falls back to its whole limiter's override, if there is one.
  local wider = overrides.on(key)[1]
  if wider then record.original = wider.value end
  notices.post(was_in_force and 'unset' or 'expired', key, record)
  return was_in_force
end

-- Clears away the overrides and pauses whose time is up, and returns the notices.
function notices.take()
  redis.call('ZREMRANGEBYSCORE', overrides.PAUSED_SCOPES, '-inf', request.now)
  redis.call('ZREMRANGEBYSCORE', request.prefix .. 'paused', '-inf', request.now)
  for _, key in ipairs(redis.call('ZRANGEBYSCORE', overrides.ENDS, '-inf', request.now, 'LIMIT', 0, MOST_KEPT)) do
    notices.end_override(key)
  end
  local taken = redis.call('LRANGE', NOTICES, 0, -1)
  for index, stored in ipairs(taken) do taken[index] = cjson.decode(stored) end
  if taken[1] then redis.call('DEL', NOTICES) end
  return taken
end

return notices
