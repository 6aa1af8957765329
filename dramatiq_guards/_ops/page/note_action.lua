-- Remembers an action of the page for a day, so that no process of the page does it a second time.
-- Input:  token, and answer once there is one
-- Reply:  earlier: if the token was known, its answer, or "" while it has none
local reply = require('reply')
local request = require('request')

local input, DAY = request.input, 86400000
local name = request.prefix .. 'action:' .. input.token

return reply.once(function()
  local earlier = redis.call('GET', name)
  if earlier and not input.answer then return {earlier = earlier}, true end
  -- A Redis that is full lets a script write once it has deleted, and that is when a purge is needed most.
  redis.call('DEL', name)
  redis.call('SET', name, input.answer or '', 'PX', DAY)
  return {}
end)
