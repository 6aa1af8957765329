-- The messages of some waiters. It stops early once it has read enough for one script.
-- Input:  ids
-- Reply:  nothing; and the first messages, of which one that has gone is empty
local records = require('records')
local reply = require('reply')
local request = require('request')

local MOST_BYTES = 500000

local answer, bytes = {reply.with({})}, 0
for _, id in ipairs(request.input.ids) do
  if bytes > MOST_BYTES then break end
  answer[#answer + 1] = redis.call('GET', records.body_name(id)) or ''
  bytes = bytes + #answer[#answer]
end
return answer
