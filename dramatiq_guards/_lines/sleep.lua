-- Keeps a message for a fixed time, in no line. If the token has taken it and its actor has not run, it gives
-- back what it was granted.
-- Input:  arrival, key (the one that it is shown under), duration, unused_token. The body is the message
-- Reply:  id, ticket
local grants = require('grants')
local reply = require('reply')
local request = require('request')
local waiters = require('waiters')

local input = request.input

return reply.once(function()
  local taken = input.unused_token and waiters.taken_with(input.unused_token)
  if taken then grants.undo(taken) end
  local waiter = waiters.receive(input.arrival, request.body(1))
  waiter.other_keys = input.arrival.keys
  waiters.sleep(waiter, input.key, request.now + input.duration)
  return {id = waiter.id, ticket = waiter.ticket}
end)
