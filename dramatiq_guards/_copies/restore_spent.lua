-- Tells a store that may have lost its data of safety copies that are spent. Their keepers may not have heard.
-- Input:  origins
local copies = require('copies')
local reply = require('reply')
local request = require('request')

for _, origin in ipairs(request.input.origins) do copies.restore_spent(origin) end
return reply.with({})
