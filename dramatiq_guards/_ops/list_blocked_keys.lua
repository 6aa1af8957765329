-- One page of the keys that messages wait for.
-- Input:  cursor, start and part (see scanning.lua); and most, if so many of the longest lines will do
-- Reply:  cursor, and rows: each key with how many wait
local records = require('records')
local reply = require('reply')
local request = require('request')
local scanning = require('scanning')

local input = request.input

-- The ranking lacks the keys that only workers of format 1 have counted.
local is_ranked = redis.call('ZCARD', records.RANKING) == redis.call('HLEN', records.BY_KEY)

if input.most and input.cursor == '0' and is_ranked then
  local longest = scanning.paired(redis.call('ZREVRANGE', records.RANKING, 0, input.most - 1, 'WITHSCORES'))
  return reply.with({cursor = '0', rows = reply.list(longest)})
end
local cursor, rows = scanning.entries('HSCAN', records.BY_KEY)
return reply.with({cursor = cursor, rows = reply.list(rows)})
