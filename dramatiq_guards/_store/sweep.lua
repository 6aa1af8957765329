-- Removes up to `most` states that have become idle. Returns whether more are due.
local request = require('request')
local states = require('states')

local now = request.now

return function(most)
  local keys = redis.call('ZRANGEBYSCORE', states.IDLE, '-inf', now, 'LIMIT', 0, most)
  for _, key in ipairs(keys) do
    local state = states.shorten(key)
    if state.sends and (state.remembered or 0) <= now then require('sends').keep_for_waiters(key) end
  end
  return #keys == most
end
