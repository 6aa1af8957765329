-- Removes a message that has no waiter, once it has been sent to the broker. It may be a waiter again by now.
-- Input:  id
local records = require('records')
local reply = require('reply')
local request = require('request')

local id = request.input.id
if not records.waiters.get(id) then redis.call('UNLINK', records.body_name(id)) end
return reply.with({})
