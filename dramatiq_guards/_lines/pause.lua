-- Starts nothing on some keys, for a time or until they are resumed. A pause is never shortened.
-- The sorted set `paused` lists them for operators.
-- Input:  keys, duration, and from an operator, scopes: the keys whose pause also holds for all the keys in them
local overrides = require('overrides')
local request = require('request')
local states = require('states')

local input = request.input
local ends = input.duration and request.now + input.duration or request.NEVER

for _, key in ipairs(input.keys) do
  local state = states.edit(key)
  state.paused = math.max(state.paused or 0, ends)
  if input.scopes then state.halted = math.max(state.halted or 0, ends) end
  redis.call('ZADD', request.prefix .. 'paused', state.paused, key)
  if not input.scopes then require('obstacles').note_stop(key, state.paused) end
  -- Its waiters may have to give up their places at locks.
  require('lines').wake(key)
end
for _, scope in ipairs(input.scopes or {}) do redis.call('ZADD', overrides.PAUSED_SCOPES, 'GT', ends, scope) end
return request.answer({})
