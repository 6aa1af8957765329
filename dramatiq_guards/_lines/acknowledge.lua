-- Removes a taken waiter for good.
-- Input:  token, id, origin, copied, and unused: whether its actor never ran
local acknowledging = require('acknowledging')
local reply = require('reply')
local request = require('request')

acknowledging.acknowledge(request.input)
return reply.with({})
