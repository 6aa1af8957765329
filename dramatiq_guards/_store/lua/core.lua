-- What every script starts with: the request, the store's clock, timers and tickets.
local redis_call, decode, encode = redis.call, cjson.decode, cjson.encode
local floor, max, min = math.floor, math.max, math.min

local prefix, request = KEYS[1], decode(ARGV[1])
local clock = redis_call('TIME')
local now = tonumber(clock[1]) * 1000 + floor(tonumber(clock[2]) / 1000)

-- Later than any time or ticket, and short enough for cjson's 14 digits.
local NEVER = 9e13
local EPSILON = 1e-9

-- While nothing waits anywhere, scripts skip every look at the lines.
local crowded = redis_call('EXISTS', prefix .. 'waiters') == 1

local soonest_timer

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

local function has_line(key)
  return crowded and redis_call('EXISTS', prefix .. 'line:' .. key) == 1
end

local function wake_line(key)
  if has_line(key) then wake('key:' .. key, now) end
end

-- A ticket is a place in every line at once. It counts hundredths of a millisecond since 2025.
local TICKET_EPOCH = 1735689600000

local function ticket_at(time)
  return (time - TICKET_EPOCH) * 100
end

local function waited_since(ticket)
  return max(0, now - TICKET_EPOCH - floor(ticket / 100))
end
