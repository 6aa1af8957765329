-- Handing a waiter to a thread. The store keeps it, under a lease, until the thread acknowledges it.
local claims = require('claims')
local lanes = require('lanes')
local leases = require('leases')
local lines = require('lines')
local places = require('places')
local ranks = require('ranks')
local records = require('records')
local request = require('request')
local timers = require('timers')
local waiters = require('waiters')

local grants = {}

-- Notes what the execution has taken, so that it can be undone. That is rare, so it is kept as text, which
-- later scripts need not decode.
function grants.save(waiter, taken_claims, grant)
  waiter.granted = taken_claims[1] and cjson.encode({claims = taken_claims, receipts = grant.receipts})
  records.waiters.put(waiter)
end

local function use_turns(waiter, lane)
  local taken_claims = {}
  for index, claim in ipairs(lanes.claims_for(lane, waiter)) do
    places.use_turn(claim, lane)
    taken_claims[index] = claim
  end
  for _, claim in ipairs(waiter.locks or {}) do taken_claims[#taken_claims + 1] = claim end
  if waiter.locks then require('lock_ranks').use_turn(waiter, lane) end
  if lane.moves > 0 then records.lanes.put(lane).moves, lane.kept_until = 0, nil end
  return taken_claims
end

-- With `in_turn`, the waiter has reached the front of its lines and takes its claims. Otherwise it only
-- leaves them, and the thread asks for its claims like a newcomer.
-- Also returns the next waiter of its lane, if that could start too.
function grants.hand_out(waiter, token, in_turn)
  local lane = waiters.lane_of(waiter)
  in_turn = in_turn and lane
  local taken_claims, time_limit = in_turn and use_turns(waiter, lane) or {}, lane and lane.time_limit or 0
  local grant = claims.take(taken_claims, {token = token, time_limit = time_limit, tenant = lane and lane.tenant})
  -- This comes before the lane's claims get the next waiter's costs.
  grants.save(waiter, taken_claims, grant)
  local next_waiter = waiters.lift(waiter)
  waiters.move(waiter, 'taken')
  waiter.lease = leases.new(request.now, time_limit)
  waiter.lease.token = token
  redis.call('HSET', records.TAKEN, token, waiter.id)
  timers.set(waiter.address, timers.WAITER .. waiter.id, waiter.lease.ends)

  return {
    id = waiter.id,
    origin = waiter.origin,
    address = waiter.address,
    copied = waiter.copied,
    ticket = waiter.lane and waiter.ticket,
    waited = waiter.lane and ranks.waited_since(waiter.ticket),
    digest = in_turn and not lane.revised and waiter.digest or nil,
    grant = grant,
  }, next_waiter
end

-- Gives back what a taken waiter was granted, because its actor has not run. Returns those claims.
function grants.undo(waiter)
  local granted = waiter.granted and cjson.decode(waiter.granted) or {claims = {}}
  for _, claim in ipairs(granted.claims) do
    claims.kind_of(claim).undo(claim, waiter.lease.token, granted)
    lines.wake(claim.key)
  end
  grants.save(waiter, {}, {})
  return granted.claims
end

function grants.put_back(waiter)
  waiters.lift(waiter)
  waiters.line_up(waiter)
end

return grants
