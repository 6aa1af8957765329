-- Since when and why a circuit is open, for operators. It is the state's field `opening`:
--   since         when it opened. A failed probe does not change that
--   actor, error  the last failure
--   actors        all that have failed on it since, as a set
-- For each of those actors, the sorted set `openings` has an entry that sorts by actor and then by `since`.
local request = require('request')

local INDEX = request.prefix .. 'openings'
local openings = {}

local function entry_of(actor, since, key)
  return string.format('%s\n%014.0f', actor, since) .. key
end

function openings.forget(key, state)
  for actor in pairs(state.opening.actors) do
    redis.call('ZREM', INDEX, entry_of(actor, state.opening.since, key))
  end
  state.opening = nil
end

function openings.note(key, state, actor, error)
  local opening = state.opening or {since = request.now, actors = {}}
  state.opening, opening.actor, opening.error, opening.actors[actor] = opening, actor, error, true
  redis.call('ZADD', INDEX, 0, entry_of(actor, opening.since, key))
end

return openings
