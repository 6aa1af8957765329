-- What all kinds of claim have in common. A kind is a module with these functions:
--   ready_at(claim, state)       the first time at which it could be taken
--   take(claim, run, grant)      takes it, and adds to the grant what the worker must know
--   room_at(claim, ahead)        for a quota or a lock, when it has room beside what is kept for others
--
-- A `run` has its `token`, and its message's `time_limit`, `tenant` and `warm_up`.
local request = require('request')
local states = require('states')

local claims = {}

-- Nothing for a claim that always has room, and takes nothing. One is on a circuit that has counted nothing. The other
-- is on a queue's threads, since only a free thread takes a waiter. Their line is where tenants take turns for them.
function claims.kind_of(claim)
  if claim.kind == 'rate' then return require('rate') end
  if claim.kind == 'lock' then return require('lock') end
  if claim.kind == 'circuit' and (claim.share or next(states.of(claim.key))) then return require('circuit') end
end

-- When to try a key that has room at `at`. A pause makes that later, and the end of an override may make it sooner.
function claims.time_to_try(key, at)
  if request.has_overrides() then
    local imposed = require('overrides').on(key)
    at = math.max(math.min(at, imposed.ends or at), imposed.paused or 0)
  end
  return math.max(at, states.of(key).paused or 0)
end

function claims.paused_until(key)
  return claims.time_to_try(key, 0)
end

function claims.ready_at(claim)
  local kind = claims.kind_of(claim)
  return claims.time_to_try(claim.key, kind and kind.ready_at(claim, states.of(claim.key)) or request.now)
end

function claims.take(all, run)
  local grant = {now = request.now}
  for _, claim in ipairs(all) do
    local kind = claims.kind_of(claim)
    if kind then kind.take(claim, run, grant) end
  end
  return grant
end

return claims
