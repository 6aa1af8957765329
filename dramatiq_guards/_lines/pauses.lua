-- A pause starts nothing on a key, for a time or until it is resumed. It is never shortened. An operator's pause also
-- halts the key, which holds a message whatever its policy is. The sorted set `paused` lists the keys for operators.
local claims = require('claims')
local lines = require('lines')
local request = require('request')
local states = require('states')

local now, NEVER = request.now, request.NEVER
local LONG_STOP = 61000
local pauses = {}

-- Until when an operator has paused the key. Only an operator gives a pause no end.
function pauses.halted_until(key)
  local state, of_scope = states.of(key), request.has_overrides() and require('overrides').on(key).paused
  return math.max(state.halted or 0, state.paused == NEVER and state.paused or 0, of_scope or 0)
end

-- Tells operators if a quota will start nothing until then, and that is far off. A limit by the minute never is.
function pauses.report_stop(key, at)
  if at < now + LONG_STOP or not string.find(key, '^rate:') or states.of(key).damaged then return end
  -- The operator who paused it knows.
  if pauses.halted_until(key) >= at then return end
  if claims.paused_until(key) >= at then return require('notices').post_stop('paused', key, 'paused:' .. key, at) end
  -- Tenants spend their own quotas all the time, so one of them speaks for the rest.
  local scope = require('overrides').scope_of(key)
  if at < NEVER then require('notices').post_stop('spent', key, scope .. (key == scope and '' or ':'), at) end
end

function pauses.pause(key, ends, is_operators)
  local state = states.edit(key)
  state.paused = math.max(state.paused or 0, ends)
  if is_operators then state.halted = math.max(state.halted or 0, ends) else pauses.report_stop(key, state.paused) end
  redis.call('ZADD', request.prefix .. 'paused', state.paused, key)
  -- Its waiters may have to give up their places at locks.
  lines.wake(key)
end

function pauses.resume(key)
  local state = states.shorten(key)
  state.paused, state.halted = nil, nil
  redis.call('ZREM', request.prefix .. 'paused', key)
  lines.wake(key)
end

return pauses
