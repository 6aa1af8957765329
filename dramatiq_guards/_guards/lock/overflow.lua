-- The holders that a key's state has no room for, so that a start need not read them all. The hash `leases:<key>`
-- has each one's lease by its token, and the sorted set `lease-ends:<key>` has the tokens by when those end.
--
-- Workers of 0.2.0 count only the holders in the state, so they are shown a pause while there are others.
-- The state's field `overflow` has:
--   key        the key
--   first_end  none of these leases ends before then, so they need no look
--   shown      the pause that is shown. A stored `paused` that is later is a real one
--   paused     otherwise, the real one, if any
local leases = require('leases')
local request = require('request')

local now, NEVER = request.now, request.NEVER
local overflow = {}

local function names_of(key)
  return request.shared_prefix .. 'leases:' .. key, request.shared_prefix .. 'lease-ends:' .. key
end

function overflow.get(key, token)
  local stored = redis.call('HGET', names_of(key), token)
  return stored and cjson.decode(stored)
end

function overflow.put(key, state, token, lease)
  local by_token, by_end = names_of(key)
  if not state.overflow then
    -- A worker of 0.2.0 removes a state without these.
    redis.call('UNLINK', by_token, by_end)
    state.overflow = {key = key, first_end = NEVER, shown = 0}
  end
  local record = state.overflow
  record.first_end = math.min(record.first_end, lease.ends)
  -- A stalled worker keeps a lease past its end, and a worker of 0.2.0 cannot tell that it has.
  record.shown = math.max(record.shown, lease.ends, math.min(lease.longest, lease.cap or NEVER, NEVER - 1))
  redis.call('HSET', by_token, token, cjson.encode(lease))
  redis.call('ZADD', by_end, lease.ends, token)
end

function overflow.remove(key, state, token)
  local by_token, by_end = names_of(key)
  redis.call('HDEL', by_token, token)
  redis.call('ZREM', by_end, token)
  if redis.call('EXISTS', by_end) == 0 then state.overflow = nil end
end

-- Returns the tokens whose leases have ended, and when the first of the others will.
local function ended(record)
  if record.first_end > now then return {}, record.first_end end
  local _, by_end = names_of(record.key)
  local tokens = {}
  local first_end = tonumber(redis.call('ZRANGEBYSCORE', by_end, now + 1, '+inf', 'WITHSCORES', 'LIMIT', 0, 1)[2])
  for _, token in ipairs(redis.call('ZRANGEBYSCORE', by_end, '-inf', now)) do
    local lease = overflow.get(record.key, token)
    local ends = lease and leases.end_of(lease) or now
    if ends > now then first_end = math.min(first_end or NEVER, ends) else tokens[#tokens + 1] = token end
  end
  return tokens, first_end
end

function overflow.count(record)
  local _, by_end = names_of(record.key)
  local tokens, first_end = ended(record)
  return redis.call('ZCARD', by_end) - #tokens, first_end or NEVER
end

-- For a store whose clock has stepped back. `shift` moves one lease's times.
function overflow.redate(state, shift)
  local key = state.overflow.key
  local stored = redis.call('HGETALL', (names_of(key)))
  state.overflow = nil
  for index = 1, #stored, 2 do overflow.put(key, state, stored[index], shift(cjson.decode(stored[index + 1]))) end
end

-- Leaves only a real pause in a state that has been read.
function overflow.hide_pause(state)
  if state.paused and state.paused <= state.overflow.shown then state.paused = state.overflow.paused end
end

-- Makes a state ready to be written: drops the leases that have ended, and shows the pause if any are left.
function overflow.prune(key, state)
  local record = state.overflow
  if record then
    local tokens, first_end = ended(record)
    for _, token in ipairs(tokens) do overflow.remove(key, state, token) end
    record.first_end, state.overflow = first_end, first_end and state.overflow
  end
  if not state.overflow then return redis.call('UNLINK', names_of(key)) end
  record.paused, state.paused = state.paused, math.max(state.paused or 0, record.shown)
end

return overflow
