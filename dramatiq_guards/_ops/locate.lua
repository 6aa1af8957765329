-- Where one waiter stands, and when it should start.
-- Input:  id
-- Reply:  place (see Place in operator_replies.py), or nothing if there is no such waiter
local claims = require('claims')
local forecast = require('forecast')
local lanes = require('lanes')
local lines = require('lines')
local listing = require('listing')
local pools = require('pools')
local records = require('records')
local reply = require('reply')
local request = require('request')
local timers = require('timers')
local waiters = require('waiters')

local now, NEVER = request.now, request.NEVER

-- Only so many lanes are read. The rest are taken to be like those.
local MOST_LANES = 150

local function ahead_at_lock(waiter)
  local ahead = 0
  for address in pairs(lines.heads(waiter.at)) do
    ahead = ahead + redis.call('ZLEXCOUNT', lines.part_of(waiter.at, address), '-', '(' .. waiter.rank)
  end
  return ahead
end

-- How many of the `other` lane's waiters go before this one, which has `position` before it in its `own` lane.
local function ahead_in(other, own, waiter, position)
  local members = lanes.members_of(other.id)
  if other.priority ~= own.priority then return other.priority < own.priority and redis.call('ZCARD', members) or 0 end
  local theirs, ours = other.places[own.at] or {}, own.places[own.at] or {}
  if theirs.tenant == ours.tenant then return redis.call('ZCOUNT', members, '-inf', waiter.ticket - 1) end
  local has_first_turn = theirs.entry and ours.entry and theirs.entry < ours.entry
  return math.min(redis.call('ZCARD', members), position * other.weight / own.weight + (has_first_turn and 1 or 0))
end

local function ahead_in_lanes(waiter, own)
  local position = redis.call('ZRANK', lanes.members_of(own.id), waiter.id) or 0
  local heads, addresses, ahead = lines.heads(own.at), 0, position
  for _ in pairs(heads) do addresses = addresses + 1 end
  for address in pairs(heads) do
    local sample, count = listing.lanes_at(own.at, address, math.ceil(MOST_LANES / addresses))
    for _, other in ipairs(sample) do
      if other ~= own then ahead = ahead + ahead_in(other, own, waiter, position) * count / #sample end
    end
  end
  return math.floor(ahead + 0.5)
end

-- `key` is the one that holds the waiter. It is taken to be first at the others.
local function starts_at(waiter, lane, key, ahead)
  local at = now
  for _, claim in ipairs(lanes.claims_for(lane, waiter)) do
    local has_forecast = claim.kind == 'rate' or (claim.kind == 'lock' and claim.key == key)
    local place = claim.key == key and ahead + 1 or 1
    at = math.max(at, has_forecast and forecast.start_of(claim, place) or claims.ready_at(claim))
  end
  for _, claim in ipairs(waiter.locks or {}) do
    at = math.max(at, claim.key == key and forecast.start_of(claim, ahead + 1) or claims.paused_until(claim.key))
  end
  return at
end

local function place_of(waiter)
  local lane, row = waiters.lane_of(waiter), listing.row_of(waiter)
  local place = {waiter = row, state = waiter.state, needs = reply.list(listing.keys_of(waiter))}
  if waiter.state == 'taken' then return place end
  local at = NEVER
  if waiter.state == 'asleep' then
    at = timers.time_of(waiter.address, timers.WAITER .. waiter.id) or now
  elseif lane and row.key then
    place.ahead = waiter.state == 'behind' and ahead_at_lock(waiter) or ahead_in_lanes(waiter, lane)
    at = starts_at(waiter, lane, row.key, place.ahead)
  end
  place.starts_in = forecast.time_until(at)
  place.expires_in = waiter.deadline and math.max(0, waiter.deadline - now)
  place.unserved = pools.unserved_route(waiter.address)
  return place
end

local waiter = records.waiters.get(request.input.id)
return cjson.encode({place = waiter and place_of(waiter)})
