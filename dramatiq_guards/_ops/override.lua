-- Starts an override on a key or a scope, in place of any that it had.
-- Input:  key, duration, and record (see overrides.lua)
local notices = require('notices')
local overrides = require('overrides')
local reply = require('reply')
local request = require('request')

local input = request.input

return reply.once(function()
  local record = input.record
  record.ends = input.duration and request.now + input.duration
  redis.call('HSET', overrides.RECORDS, input.key, cjson.encode(record))
  redis.call('ZADD', overrides.ENDS, record.ends or request.NEVER, input.key)
  notices.post('set', input.key, record)
  return {}
end)
