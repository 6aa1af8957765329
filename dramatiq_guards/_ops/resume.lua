-- Ends the pause of some keys or scopes.
-- Input:  keys
local lines = require('lines')
local overrides = require('overrides')
local reply = require('reply')
local request = require('request')
local states = require('states')

for _, key in ipairs(request.input.keys) do
  local state = states.shorten(key)
  state.paused, state.halted = nil, nil
  redis.call('ZREM', request.prefix .. 'paused', key)
  redis.call('ZREM', overrides.PAUSED_SCOPES, key)
  lines.wake(key)
end
return reply.with({})
