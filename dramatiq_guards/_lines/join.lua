-- Puts a message in line without trying to start it, as after its actor was told to retry later.
-- Input:  needs, arrival. The body is the message
-- Reply:  id, ticket
local reply = require('reply')
local request = require('request')
local waiters = require('waiters')

return reply.once(function()
  local waiter = waiters.receive(request.input.arrival, request.body(1))
  waiters.join(waiter, request.input.needs)
  return {id = waiter.id, ticket = waiter.ticket}
end)
