-- How many keys and scopes have an open circuit, a pause or an override.
-- Input:  most: how many of each to name. Those that will last longest come first
-- Reply:  open, paused and overridden, each with its count and its keys
local reply = require('reply')
local request = require('request')
local unusual = require('unusual')

local answer = {}
for condition, name in pairs(unusual) do
  local keys = redis.call('ZREVRANGEBYSCORE', name, '+inf', request.now + 1, 'LIMIT', 0, request.input.most)
  answer[condition] = {count = redis.call('ZCOUNT', name, request.now + 1, '+inf'), keys = reply.list(keys)}
end
return reply.with(answer)
