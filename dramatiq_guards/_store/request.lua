-- What every script starts with: its request, the store's clock, and the names of the keys.
local clock = redis.call('TIME')
-- These come as one argument, because the client takes longer to send six than this takes to split them.
local sender, number, repeated, worker, lease, warm_up = string.match(ARGV[2], '(%S+) (%d+) (%d) (%S+) (%d+) (%d+)')

local request = {
  input = cjson.decode(ARGV[1]),
  -- The encoded messages that came with it, counted from 1.
  body = function(index) return ARGV[2 + index] end,
  -- The connection's name and its count of requests, by which a repeated request is known.
  sender = sender,
  number = number,
  repeated = repeated == '1',
  -- The process that asks, and its settings.
  worker = worker,
  lease = tonumber(lease),
  -- Redis takes text, and formatting a number is slow.
  lease_text = lease,
  warm_up = tonumber(warm_up),

  now = clock[1] * 1000 + math.floor(clock[2] / 1000),
  -- Later than any time or ticket, and short enough for cjson's 14 digits.
  NEVER = 9e13,

  -- A key's name has the format in which it last changed. So workers of two releases obey one quota.
  shared_prefix = KEYS[1] .. 'v1:',
  prefix = KEYS[1] .. 'v2:',
  line_prefix = KEYS[1] .. 'v3:',
}

-- There are usually none, and then a message does without overrides.lua.
local has_overrides
function request.has_overrides()
  if has_overrides == nil then
    has_overrides = redis.call('EXISTS', request.prefix .. 'overrides', request.prefix .. 'paused_scopes') > 0
  end
  return has_overrides
end

return request
