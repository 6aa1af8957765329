-- Ends the override of a key or a scope.
-- Input:  key
-- Reply:  count: 1 if one was in force
local notices = require('notices')
local reply = require('reply')
local request = require('request')

return reply.once(function()
  return {count = notices.end_override(request.input.key) and 1 or 0}
end)
