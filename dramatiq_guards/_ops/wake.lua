-- Has workers look again at the lines of some keys, whose limits have changed.
-- Input:  keys
local lines = require('lines')
local reply = require('reply')
local request = require('request')

for _, key in ipairs(request.input.keys) do lines.wake(key) end
return reply.with({})
