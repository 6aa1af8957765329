-- Returns a taken waiter whose actor has not run to its place, with what it was granted.
-- Input:  token
local grants = require('grants')
local reply = require('reply')
local request = require('request')
local waiters = require('waiters')

local waiter = waiters.taken_with(request.input.token)
if waiter then
  grants.undo(waiter)
  grants.put_back(waiter)
end
return reply.with({})
