-- A key's state: one JSON record, read once and written once in a script. Its fields are:
--   paused      until when nothing may start
--   halted      the same, by an operator's pause. That holds a message whatever its policy is
--   counters    by rule, the quota used or the exceptions counted (see rate.lua)
--   holders     by token, the lease of each holder of a lock, or of a circuit's probe
--   overflow    is there if it has more holders than those (see overflow.lua)
--   opening     since when and why a circuit is open (see circuit_counts.lua)
--   remembered  the state is kept at least until then
--   saved       when it was last written
--   swept       whether the sorted set `idle` says when to look at it again
-- Each kind of claim describes the fields that it adds.
--
-- A state has no expiry, because a Redis that is short of memory may evict any key that has one.
local request = require('request')

local now, NEVER, shared_prefix = request.now, request.NEVER, request.shared_prefix
local IDLE = request.prefix .. 'idle'
local states = {IDLE = IDLE}
local loaded, edited, overflowed = {}, {}, {}

function states.log_of(key, rule_id)
  return shared_prefix .. 'log:' .. rule_id .. ':' .. key
end

-- The arithmetic raises an error on a field that is not a number.
local function parse(stored)
  local state = cjson.decode(stored)
  local sum = (state.paused or 0) + (state.open_until or 0) + (state.remembered or 0) + (state.saved or 0)
  if state.counters then
    for _, counter in pairs(state.counters) do sum = sum + counter.ends + counter.time + counter.amount end
  end
  if state.holders then
    for _, holder in pairs(state.holders) do sum = sum + holder.ends + holder.since end
  end
  if state.overflow then sum = sum + state.overflow.first_end + state.overflow.shown + #state.overflow.key end
  return type(state) == 'table' and sum and state
end

function states.of(key)
  local state = loaded[key]
  if state then return state end
  local stored = redis.pcall('GET', shared_prefix .. 'state:' .. key)
  if stored then
    local parsed, result = pcall(parse, stored)
    -- Nothing may start on a key whose quota or holders are unknown.
    state = parsed and result or {damaged = true, paused = NEVER}
    if state.overflow then
      overflowed[key] = true
      require('overflow').hide_pause(state)
    end
    if state.saved and state.saved > now + 1000 then
      require('clock_steps').follow(state)
      edited[key] = true
    end
  else
    state = {}
  end
  loaded[key] = state
  return state
end

function states.edit(key)
  edited[key] = true
  return states.of(key)
end

-- Drops the parts that have ended, and returns when the last of the others will.
local function prune(key, state)
  local ends = math.max(state.paused or 0, state.remembered or 0)
  if state.counters then
    for id, counter in pairs(state.counters) do
      if counter.ends > now then
        ends = math.max(ends, counter.ends)
      else
        state.counters[id] = nil
        redis.call('DEL', states.log_of(key, id))
      end
    end
  end
  if state.holders then
    for token, holder in pairs(state.holders) do
      local lease_end = require('leases').end_of(holder)
      if lease_end > now then ends = math.max(ends, lease_end) else state.holders[token] = nil end
    end
  end
  if state.overflow or overflowed[key] then
    require('overflow').prune(key, state)
    if state.overflow then ends = math.max(ends, now + request.lease) end
  end
  if state.open_until then
    -- Messages that wait for an open circuit must not all rush in because it was forgotten.
    local has_line = redis.call('EXISTS', request.line_prefix .. 'line:' .. key, request.prefix .. 'lines:' .. key) > 0
    if has_line then ends = math.max(ends, now + request.lease) end
    redis.call('ZADD', shared_prefix .. 'open', ends, key)
  end
  return ends
end

local function save(key, state)
  local name, ends = shared_prefix .. 'state:' .. key, prune(key, state)
  local has_closed = state.opening and (ends <= now or not state.open_until)
  if has_closed then require('circuit_counts').forget_opening(key, state) end
  if ends <= now then
    redis.call('DEL', name)
    return
  end
  -- Most locks are freed at once. Looking soon keeps `idle` small, and spares them a removal from it.
  if not state.swept then redis.call('ZADD', IDLE, state.holders and math.min(ends, now + 1000) or ends, key) end
  state.saved, state.swept = now, true
  redis.call('SET', name, cjson.encode(state))
end

function states.save()
  for key in pairs(edited) do
    if not loaded[key].damaged then save(key, loaded[key]) end
  end
end

-- For a change that makes the state end sooner than `idle` says.
function states.shorten(key)
  local state = states.edit(key)
  redis.call('ZREM', IDLE, key)
  state.swept = nil
  return state
end

return states
