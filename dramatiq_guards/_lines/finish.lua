-- Ends an execution: frees its locks, and tells its circuit how it went.
-- Input:  token, claims, ended_as (success, failure or none), probe; with a failure, message_id, actor and error
-- Reply:  lost, opened, open_for, closed
local finishing = require('finishing')
local reply = require('reply')
local request = require('request')

return reply.once(function()
  local result = finishing.finish(request.input)
  -- The first request may have freed the lock.
  if request.repeated then result.lost = nil end
  -- The answer is stored only for a failure, which must not count twice, and a probe, which may close its circuit.
  return result, request.input.ended_as ~= 'failure' and not request.input.probe
end)
