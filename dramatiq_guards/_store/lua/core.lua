-- What every script starts with: the request and the store's clock.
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

-- The first of the timers that this script has set.
local soonest_timer

local function has_line(key)
  return crowded and redis_call('EXISTS', prefix .. 'line:' .. key) == 1
end
