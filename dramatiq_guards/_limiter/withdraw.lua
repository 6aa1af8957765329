-- Ends the reservations of a caller that has stopped waiting, so that messages can use what it left.
-- Input:  keys, ticket
local callers = require('callers')
local lines = require('lines')
local reply = require('reply')
local request = require('request')

for _, key in ipairs(request.input.keys) do
  callers.withdraw(key, request.input.ticket)
  lines.wake(key)
end
return reply.with({})
