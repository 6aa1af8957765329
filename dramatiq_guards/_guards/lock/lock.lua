-- The lock claim. It adds these fields to the state:
--   limit      how many holders the last one allowed, for `status`
--   hold_time  how long recent holders kept it, while messages wait
--   tenant     the tenant of the last start
local holders = require('holders')
local request = require('request')
local states = require('states')

local now = request.now
local lock = {}

function lock.room_at(claim, places_kept)
  local count, first_end = holders.count(states.of(claim.key))
  local limit = request.has_overrides() and require('overrides').limit(claim.key, claim.limit) or claim.limit
  return count + places_kept < limit and now or first_end
end

function lock.ready_at(claim)
  return lock.room_at(claim, 0)
end

function lock.take(claim, run, grant)
  holders.add(claim.key, run, claim.expire_after, grant)
  local state = states.of(claim.key)
  state.limit, state.tenant = claim.limit, run.tenant
end

return lock
