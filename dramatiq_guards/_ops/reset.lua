-- Forgets the quota used, the holders and the open circuit of some keys. It also replaces a damaged state.
-- Input:  keys
local lines = require('lines')
local openings = require('openings')
local reply = require('reply')
local request = require('request')
local states = require('states')

for _, key in ipairs(request.input.keys) do
  local state = states.shorten(key)
  local paused, halted = not state.damaged and state.paused or nil, state.halted
  for id in pairs(state.counters or {}) do redis.call('DEL', states.log_of(key, id)) end
  if state.opening then openings.forget(key, state) end
  for field in pairs(state) do state[field] = nil end
  state.paused, state.halted = paused, halted
  redis.call('ZREM', request.shared_prefix .. 'open', key)
  lines.wake(key)
end
return reply.with({})
