-- Telling dispatchers, and threads that wait, when there is something to do.

local function set_timer(name, at)
  redis_call('ZADD', prefix .. 'due', at, name)
  soonest_timer = min(soonest_timer or NEVER, at)
end

local function clear_timer(name)
  redis_call('ZREM', prefix .. 'due', name)
end

-- Brings a timer forward, never back: an early wake-up is harmless, a late one is not.
local function wake(name, at)
  if at >= NEVER then return end
  local current = redis_call('ZSCORE', prefix .. 'due', name)
  if not current or tonumber(current) > at then set_timer(name, at) end
end

local function wake_line(key)
  if has_line(key) then wake('key:' .. key, now) end
end

-- Tells the dispatcher, and any thread that waits for this lock, that a place may be free.
local function announce_lock(key)
  local state = state_of(key)
  if state.promoted then wake_line(key) end
  if not state.listeners then return end
  local free = state.limit - holders_of(state)
  for id, ticket in pairs(state.listeners) do
    if rank_in(key, ticket) < free then
      edit_state(key).listeners[id] = nil
      redis_call('RPUSH', prefix .. 'bell:' .. id, 1)
      redis_call('PEXPIRE', prefix .. 'bell:' .. id, 1000)
    end
  end
end
