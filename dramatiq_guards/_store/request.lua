-- What every script starts with: its request, the store's clock, and the names of the keys.
local clock = redis.call('TIME')

local request = {
  input = cjson.decode(ARGV[1]),
  -- An encoded message, for the commands that store one.
  body = ARGV[2],
  -- The connection's name and its count of requests, by which a repeated request is known.
  sender = ARGV[3],
  number = ARGV[4],
  repeated = ARGV[5] == '1',
  -- The process that asks, and its settings.
  worker = ARGV[6],
  lease = tonumber(ARGV[7]),
  -- Redis takes text, and formatting a number is slow.
  lease_text = ARGV[7],
  warm_up = tonumber(ARGV[8]),

  now = tonumber(clock[1]) * 1000 + math.floor(tonumber(clock[2]) / 1000),
  -- Later than any time or ticket, and short enough for cjson's 14 digits.
  NEVER = 9e13,

  prefix = KEYS[1] .. 'v2:',
  -- Key states and totals are the same in formats 1 and 2, so workers of both obey one quota.
  shared_prefix = KEYS[1] .. 'v1:',

  -- Modules keep their changes in memory, and add a function here that writes them at the end.
  savers = {},
}

return request
